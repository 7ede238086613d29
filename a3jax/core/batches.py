"""Reads a test set that comes in pieces, such as a `DataLoader`, into two arrays on the host."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from a3jax.core import loaders
from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.images import as_array

_BATCHES_READ_AGAIN = 8
_PAIRS = 'Pass pairs, as in ((batch["image"], batch["label"]) for batch in batches).'
_PAIRS_FROM_A_LOADER = (
    "Make the DataLoader yield pairs, with "
    '`collate_fn=lambda rows: torch.utils.data.default_collate([(r["image"], r["label"]) for r in rows])`.'
)


def gathered(images: Any, labels: Any, beside: Sequence[Any] = ()) -> tuple[Any, Any]:
    """The images and labels of a `Dataset` or an iterable of batches. Arrays pass through.

    A `DataLoader` is read whole and in its data set's order. `beside` holds the other arguments that may
    have a row for each image, such as a mask, with which an order that can't be mended is refused.
    """
    ancestors = ancestors_of(images)
    is_dataset = "torch.utils.data.dataset.Dataset" in ancestors
    if not (is_dataset or _is_stream(images)):
        return images, labels
    if labels is not None:
        if isinstance(images, list | tuple):  # nested lists of pixels
            return images, labels
        raise InputError(
            f"The images are a {type(images).__name__}, and labels were given as well. Pass a NumPy or JAX "
            "array with the labels, or an iterable of (images, labels) batches and no labels."
        )
    source, shuffled = images, False
    is_indexed = loaders.is_loader(source) and not isinstance(source.dataset, Iterable)
    if loaders.is_loader(source):
        source = loaders.in_order(source)
    elif is_dataset and not isinstance(source, Iterable):
        source = map(source.__getitem__, range(len(source)))
    else:
        shuffled = loaders.shuffles_within(source)
    image_parts, label_parts = _read(_batches(source, is_dataset))
    images, labels = _joined(image_parts, "images"), _joined(label_parts, "labels")
    has_rows = any(np.shape(x)[:1] == images.shape[:1] and np.ndim(x) in (1, images.ndim) for x in beside)
    if has_rows and not is_indexed and (shuffled or not _repeats(source, is_dataset, images)):
        raise InputError(
            "The images come shuffled, or differ each time that they are read, so they can't be matched with "
            "the rows of the mask or the targets. Turn the shuffling and any augmentation off."
        )
    return images, labels


def _repeats(source: Iterable[Any], are_examples: bool, images: np.ndarray) -> bool:
    """Whether a second reading starts as the first did. An iterator has none, and so passes."""
    start = 0
    for batch, _ in itertools.islice(_batches(source, are_examples), _BATCHES_READ_AGAIN):
        if not np.array_equal(batch, images[start : start + len(batch)], equal_nan=True):
            return False
        start += len(batch)
    return True


def _is_stream(images: Any) -> bool:
    first = images[0] if isinstance(images, list | tuple) and images else images
    return (
        isinstance(images, Iterable) and not isinstance(images, str | Mapping) and not hasattr(first, "shape")
    )


def _batches(pieces: Iterable[Any], are_examples: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for number, piece in enumerate(pieces):
        if isinstance(piece, Mapping):
            remedy = _PAIRS_FROM_A_LOADER if loaders.is_loader(pieces) else _PAIRS
            raise InputError(f"Batch {number} is a mapping with the keys {list(piece)}. {remedy}")
        if not (isinstance(piece, tuple | list) and len(piece) == 2):
            parts = f" of {len(piece)} parts" if isinstance(piece, tuple | list) else ""
            raise InputError(
                f"Batch {number} is a {type(piece).__name__}{parts}, not a pair (images, labels)."
            )
        # They are copied, since a loader may fill the same buffer again.
        images = as_array(piece[0], f"images of batch {number}").copy()
        labels = as_array(piece[1], f"labels of batch {number}").copy()
        if are_examples or labels.ndim == 0:
            images, labels = images[None], labels[None]
        if images.shape[:1] != labels.shape[:1]:
            raise InputError(
                f"Batch {number} has images shaped {images.shape} and labels shaped {labels.shape}. "
                "It needs one label for each image."
            )
        yield images, labels


def _read(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    image_parts, label_parts, room = [], [], _memory_bytes() / 2
    for images, labels in batches:
        image_parts.append(images)
        label_parts.append(labels)
        room -= images.nbytes
        if room < 0:
            raise InputError(
                f"The first {len(image_parts):,} batches fill half of this machine's memory. If they repeat "
                "for ever, pass one epoch. Otherwise pass the images as a memory-mapped array."
            )
    if not image_parts:
        raise InputError("There are no images: the iterable is empty. An iterator can be read only once.")
    return image_parts, label_parts


def _memory_bytes() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _joined(parts: list[np.ndarray], name: str) -> np.ndarray:
    """Empties `parts` as it goes, so that the set is not held twice."""
    shape, dtype = parts[0].shape[1:], parts[0].dtype
    for number, part in enumerate(parts):
        if (part.shape[1:], part.dtype) != (shape, dtype):
            raise InputError(
                f"The {name} of batch {number} are each {part.dtype} shaped {part.shape[1:]}, and those of "
                f"batch 0 are {dtype} shaped {shape}. All must have one type and one shape."
            )
    end = sum(map(len, parts))
    whole = np.empty((end, *shape), dtype)
    while parts:
        part = parts.pop()
        whole[end - len(part) : end] = part
        end -= len(part)
    return whole
