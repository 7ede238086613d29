"""How much `a3-plus` may still spend, and when it stops."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries, cost_of

# With no budget, it takes at most `_MOST` gradients, and stops when `_PATIENCE` gradients in a row have
# broken nothing. Each is so many for each survivor, plus a reserve, since a set of any size has a few hard
# images. The reserves are capped, so that a handful of images take seconds.
_MOST = {"each": 66, "reserve": 60_000, "reserve_each": 1000}
_PATIENCE = {"each": 9, "reserve": 10_000, "reserve_each": 350}
_LAST_OF_PATIENCE = 0.05  # less than this share is not worth a wave
# Late breaks typically make a run last about this many times its patience.
_TYPICAL_LENGTH = 1.7
# A forward pass costs about half a gradient.
QUERIES_PER_GRADIENT = 2


class Spending:
    """Makes an attack's rounds, and cuts each to what is left."""

    def __init__(self, ledger: Ledger, attack: str, budget: float | None) -> None:
        self._ledger, self._attack, self._restart = ledger, attack, 0
        self._limit = None if budget is None else _limit(ledger.problem, budget)
        self._start = ledger.useful_gradients if budget is None else 0
        self._attacked = self._standing = len(ledger.survivors)
        self._last_fall = 0
        self.queries_left = math.inf if self._limit is None else QUERIES_PER_GRADIENT * self.left

    @property
    def spent(self) -> int:
        """Padding is left out, so that the attack is the same on any hardware."""
        return self._ledger.useful_gradients - self._start

    @property
    def left(self) -> int:
        ledger, limit = self._ledger, self._limit
        if limit is None:  # its reserve doesn't shrink with the survivors, or success would cut a run short
            limit = _allowance(ledger.problem, len(ledger.survivors), self._attacked, **_MOST)
        return max(limit - self.spent, 0)

    @property
    def images_still_fall(self) -> bool:
        """Whether the last break is too recent for further ones to be unlikely."""
        return self._patience_left() > _LAST_OF_PATIENCE * self._patience

    @property
    def is_losing_patience(self) -> bool:
        """Whether it has gone well on the way from its last break to stopping. A budget has no such rule."""
        return self._limit is None and self._patience_left() < 0.6 * self._patience

    @property
    def has_budget(self) -> bool:
        return self._limit is not None

    @contextlib.contextmanager
    def on_top(self) -> Iterator[None]:
        """What is spent within counts against a budget, but not against the attack's own allowance."""
        before = self.spent
        yield
        if not self.has_budget:
            self._start += self.spent - before

    def affordable_steps(self, steps: int) -> int:
        """So many steps for every survivor, or as many as a budget pays for."""
        if self._limit is None:
            return steps
        return min(steps, self.left // max(len(self._ledger.survivors), 1))

    def worth_spending(self) -> int:
        """The gradients to spend if nothing more falls. A budget replaces the stopping rule."""
        patience = self._patience_left()
        if self._limit is None:
            return min(patience, self.left) if self.images_still_fall else 0
        return self.left if self._standing else 0

    def round(self, stage: str, *tries: Tries, capped: bool = True, expected: Passes | None = None) -> Round:
        """A round of as many of the tries, from the first, as can be paid for.

        Without `capped`, only a budget limits it, and not the attack's own allowance.
        """
        ledger, left = self._ledger, self.left
        paid: list[Tries] = []
        for group in tries:
            group = group[ledger.correct[group.ids] > 0]
            forward, backward = cost_of(group.kernels, ledger.classes)
            if not backward:
                self.queries_left = max(self.queries_left - len(group.ids) * forward, 0)
            elif capped or self._limit is not None:
                group = group[: left // backward]
                left -= len(group.ids) * backward
            paid.append(group[np.argsort(group.ids, kind="stable")])
        self._restart += 1
        return Round(self._attack, self._restart, stage, tuple(paid), expected_passes=expected)

    def expected(self) -> Passes:
        """The gradients that are likely still to come."""
        typical = int(_TYPICAL_LENGTH * self._patience) - self.spent
        # Early on, more breaks are to be expected. Each will put off the end.
        gradients = min(max(self.worth_spending(), typical), self.left)
        return Passes(gradients, gradients)

    def _patience_left(self) -> int:
        if (survivors := len(self._ledger.survivors)) < self._standing:
            self._standing, self._last_fall = survivors, self.spent
        return max(self._last_fall + self._patience - self.spent, 0) if survivors else 0

    @property
    def _patience(self) -> int:
        survivors = len(self._ledger.survivors)
        return _allowance(self._ledger.problem, survivors, survivors, **_PATIENCE)


def typical_gradients(problem: Problem, survivors: int, budget: float | None) -> int:
    """What the attack usually takes at one radius."""
    if budget is not None:
        return math.floor(budget * problem.images / problem.draws / problem.radii)
    return int(_TYPICAL_LENGTH * _allowance(problem, survivors, survivors, **_PATIENCE))


def _limit(problem: Problem, budget: float) -> int:
    """A budget covers the whole evaluation, with the model checks and the earlier radii."""
    return math.floor((problem.radii_done + 1) / problem.radii * budget * problem.images / problem.draws)


def _allowance(
    problem: Problem, survivors: int, images: int, each: int, reserve: int, reserve_each: int
) -> int:
    # The radii of a curve share two reserves between them.
    return each * survivors + min(2 * reserve // max(problem.radii, 2), reserve_each * images)
