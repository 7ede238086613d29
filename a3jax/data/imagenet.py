"""ImageNet's class numbers, and the 5,000 validation images that RobustBench evaluates."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError, shortened
from a3jax.data import lists, prepared
from a3jax.data.download import PublishedFile, fetch
from a3jax.data.paths import cache_folder
from a3jax.data.pictures import Listing, require_files
from a3jax.data.selection import choose
from a3jax.data.text import read_rows
from a3jax.output.folders import StrPath

IMAGE_LIST = PublishedFile(
    "https://raw.githubusercontent.com/RobustBench/robustbench/78fcc9e48a07a861268f295a777b975f25155964"
    "/robustbench/helper_files/imagenet_test_image_ids.txt",
    194_999,
    "d4121626d07722a0126c35b1563042e46a546f1a05ce705f2cdc635896d58574",
)
OWN_FILE = re.compile(r"ILSVRC\d{4}_(val|test)_\d{8}|n\d{8}_\d+")  # the names that ImageNet gave
_IN_TFDS = "imagenet2012"


@functools.cache
def classes() -> Mapping[str, int]:
    """The class number of each WordNet id in ILSVRC 2012."""
    return lists.read_classes(Path(__file__).with_name("imagenet_classes.txt"))


def list_validation(data_dir: Path, image_list: StrPath | None, n: int | None) -> Listing:
    """Lists the validation images in `data_dir/val`, in `data_dir` itself, or in TFDS's copy there."""
    if (data_dir / "val").is_dir():
        return list_folder(data_dir / "val", image_list, n)
    if any(data_dir.glob("n" + "[0-9]" * 8)) or any(data_dir.glob("ILSVRC2012_val_*")):
        return list_folder(data_dir, image_list, n)
    if prepared.is_prepared(_IN_TFDS, data_dir):
        names, labels = _read_list(image_list, n)
        files = [file for _, file in names]
        return prepared.list_split(_IN_TFDS, data_dir, "validation", None, files)._replace(labels=labels)
    raise InputError(
        f"There is no ImageNet in {data_dir}, and its licence rules out a download from here. Get the "
        "validation images of 2012 from image-net.org, and give the folder that holds `val` as --data_dir."
    )


def list_folder(folder: Path, image_list: StrPath | None, n: int | None) -> Listing:
    """Lists `n` of the images in `image_list`. Labels come from the list, and not from `folder`."""
    names, labels = _read_list(image_list, n)
    # The published archive unpacks without class folders.
    flat = not any((folder / wnid).is_dir() for wnid, _ in names) and any(folder.glob("*.JPEG"))
    paths = [folder / file if flat else folder / wnid / file for wnid, file in names]
    require_files(paths, f"To use just the images that are there, give --data={folder}.")
    return Listing(paths, labels)


def _read_list(image_list: StrPath | None, n: int | None) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The WordNet id and the file name of `n` images, and their labels."""
    image_list = image_list or fetch(IMAGE_LIST, cache_folder() / "imagenet_test_image_ids.txt")
    rows = read_rows(image_list)
    if rows[0].cells[0].lower() == "path":
        del rows[0]
    names = [name.partition("/")[::2] for name in lists.file_names(rows, 0)]
    for row, (wnid, file) in zip(rows, names, strict=True):
        if wnid not in classes() or not file:
            raise InputError(
                f"{row.place} is {shortened(row.cells[0])!r}. Each line names an ImageNet class and a file, "
                "as in n01440764/ILSVRC2012_val_00000293.JPEG."
            )
    chosen, labels = choose(np.array([classes()[wnid] for wnid, _ in names], np.int64), n, image_list)
    return [names[index] for index in chosen], labels
