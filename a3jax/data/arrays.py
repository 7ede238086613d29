"""Test sets in NumPy's and PyTorch's files. No code in them is run."""

import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError, adding, refusing, shortened

TORCH_SUFFIXES = (".pt", ".pth")
# What NumPy raises on a damaged file.
UNREADABLE = (OSError, ValueError, EOFError, MemoryError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
# The names of images and labels in a file, in order of preference.
_PAIRS = (
    ("images", "labels"),
    ("x_test", "y_test"),
    ("test_images", "test_labels"),
    ("image", "label"),
    ("x", "y"),
    ("images", "targets"),
    ("data", "targets"),
    ("data", "labels"),
    ("arr_0", "arr_1"),
)
_OTHER_FORMATS = {
    r".*(ubyte|\.idx\d?)(\.gz)?": "in MNIST's IDX format",
    r"(data_batch_\d|test_batch)(\.bin)?": "one of CIFAR's batches (for those, give --dataset=cifar10)",
    r".*\.(pkl|pickle|p)(\.gz)?": "a Python pickle",
    r".*\.(h5|hdf5)": "an HDF5 file",
    r".*\.mat": "a MATLAB file",
    r".*\.(parquet|arrow)": "a Parquet or Arrow table",
    r".*\.tfrecords?(-\d+-of-\d+)?": "a TFRecord file (for a set that TFDS prepared, give --dataset)",
    r".*\.(xlsx?|ods)": "a spreadsheet (save its labels as CSV UTF-8)",
}


def refuse_other_format(path: Path) -> None:
    for pattern, description in _OTHER_FORMATS.items():
        if re.fullmatch(pattern, path.name, re.IGNORECASE):
            raise InputError(
                f"{path} is {description}, which a3jax doesn't read. Load it in Python, and save it with "
                'np.savez(FILE, images=images, labels=labels). See "Other formats" in docs/data.md.'
            )


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    advice = "Save it with np.savez(FILE, images=images, labels=labels)."
    if not zipfile.is_zipfile(_existing(path)):
        raise InputError(f"The data file {path} is not an .npz archive, or is cut short. {advice}")
    with refusing(UNREADABLE, f"The data file {path} can't be read", advice), np.load(path) as archive:
        return _pair_among(archive, path, advice)


def map_npy(path: Path) -> np.ndarray:
    """An .npy file as a read-only memory map."""
    advice = "It must be one whole array of numbers, as np.save(FILE, array) writes it."
    with refusing(UNREADABLE, f"The data file {path} can't be read", advice):
        return np.lib.format.open_memmap(_existing(path), mode="r")


def read_torch_pair(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The images, channels last, and the labels of a file that torch.save wrote."""
    advice = 'Save it with torch.save({"images": images, "labels": labels}, FILE).'
    arrays = _read_torch(path, advice)
    if len(arrays) == 1:
        raise InputError(f"{path} holds one tensor, and no labels. Give them as --labels=FILE. {advice}")
    images, labels = _pair_among(arrays, path, advice)
    return channels_last(images, path), labels


def read_torch_array(path: Path) -> np.ndarray:
    """The one tensor of a file that torch.save wrote."""
    advice = "With --labels, each file holds one tensor, as torch.save(tensor, FILE) writes it."
    arrays = _read_torch(path, advice)
    if len(arrays) != 1:
        raise InputError(f"The data file {path} holds {shortened(list(arrays), 200)}. {advice}")
    return arrays.popitem()[1]


def channels_last(images: np.ndarray, path: Path) -> np.ndarray:
    """Returns the images as NHWC. PyTorch's are usually NCHW, but torchvision keeps some sets as NHWC."""
    if images.ndim < 4:
        return images
    channels_come_first, channels_come_last = (images.shape[axis] in (1, 3) for axis in (1, -1))
    if images.ndim > 4 or channels_come_first == channels_come_last:
        raise InputError(
            f"The images of {path} are shaped {images.shape}, which leaves open which axis has the channels. "
            "Put it last in an .npz file: np.savez(FILE, images=images.movedim(1, -1).numpy(), "
            "labels=labels.numpy())."
        )
    return np.moveaxis(images, 1, -1) if channels_come_first else images


def _read_torch(path: Path, advice: str) -> dict[str, np.ndarray]:
    from a3jax.convert.checkpoint import read_saved_data  # only here, since its package imports Flax

    with adding(after=f"\n{advice}"):
        return read_saved_data(_existing(path))


def _pair_among(arrays: Mapping[str, np.ndarray], path: Path, advice: str) -> tuple[np.ndarray, np.ndarray]:
    spelled = {name.lower(): name for name in arrays}
    for images, labels in _PAIRS:
        # Of more than two unnamed arrays, the first two are usually the training set.
        if {images, labels} <= set(spelled) and not (images == "arr_0" and "arr_2" in spelled):
            return arrays[spelled[images]], arrays[spelled[labels]]
    held = shortened(list(arrays), 200)
    raise InputError(f"The data file {path} holds {held}, not images and labels. {advice}")


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"The data file {path} " + ("is a folder." if path.is_dir() else "does not exist."))
    return path
