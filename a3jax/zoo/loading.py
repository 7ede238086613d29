"""From an entry to its model: finds or fetches each checkpoint, and keeps a converted copy."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

from a3jax.convert import read_checkpoint
from a3jax.convert.converted import origin_of
from a3jax.core.errors import InputError
from a3jax.core.refusals import listed
from a3jax.data.paths import StrPath
from a3jax.models import find_architecture
from a3jax.models.loading import ImageModel, assemble, load_with_tensors
from a3jax.zoo import files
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
    """Unless `must_save`, a folder that can't be written to, such as a shared one, costs only a warning."""
    network = entry.supported_network()
    if entry.non_commercial:
        _log.warning("%s is licensed under %s, which allows no commercial use.", entry.name, entry.licence)
    members = zip(entry.sources, files.checkpoint_paths(entry, model_dir), strict=True)
    return ZooModel(entry, [_load_member(entry, network, *member, must_save) for member in members])


def convert_entry(entry: Entry, model_dir: StrPath) -> list[Path]:
    """Writes the converted copies, and fails where loading would carry on without them."""
    load_entry(entry, model_dir, must_save=True)
    return [path.with_suffix(_CONVERTED) for path in files.checkpoint_paths(entry, model_dir)]


def convert_checkpoint(network: str, checkpoint: StrPath, out: str, key: str | None) -> None:
    """Writes only the weights that `network` uses, once they are known to fit it."""
    target = Path(out).expanduser()
    if files.is_url(out):
        raise InputError(f"--out must be a local file, and {out} is a URL.")
    _, tensors = load_with_tensors(network, checkpoint, key)
    origin = files.origin(network, Path(checkpoint)) | ({"key": key} if key else {})
    if target.exists() and origin_of(target) != origin:
        raise InputError(f"{target} exists, and holds something else. Delete it or choose another --out.")
    files.save_converted(target, tensors, origin)


def _load_member(entry: Entry, network: str, source: str, path: Path, must_save: bool) -> ImageModel:
    architecture = find_architecture(network)
    fill = partial(assemble, architecture, name=str(entry), classes=entry.classes)
    original, converted = files.find_original(path, source), path.with_suffix(_CONVERTED)
    # Once the original is deleted, the copy stands alone.
    origin = files.origin(network, original) if original else {"network": network}
    has_copy = origin.items() <= (origin_of(converted) or {}).items()
    if has_copy:
        with contextlib.suppress(InputError):  # A damaged copy is made again.
            return fill(read_checkpoint(converted), path=converted)

    path = original or path
    saved = files.read_original(entry, source, path)
    tensors = architecture.layout.tidy(saved)
    extra: list[str] = []
    model = fill(tensors, path=path, pass_over=None if entry.strict else extra.extend)
    unused = [name for name in saved if not architecture.layout.tidy({name: saved[name]})]
    if not entry.strict and (ignored := listed(extra + unused)):
        _log.warning("As in RobustBench, these tensors of %s are passed over: %s.", path, ignored)
    needed = {name: tensor for name, tensor in tensors.items() if name not in extra}
    origin = origin if original else files.origin(network, path)
    try:
        files.save_converted(converted, needed, origin, repair=has_copy)
    except InputError as error:
        if must_save:
            raise
        _log.warning("%s", error)
    return model
