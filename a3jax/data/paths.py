"""Where data lies, and who may write it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from a3jax.core.errors import InputError
from a3jax.output.folders import StrPath


def local_path(path: StrPath) -> Path:
    if "://" in os.fspath(path):
        raise InputError(f"Data is read from local files, and {path} is a URL. Copy or mount it.")
    return Path(path).expanduser()


def data_folder(data_dir: StrPath | None) -> Path:
    """The folder of the named data sets. The default is tensorflow-datasets' own."""
    return local_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "a3jax"


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Makes the folder of `path`, and waits until no other process is writing that file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f"{path.name}.lock")
    with filelock.FileLock(lock):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows can't delete an open file
                lock.unlink()
