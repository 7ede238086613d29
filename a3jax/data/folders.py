"""Folders of image files: one subfolder for each class, or a list of files and labels."""

import functools
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError, refusing, shortened
from a3jax.data import arrays, imagenet, pictures
from a3jax.data.preprocessing import IMAGENET_DEFAULT
from a3jax.data.text import composed
from a3jax.output.tables import grouped

_SYSTEM_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
_SPLITS = {"train", "test", "val", "valid", "validation"}
_NAME_THEM = "List the model's classes in a file, one name to a line, and give it as --classes."


def by_class(folder: Path, classes: Mapping[str, int] | None) -> tuple[list[Path], np.ndarray]:
    """The images in the subfolders, in the order of their classes, and their labels."""
    with refusing(OSError, f"The folder {folder} can't be read"):
        found = {composed(path.name): _images_below(path) for path in _entries(folder) if path.is_dir()}
    filled = [name for name, paths in found.items() if paths]
    if not filled:
        for path in _entries(folder):
            arrays.refuse_other_format(path)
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
    filled.sort(key=numbers.__getitem__)
    labels = {path: numbers[name] for name in filled for path in found[name]}
    return list(labels), np.array(list(labels.values()), np.int64)


def locate(folder: Path, names: list[str]) -> list[Path]:
    """The file for each name, which may lack its suffix. A name that matches none stays as it is."""
    images_in = functools.cache(_images_by_stem)
    paths: dict[Path, str] = {}
    for name in names:
        spellings = (folder / s for s in (name, composed(name), unicodedata.normalize("NFD", name)))
        if not (path := next(filter(os.path.isfile, spellings), None)):
            path = folder / name
            path, *others = images_in(path.parent).get(composed(path.name), [path])
            if others:
                raise InputError(f"{name} could be {path} or {others[0]}. List it with its suffix.")
        if paths.setdefault(path, name) != name:
            raise InputError(f"{shortened(path, 200)} is listed twice, under two spellings. Remove one.")
    return list(paths)


def usual_preprocessing(paths: list[Path]) -> str | None:
    """The default for a folder: none, unless it holds ImageNet's classes in images of several sizes."""
    if not _is_imagenet(paths):
        return None
    sizes = (pictures.size_of(path, is_turned_upright(path)) for path in paths)
    first = next(sizes)
    return None if all(size == first for size in sizes) else IMAGENET_DEFAULT


def usual_channels(paths: list[Path]) -> int:
    return 1 if not _is_imagenet(paths) and all(map(pictures.is_grey, paths)) else 3


def is_turned_upright(path: Path) -> bool:
    """Whether to apply the file's EXIF orientation. Published figures ignore it in ImageNet's own files."""
    return not imagenet.OWN_FILE.fullmatch(path.stem)


def _is_imagenet(paths: list[Path]) -> bool:
    return all(path.parent.name in imagenet.classes() for path in paths)


def _number_classes(folder: Path, names: list[str], filled: list[str]) -> Mapping[str, int]:
    """Numbers class folders: by their names if those are numerals or WordNet ids, or else in order."""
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


def _images_by_stem(folder: Path) -> dict[str, list[Path]]:
    try:
        images = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in pictures.SUFFIXES]
    except OSError:  # its images are then reported as missing
        return {}
    return grouped(images, lambda path: composed(path.stem))
