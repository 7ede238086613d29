"""Test sets from files."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from a3jax.errors import InputError

# The names of images and labels in an .npz file, in order of preference.
_PAIRS = (
    ("images", "labels"),
    ("x_test", "y_test"),
    ("test_images", "test_labels"),
    ("image", "label"),
    ("x", "y"),
    ("arr_0", "arr_1"),
)


def load_npz(path: str | os.PathLike[str], n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of an .npz file, or the first `n`. Pickled arrays are refused, never run."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"The data file {path} " + ("is a folder." if path.is_dir() else "does not exist."))
    advice = "Save it with np.savez(FILE, images=images, labels=labels)."
    if not zipfile.is_zipfile(path):
        raise InputError(f"The data file {path} is not an .npz archive, or is cut short. {advice}")
    try:
        with np.load(path) as archive:
            names = {name.lower(): name for name in archive.files}
            pair = next((pair for pair in _PAIRS if set(pair) <= set(names)), ())
            arrays = [archive[names[name]] for name in pair]
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The data file {path} can't be read: {error}. {advice}") from error
    if not arrays:
        raise InputError(
            f"The data file {path} holds {list(names.values())[:10]}, not images and labels. {advice}"
        )

    images, labels = map(np.atleast_1d, arrays)
    if len(images) != len(labels):
        raise InputError(f"The data file {path} holds {len(images)} images and {len(labels)} labels.")
    if n is not None and not 1 <= n <= len(images):
        raise InputError(f"n is {n}, and must lie between 1 and the {len(images)} images of {path}.")
    return images[:n], labels[:n]
