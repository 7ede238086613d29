"""From an entry to its model: finds or fetches each checkpoint, and keeps a converted copy."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

from a3jax.convert import read_checkpoint
from a3jax.convert.converted import origin_of, write_converted
from a3jax.convert.limits import MAX_FILE_SIZE
from a3jax.core.errors import InputError, adding, listed, refusing
from a3jax.data.download import DRIVE, download
from a3jax.data.paths import sole_writer
from a3jax.models import find_architecture
from a3jax.models.layouts import Tensors
from a3jax.models.loading import ImageModel, assemble, load_with_tensors
from a3jax.output.folders import StrPath, as_folder, replacing
from a3jax.zoo.catalogue import Entry

_log = logging.getLogger("a3jax")
_CONVERTED = ".safetensors"


class ZooModel(nnx.Module):
    """An entry's network. An ensemble returns its members' mean probabilities, as it does in RobustBench."""

    def __init__(self, entry: Entry, members: Sequence[ImageModel]) -> None:
        self.entry = entry
        self.members = nnx.List(members)
        self.input_shape = members[0].input_shape
        self.published_accuracy = entry.clean_accuracy

    def __call__(self, images: jax.Array) -> jax.Array:
        logits = [member(images) for member in self.members]
        return logits[0] if len(logits) == 1 else jax.nn.softmax(jnp.stack(logits)).mean(axis=0)


def load_entry(entry: Entry, model_dir: StrPath, *, must_save: bool = False) -> ZooModel:
    """Loads an entry's model. If its converted copy can't be saved, that only warns unless `must_save`."""
    network = entry.supported_network()
    if entry.non_commercial:
        _log.warning("%s is licensed under %s, which allows no commercial use.", entry.name, entry.licence)
    members = zip(entry.sources, checkpoint_paths(entry, model_dir), strict=True)
    return ZooModel(entry, [_load_member(entry, network, *member, must_save) for member in members])


def convert_entry(entry: Entry, model_dir: StrPath) -> list[Path]:
    """Saves converted copies of an entry's checkpoints and returns their paths, or raises if it can't."""
    load_entry(entry, model_dir, must_save=True)
    return [path.with_suffix(_CONVERTED) for path in checkpoint_paths(entry, model_dir)]


def convert_checkpoint(network: str, checkpoint: StrPath, out: str, key: str | None) -> None:
    """Saves a checkpoint as safetensors, with only the weights that `network` uses, if they fit it."""
    target = Path(out).expanduser()
    if "://" in out:
        raise InputError(f"--out must be a local file, and {out} is a URL.")
    _, tensors = load_with_tensors(network, checkpoint, key)
    origin = _origin(network, Path(checkpoint)) | ({"key": key} if key else {})
    if target.exists() and origin_of(target) != origin:
        raise InputError(f"{target} exists, and holds something else. Delete it or choose another --out.")
    _save_converted(target, tensors, origin)


def _load_member(entry: Entry, network: str, source: str, path: Path, must_save: bool) -> ImageModel:
    """Loads one network of an entry from its converted copy, or else from the original, and converts it."""
    architecture = find_architecture(network)
    fill = partial(assemble, architecture, name=str(entry), classes=entry.classes)
    original, converted = _find_original(path, source), path.with_suffix(_CONVERTED)
    # Once the original is deleted, the copy stands alone.
    origin = _origin(network, original) if original else {"network": network}
    has_copy = origin.items() <= (origin_of(converted) or {}).items()
    if has_copy:
        with contextlib.suppress(InputError):  # A damaged copy is made again.
            return fill(read_checkpoint(converted), path=converted)

    path = original or path
    saved = _read_original(entry, source, path)
    tensors = architecture.layout.tidy(saved)
    extra: list[str] = []
    model = fill(tensors, path=path, pass_over=None if entry.strict else extra.extend)
    unused = [name for name in saved if not architecture.layout.tidy({name: saved[name]})]
    if not entry.strict and (ignored := listed(extra + unused)):
        _log.warning("As in RobustBench, these tensors of %s are passed over: %s.", path, ignored)
    needed = {name: tensor for name, tensor in tensors.items() if name not in extra}
    origin = origin if original else _origin(network, path)
    try:
        _save_converted(converted, needed, origin, repair=has_copy)
    except InputError as error:
        if must_save:
            raise
        _log.warning("%s", error)
    return model


def checkpoint_paths(entry: Entry, model_dir: StrPath) -> list[Path]:
    """Where RobustBench keeps the entry's file, or each file of an ensemble."""
    if not isinstance(model_dir, str | os.PathLike) or "://" in str(model_dir):
        raise InputError(f"model_dir must be a local folder, not {model_dir!r}.")
    path = Path(model_dir).expanduser() / entry.dataset / entry.threat_model / f"{entry.name}.pt"
    if len(entry.sources) == 1:
        return [path]
    return [path.with_name(f"{path.name}_m{index}.pt") for index in range(len(entry.sources))]


def _find_original(checkpoint: Path, source: str) -> Path | None:
    """Finds the unconverted checkpoint. RobustBench leaves those from a URL in PyTorch's own cache."""
    cache = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch")
    in_hub = Path(cache, "hub", "checkpoints", source.rpartition("/")[2]).expanduser()
    return next(filter(os.path.exists, [checkpoint, in_hub] if "://" in source else [checkpoint]), None)


def _read_original(entry: Entry, source: str, path: Path) -> Tensors:
    """Reads the checkpoint at `path`, which is first downloaded from a Drive id or a URL if it is missing."""
    read = partial(read_checkpoint, prefer=(*entry.keys, "state_dict", ".", "model"))

    def check(file: Path) -> Tensors:
        """RobustBench publishes no checksums, so reading the whole file is the check."""
        try:
            return read(file)
        except InputError as error:
            raise InputError(str(error).replace(f"the checkpoint {file}", "what arrived")) from error

    url = source if "://" in source else DRIVE + source
    if not path.exists() and (downloaded := download(url, path, check, MAX_FILE_SIZE)):
        return downloaded
    remedy = f"Delete it and run again, or open {url} in a browser and save the file in its place."
    with adding(after=f"\n{remedy}"):
        return read(path)


def _origin(network: str, original: Path) -> dict[str, str]:
    """What a converted file records of how it was made."""
    with refusing(OSError, f"Can't read the checkpoint {original}"), original.open("rb") as file:
        return {"network": network, "source_sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _save_converted(path: Path, tensors: Tensors, made_from: dict[str, str], *, repair: bool = True) -> None:
    """Writes a converted copy. Without `repair`, one that another process has just made is left as it is."""
    with refusing(OSError, f"The converted copy {path} was not saved"), sole_writer(path):
        if repair or origin_of(path) != made_from:
            with replacing(as_folder(path)) as file:
                write_converted(Path(file.name), tensors, made_from)
