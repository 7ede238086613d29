"""Writes converted checkpoints on request, and fails where loading would carry on without them."""

from pathlib import Path

from a3jax.convert.converted import origin_of
from a3jax.core.errors import InputError
from a3jax.data.paths import StrPath
from a3jax.models.loading import load_with_tensors
from a3jax.zoo import files
from a3jax.zoo.catalogue import Entry
from a3jax.zoo.download import is_url
from a3jax.zoo.loading import load_entry


def convert_entry(entry: Entry, model_dir: StrPath) -> list[Path]:
    load_entry(entry, model_dir, must_save=True)
    return [files.converted_path(path) for path in files.checkpoint_paths(entry, model_dir)]


def convert_checkpoint(network: str, checkpoint: StrPath, out: str, key: str | None) -> None:
    """Writes only the weights that `network` uses, once they are known to fit it."""
    target = Path(out).expanduser()
    if is_url(out):
        raise InputError(f"--out must be a local file, and {out} is a URL.")
    _, tensors = load_with_tensors(network, checkpoint, key)
    origin = files.origin(network, Path(checkpoint)) | ({"key": key} if key else {})
    if target.exists() and origin_of(target) != origin:
        raise InputError(f"{target} exists, and holds something else. Delete it or choose another --out.")
    files.save_converted(target, tensors, origin)
