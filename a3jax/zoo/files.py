"""An entry's files: RobustBench's checkpoints, and their converted copies beside them."""

import hashlib
import os
from functools import partial
from pathlib import Path

from a3jax.convert import read_checkpoint
from a3jax.convert.converted import origin_of, write_converted
from a3jax.convert.limits import MAX_FILE_SIZE
from a3jax.core.errors import InputError
from a3jax.core.refusals import adding, refusing
from a3jax.data.download import DRIVE, download
from a3jax.data.paths import StrPath, sole_writer
from a3jax.models.layouts import Tensors
from a3jax.output.folders import as_folder, replacing
from a3jax.zoo.catalogue import Entry


def is_url(source: str) -> bool:
    return "://" in source


def checkpoint_paths(entry: Entry, model_dir: StrPath) -> list[Path]:
    """Where RobustBench keeps the entry's file, or each file of an ensemble."""
    if not isinstance(model_dir, str | os.PathLike) or is_url(str(model_dir)):
        raise InputError(f"model_dir must be a local folder, not {model_dir!r}.")
    path = Path(model_dir).expanduser() / entry.dataset / entry.threat_model / f"{entry.name}.pt"
    if len(entry.sources) == 1:
        return [path]
    return [path.with_name(f"{path.name}_m{index}.pt") for index in range(len(entry.sources))]


def find_original(checkpoint: Path, source: str) -> Path | None:
    """RobustBench leaves what it fetches from a URL in PyTorch's own cache."""
    cache = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch")
    in_hub = Path(cache, "hub", "checkpoints", source.rpartition("/")[2]).expanduser()
    return next(filter(os.path.exists, [checkpoint, in_hub] if is_url(source) else [checkpoint]), None)


def read_original(entry: Entry, source: str, path: Path) -> Tensors:
    """The file at `path`, downloaded from a Drive id or a URL if need be."""
    read = partial(read_checkpoint, prefer=(*entry.keys, "state_dict", ".", "model"))

    def check(file: Path) -> Tensors:
        """RobustBench publishes no checksums, so reading the whole file is the check."""
        try:
            return read(file)
        except InputError as error:
            raise InputError(str(error).replace(f"the checkpoint {file}", "what arrived")) from error

    url = source if is_url(source) else DRIVE + source
    if not path.exists() and (downloaded := download(url, path, check, MAX_FILE_SIZE)):
        return downloaded
    with adding(
        after=f"\nDelete it and run again, or open {url} in a browser and save the file in its place."
    ):
        return read(path)


def origin(network: str, original: Path) -> dict[str, str]:
    """What a converted file records of how it was made."""
    with refusing(OSError, f"Can't read the checkpoint {original}"), original.open("rb") as file:
        return {"network": network, "source_sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def save_converted(path: Path, tensors: Tensors, made_from: dict[str, str], *, repair: bool = True) -> None:
    """Without `repair`, a copy that another process has just made from the same file is left as it is."""
    with refusing(OSError, f"The converted copy {path} was not saved"), sole_writer(path):
        if repair or origin_of(path) != made_from:
            with replacing(as_folder(path)) as file:
                write_converted(Path(file.name), tensors, made_from)
