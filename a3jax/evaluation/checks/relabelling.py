"""Searches for a renumbering of the classes under which the labels match a model's predictions.

Nothing here builds a table of classes by classes, so time and memory follow the number of images.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_OFFSETS_TRIED = 3


class Relabelling(NamedTuple):
    order: np.ndarray  # a permutation: `order[labels]` are the new labels
    # A search among many orders finds a good one by luck. This is the logarithm of how many are as simple.
    log_rivals: float


def candidates(labels: np.ndarray, predictions: np.ndarray, classes: int) -> Iterator[Relabelling]:
    """The likeliest renumberings: all classes shifted, a run of them shifted, and any permutation.

    A shift can be seen even with one image to a class.
    """
    wrong = (predictions != labels) & (predictions >= 0)
    offsets, counts = np.unique((predictions - labels)[wrong], return_counts=True)
    for offset in offsets[np.argsort(-counts, kind="stable")[:_OFFSETS_TRIED]].tolist():
        yield Relabelling((np.arange(classes) + offset) % classes, math.log(classes - 1))
        order = _shifted_run(labels, predictions, classes, offset)
        yield Relabelling(order, math.log(math.comb(classes + 1, 3)))
    order = matched(labels, predictions, classes)
    if moved := int(np.sum(order != np.arange(classes))):
        # At most half of the ways to pick that many classes in turn are orders that move them all.
        # The last factor shares the risk between all values of `moved`, as its reciprocals sum to 1.
        picks = math.lgamma(classes + 1) - math.lgamma(classes - moved + 1)
        yield Relabelling(order, picks + math.log(moved * (moved - 1) / 2))


def matched(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """A permutation that fits the labels to the predictions, by matching the commonest pairs first.

    Where a model fits some order well, this finds the same one as an optimal assignment, in far less time.
    """
    codes, counts = np.unique(
        (labels.astype(np.int64) * classes + predictions)[predictions >= 0], return_counts=True
    )
    sources, targets = np.divmod(codes, classes)
    ranking = np.lexsort((sources != targets, -counts))
    order, taken = np.full(classes, -1), np.zeros(classes, bool)
    for source, target in zip(sources[ranking].tolist(), targets[ranking].tolist(), strict=True):
        if order[source] < 0 and not taken[target]:
            order[source], taken[target] = target, True
    stays = (order < 0) & ~taken
    order[stays] = np.flatnonzero(stays)
    order[order < 0] = np.flatnonzero(~taken & ~stays)
    return order


def _shifted_run(labels: np.ndarray, predictions: np.ndarray, classes: int, offset: int) -> np.ndarray:
    """Shifts the run of labels that gains most by it, as an absent or misplaced class calls for.

    The classes that the run displaces go to its other end.
    """
    first, end = max(-offset, 0), classes - max(offset, 0)
    gains = np.bincount(labels, (predictions == labels + offset) * 1.0 - (predictions == labels), classes)
    totals = np.concatenate([[0], np.cumsum(gains[first:end])])
    stop = int(np.argmax(totals - np.minimum.accumulate(totals)))
    start = int(np.argmin(totals[: stop + 1]))
    order, window = np.arange(classes), slice(start, stop + abs(offset))
    order[window] = np.roll(order[window], -offset)
    return order
