"""Folders of image files: one subfolder for each class, or a list of files and labels."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError
from a3jax.data import imagenet, listed_files, lists, pictures
from a3jax.data.classes import composed
from a3jax.data.lazy import Labelled
from a3jax.data.other_formats import refuse_other_format
from a3jax.data.paths import StrPath
from a3jax.data.preprocessing import IMAGENET_DEFAULT, Transform
from a3jax.data.selection import choose

_SYSTEM_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = {"train", "test", "val", "valid", "validation"}
_NAME_THEM = "List the model's classes in a file, one name to a line, and give it as --classes."


def load_folder(
    folder: Path,
    labels: StrPath | None,
    classes: Mapping[str, int] | None,
    n: int | None,
    preprocessing: str | Transform | None,
    channels: int | None,
    first_label: int | None,
) -> Labelled:
    if labels is None:
        paths, numbers = _by_class(folder, classes)
    else:
        names, numbers = lists.read_labelled_files(labels, classes or imagenet.classes(), first_label)
        paths = listed_files.locate(folder, names)
        listed_files.require_files(paths, f"The paths in {labels} start from {folder}.")
    chosen, numbers = choose(numbers, n, labels or folder)

    # The defaults follow from the whole folder, so that `n` changes no pixel.
    is_imagenet = all(path.parent.name in imagenet.classes() for path in paths)
    if preprocessing is None and is_imagenet and not pictures.all_one_size(paths, _is_turned_upright):
        preprocessing = IMAGENET_DEFAULT
    if channels is None:
        channels = 1 if not is_imagenet and pictures.all_grey(paths) else 3
    files = [paths[index] for index in chosen]
    return pictures.decode(files, preprocessing, channels, upright=_is_turned_upright), numbers


def _is_turned_upright(path: Path) -> bool:
    return not imagenet.is_own_file(path)


def _by_class(folder: Path, classes: Mapping[str, int] | None) -> tuple[list[Path], np.ndarray]:
    try:
        found = {composed(path.name): _images_below(path) for path in _entries(folder) if path.is_dir()}
    except OSError as error:
        raise InputError(f"The folder {folder} can't be read: {error}.") from error
    filled = [name for name, paths in found.items() if paths]
    if not filled:
        for path in _entries(folder):
            refuse_other_format(path)
        raise InputError(
            f"The folder {folder} has no subfolders with images. Put each class in its own, or list paths "
            "and labels in a CSV file and give it as --labels."
        )
    for name in filled:
        if name.lower() in _SPLITS and all(path.parent.name != name for path in found[name]):
            raise InputError(f"{folder / name} is a split, not a class. Give the folder of one split.")

    numbers = classes or _number_classes(folder, list(found), filled)
    if unknown := [name for name in filled if name not in numbers]:
        raise InputError(
            f"The folders {unknown[:5]} in {folder} are not among the listed classes. Name each folder as "
            "its class is named, or give the names that you use as --classes."
        )
    pairs = [
        (numbers[name], path) for name in sorted(filled, key=numbers.__getitem__) for path in found[name]
    ]
    return [path for _, path in pairs], np.array([number for number, _ in pairs], np.int64)


def _number_classes(folder: Path, names: list[str], filled: list[str]) -> Mapping[str, int]:
    numerals = {name: int(name) for name in filled if name.isdecimal() and len(name) < 10}
    for kind, numbers in (("class numbers", numerals), ("ImageNet's classes", imagenet.classes())):
        others = [name for name in filled if name not in numbers]
        if not others:
            return numbers
        if len(others) < len(filled):
            raise InputError(f"The folders in {folder} are {kind}, except {others[:5]}. {_NAME_THEM}")
    if empty := sorted(set(names) - set(filled)):
        raise InputError(
            f"The folders {empty[:5]} in {folder} hold no images, and whether they are classes changes the "
            f"others' numbers. {_NAME_THEM}"
        )
    return {name: number for number, name in enumerate(names)}


def _entries(folder: Path) -> list[Path]:
    names = sorted(entry.name for entry in os.scandir(folder))
    return [folder / name for name in names if not name.startswith(_SYSTEM_PREFIXES)]


def _images_below(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link that loops
        return []
    images = []
    for path in _entries(folder):
        if path.is_dir():
            images += _images_below(path, (*above, real))
        elif path.suffix.lower() in pictures.SUFFIXES:
            images.append(path)
    return images
