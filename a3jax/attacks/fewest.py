"""The search behind `minimal_distances` under a sparse threat.

A count is too coarse to tell which class is nearest. So each try works just below the image's best count, and
the gap that it leaves there gives a finer estimate of its class's distance.
"""

from collections.abc import Iterator

import numpy as np

from a3jax.attacks.recipes import SPARSE_SMOOTHINGS, WIDENINGS
from a3jax.attacks.rivalry import Rivalry
from a3jax.core.solvers import TINY
from a3jax.engine.nearest import NearestLedger
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels.sparse_pgd import SparseShrink
from a3jax.transforms.surrogates import RELU

_FIRST_STEPS, _SCOUT_STEPS, _RETRY_STEPS = 10, 5, 20
_MOST_CLASSES, _SCOUTING = 9, 0.2  # the share of the budget for a first look at each class
# A class that has been retried seems this much further away, so that a close second gets its turn.
_FATIGUE = 0.1
_NOISE = 0.25


def rounds(ledger: NearestLedger, attack: str, steps: int) -> Iterator[Round]:
    """Takes at most so many gradients for each image."""
    problem = ledger.problem
    smoothings = Rivalry(SPARSE_SMOOTHINGS, stride=2**0.5)
    widenings = WIDENINGS if problem.surrogates - {RELU} else (0.0,)
    clean_gaps = np.minimum(ledger.best_gaps, -TINY)
    count = int(np.clip(_SCOUTING * steps // _SCOUT_STEPS, 1, min(_MOST_CLASSES, problem.rivals)))
    classes = np.argsort(-clean_gaps, axis=1, kind="stable")[:, :count]
    estimates, tries = np.full(classes.shape, np.inf), np.zeros(classes.shape)

    for turn, length in enumerate(_lengths(steps, count)):
        ids = ledger.survivors[ledger.distances[ledger.survivors] > 1]
        # The first turn finds a count to work below, and the next ones look at each class.
        is_retry = turn > count
        if is_retry:
            ranks = (estimates[ids] * (1 + _FATIGUE * tries[ids])).argmin(axis=1)
        else:
            ranks = np.full(len(ids), max(turn - 1, 0))
        places = smoothings.deal(len(ids))
        order = np.argsort(places, kind="stable")
        ids, ranks, places = ids[order], ranks[order], places[order]
        targets, before = classes[ids, ranks], ledger.distances[ids]
        widening, noise = widenings[turn % len(widenings)], _NOISE if is_retry else 0.0
        groups = tuple(
            Tries(ids, (SparseShrink(length, 1, smoothing, widening, noise),), targets)[places == place]
            for place, smoothing in enumerate(smoothings.candidates)
        )
        yield Round(attack, turn, f"try {turn + 1}", groups, from_witnesses=True)

        closed = np.maximum(1 - ledger.try_margins / clean_gaps[ids, targets], 0.01)
        radii = np.minimum(before - 1, problem.threat.eps)
        found = np.where(np.isfinite(ledger.try_distances), ledger.try_distances, radii / closed)
        estimates[ids, ranks] = np.minimum(estimates[ids, ranks], found)
        tries[ids, ranks] += 1
        smoothings.learn(places, (estimates[ids].min(axis=1) / found) ** 4)


def _lengths(steps: int, classes: int) -> list[int]:
    """The steps of each turn, which add up to `steps`."""
    lengths: list[int] = []
    for wanted in [_FIRST_STEPS] + [_SCOUT_STEPS] * classes + [_RETRY_STEPS] * (steps // _RETRY_STEPS):
        if (left := steps - sum(lengths)) > 0:
            lengths.append(min(wanted, left))
    return lengths
