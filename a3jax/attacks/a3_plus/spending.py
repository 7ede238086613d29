"""How much `a3-plus` may still spend, and when it stops."""

import math
from typing import Any, NamedTuple

import numpy as np

from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries, cost_of


class _Allowance(NamedTuple):
    """A number of gradients: so many for `each` survivor, plus a `reserve` for a set's few hard images."""

    each: int
    reserve: int
    reserve_each: int  # caps the reserve, so that a handful of images take seconds

    def of(self, problem: Problem, survivors: int, images: int) -> int:
        shared = 2 * self.reserve // max(problem.radii, 2)  # the radii of a curve share two reserves
        return self.each * survivors + min(shared, self.reserve_each * images)


# With no budget the attack takes at most `_MOST` gradients, and stops after `_PATIENCE` with no break.
_MOST, _PATIENCE = _Allowance(66, 60_000, 1000), _Allowance(9, 10_000, 350)
_LAST_OF_PATIENCE = 0.05  # less than this share is not worth a wave
_TYPICAL_LENGTH = 1.7  # late breaks typically make a run last this many times its patience
QUERIES_PER_GRADIENT = 2  # a forward pass costs about half a gradient


class Spending:
    """Makes the attack's rounds, and cuts each to what is left.

    Attributes:
        exempt: The gradients that don't count against the attack's own allowance. A budget exempts none.
        queries_left: The forward passes that the search without gradients may still take.
    """

    def __init__(self, ledger: Ledger, attack: str, budget: float | None) -> None:
        self._ledger, self._attack, self._restart = ledger, attack, 0
        self._attacked = self._standing = len(ledger.survivors)
        self._spent_at_last_break = 0
        self.has_budget = budget is not None
        self.exempt, self.queries_left = ledger.useful_gradients, math.inf
        if budget is not None:  # it covers the whole evaluation, with the model checks and the earlier radii
            problem, self.exempt = ledger.problem, 0
            share = (problem.radii_done + 1) / problem.radii
            self._limit = math.floor(share * budget * problem.images / problem.draws)
            self.queries_left = QUERIES_PER_GRADIENT * self.left

    @property
    def spent(self) -> int:
        """The gradients spent so far. Padding is left out, so that the attack is the same on any hardware."""
        return self._ledger.useful_gradients - self.exempt

    @property
    def left(self) -> int:
        # The reserve doesn't shrink with the survivors, or success would cut a run short.
        most = _MOST.of(self._ledger.problem, len(self._ledger.survivors), self._attacked)
        return max((self._limit if self.has_budget else most) - self.spent, 0)

    def images_still_fall(self) -> bool:
        """Whether the last break is too recent for further ones to be unlikely."""
        return self._patience_left() > _LAST_OF_PATIENCE * self._patience

    def is_losing_patience(self) -> bool:
        """Whether over 40% of the patience has gone since the last break. With a budget it is never so."""
        return not self.has_budget and self._patience_left() < 0.6 * self._patience

    def affordable_steps(self, steps: int) -> int:
        """The steps that every survivor can take: `steps`, or fewer if a budget can't pay for them."""
        return min(steps, self.left // max(len(self._ledger.survivors), 1)) if self.has_budget else steps

    def worth_spending(self) -> int:
        """The gradients to spend if nothing more falls. A budget replaces the stopping rule."""
        if self.has_budget:
            return self.left if self._note_breaks() else 0
        return min(self._patience_left(), self.left) if self.images_still_fall() else 0

    def expected(self) -> Passes:
        """The gradients that are likely still to come. Early on, more breaks will put off the end."""
        typical = int(_TYPICAL_LENGTH * self._patience) - self.spent
        gradients = min(max(self.worth_spending(), typical), self.left)
        return Passes(gradients, gradients)

    def round(self, stage: str, *tries: Tries, capped: bool = True, **details: Any) -> Round:
        """A round of as many of the tries, from the first, as can be paid for. `details` go to `Round`.

        Without `capped`, only a budget limits it, and not the attack's own allowance.
        """
        left, paid = self.left, []
        for group in tries:
            group = group[self._ledger.correct[group.ids] > 0]
            forward, backward = cost_of(group.kernels, self._ledger.classes)
            if not backward:
                self.queries_left = max(self.queries_left - len(group.ids) * forward, 0)
            elif capped or self.has_budget:
                group = group[: left // backward]
                left -= len(group.ids) * backward
            paid.append(group[np.argsort(group.ids, kind="stable")])
        self._restart += 1
        return Round(self._attack, self._restart, stage, tuple(paid), **details)

    def _note_breaks(self) -> int:
        """Renews the patience if an image has been broken, and returns the number of survivors."""
        if (survivors := len(self._ledger.survivors)) < self._standing:
            self._standing, self._spent_at_last_break = survivors, self.spent
        return survivors

    def _patience_left(self) -> int:
        return max(self._spent_at_last_break + self._patience - self.spent, 0) if self._note_breaks() else 0

    @property
    def _patience(self) -> int:
        survivors = len(self._ledger.survivors)
        return _PATIENCE.of(self._ledger.problem, survivors, survivors)


def typical_gradients(problem: Problem, survivors: int, budget: float | None) -> int:
    """The gradients that the attack usually takes at one radius."""
    if budget is not None:
        return math.floor(budget * problem.images / problem.draws / problem.radii)
    return int(_TYPICAL_LENGTH * _PATIENCE.of(problem, survivors, survivors))
