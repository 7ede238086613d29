"""Which `n` images of a set are taken."""

import math
from typing import Any

import numpy as np

from a3jax.core.errors import InputError


class NotedLabels(np.ndarray):
    """Labels that carry a sentence on how their images were chosen, which `evaluate` puts in its report."""

    notes: tuple[str, ...] = ()

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from them is an ordinary array or number."""
        return array[()] if return_scalar else np.asarray(array)


def how_many(n: int | None, total: int, origin: object) -> int:
    if not total:
        raise InputError(f"There are no images in {origin}.")
    if n is not None and not (isinstance(n, int | np.integer) and 1 <= n <= total):
        raise InputError(f"n is {n!r}, and must lie between 1 and the {total} images of {origin}.")
    return total if n is None else int(n)


def choose(labels: np.ndarray, n: int | None, origin: object) -> tuple[np.ndarray, np.ndarray]:
    """Returns the positions and labels of the first `n` images, or of the first of each class if grouped.

    The first `n` of a set that is sorted by class would be a few classes, whose accuracy is not the set's.
    """
    first = np.arange(how_many(n, len(labels), origin))
    if len(first) == len(labels) or labels.dtype.kind not in "biuf" or not labels.size:
        return first, np.array(labels[first])
    columns = labels.reshape(len(labels), -1)
    numbers = columns[:, 0] if columns.shape[1] == 1 else columns.argmax(axis=1)
    _, classes, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
    chosen = _from_every_class(classes, sizes, len(first)) if _is_grouped(classes, sizes) else first
    if np.array_equal(chosen, first):
        return first, np.array(labels[first])
    noted = np.array(labels[chosen]).view(NotedLabels)
    noted.notes = (
        f"The {len(labels):,} images are grouped by class, so these {len(chosen):,} are the first of each "
        "class, in proportion to its size.",
    )
    return chosen, noted


def take(
    images: np.ndarray, labels: np.ndarray, n: int | None, origin: object, *, first: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `n` images and labels that `choose` picks, or with `first` simply the first `n`."""
    images, labels = np.atleast_1d(images, labels)
    if len(images) != len(labels):
        raise InputError(f"There are {len(images)} images and {len(labels)} labels for {origin}.")
    if first:
        labels = labels[: how_many(n, len(labels), origin)]
    chosen, labels = choose(labels, n, origin)
    # A slice leaves a memory map on the disk.
    return images[: len(chosen)] if chosen[-1] < len(chosen) else images[chosen], labels


def _is_grouped(classes: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the labels are sorted, or neighbours share a class far more often than after a shuffle."""
    steps, total = np.diff(classes), len(classes)
    if (steps >= 0).all() or (steps <= 0).all():
        return True
    changes_by_chance = total - 1 - np.sum(sizes * (sizes - 1)) / total
    # After a shuffle, the number of changes has a standard deviation of at most about sqrt(total) / 2.
    return np.count_nonzero(steps) <= max(changes_by_chance / 2, changes_by_chance - 3 * math.sqrt(total))


def _from_every_class(classes: np.ndarray, sizes: np.ndarray, n: int) -> np.ndarray:
    """Returns the positions of `n` images: the first of each class, in proportion to its size."""
    place_when_sorted = np.argsort(np.argsort(classes, kind="stable"))
    place_in_class = place_when_sorted - (np.cumsum(sizes) - sizes)[classes]
    depth = (place_in_class + 0.5) / sizes[classes]
    # Ties go by multiples of the golden ratio, which spread evenly over the classes.
    return np.sort(np.lexsort((classes * 0.6180339887 % 1, depth))[:n])
