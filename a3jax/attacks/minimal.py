"""The search behind `minimal_distances`. docs/attacks.md explains it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from a3jax.attacks.a3_plus import detours
from a3jax.attacks.a3_plus.tries import SPARSE_SMOOTHINGS, WIDENINGS, Bandit
from a3jax.attacks.base import Attack
from a3jax.attacks.osd import nearest_classes_first
from a3jax.core.errors import InputError, is_number
from a3jax.core.solvers import TINY
from a3jax.core.sparse import Sparse
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels.base import Kernel
from a3jax.kernels.smoothed_pgd import Shrink
from a3jax.kernels.sparse_pgd import SparseShrink
from a3jax.transforms.gradients.surrogates import RELU

LEAST_BUDGET = 10
# The shares of the budget for scouting the classes and for polishing. The rest goes to retries.
_SCOUTING, _POLISHING = 0.3, 0.2
_MOST_CLASSES, _SCOUT_STEPS, _RETRY_STEPS = 9, 8, 30
# A class or route that has been retried seems this much further away, so that a close second gets its turn.
_CLASS_FATIGUE, _ROUTE_FATIGUE, _SPARSE_FATIGUE = 0.05, 0.1, 0.1
# The retries take these widths of the surrogate gradient in turn, and all but the first add noise.
_SMOOTHINGS, _NOISE = (0.4, 1.5, 0.1), 0.3
_POLISH_HEAD_START = 0.25
_SPARSE_FIRST_STEPS, _SPARSE_SCOUT_STEPS, _SPARSE_RETRY_STEPS = 10, 5, 20
_SPARSE_SCOUTING, _SPARSE_NOISE = 0.2, 0.25


@dataclasses.dataclass(frozen=True)
class Minimal(Attack):
    """Scouts the likeliest classes, tries the nearest again, and then polishes the best witness."""

    budget: float = 300
    name: str = "minimal"
    minimises = True

    def __post_init__(self) -> None:
        if not is_number(self.budget, LEAST_BUDGET):
            raise InputError(
                f"The budget is at least {LEAST_BUDGET} gradients per image, not {self.budget!r}."
            )

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        left = self.budget * len(ledger) - ledger.useful_gradients
        steps = max(int(min(self.budget, left / max(len(ledger.survivors), 1))), 2)
        planner = _Planner(ledger, self.name)
        return planner.fewest_changes(steps) if isinstance(ledger.threat, Sparse) else planner.shortest(steps)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        search = SparseShrink() if isinstance(problem.threat, Sparse) else Shrink()
        return search, *detours.routes(problem)[:1]

    def cost(self, problem: Problem, survivors: int) -> Passes:
        return Passes(int(1.25 * self.budget), int(self.budget)).times(survivors)


class _Planner:
    """Plans the rounds of `Minimal`. `steps` is always the most gradients that each image may take.

    To *scout* a class or a route is to give it one short try. A broken image stays a survivor here.
    """

    def __init__(self, ledger: Ledger, attack: str) -> None:
        self._ledger, self._attack, self._restarts = ledger, attack, itertools.count()
        self._widenings = WIDENINGS if ledger.problem.surrogates - {RELU} else (0.0,)

    def shortest(self, steps: int) -> Iterator[Round]:
        """The rounds under Linf, L2 or L1, which scout each class, retry the nearest and then polish."""
        ledger, ids = self._ledger, self._ledger.survivors
        if detours.routes(ledger.problem) and steps >= LEAST_BUDGET // 2:
            yield from self._other_routes(steps // 2)
            steps -= steps // 2

        count = self._class_count(_SCOUTING * steps // _SCOUT_STEPS)
        classes = nearest_classes_first(ledger, ids)[:, :count]
        distances, retries = np.zeros((2, *classes.shape))
        scouting = min(_SCOUT_STEPS, steps // 2)
        for rank in range(count):
            tries = Tries(ids, (self._shrink(scouting, 0, target_rank=1),), classes[:, rank])
            yield self._round(f"class {rank + 1}/{count}", tries)
            distances[:, rank] = ledger.try_distances

        left = steps - count * scouting
        spare = left - max(int(_POLISHING * steps), 1)
        # Gaps that must close together, as a target's to every other class do, take longer to balance.
        turns = spare // (_RETRY_STEPS * (3 if ledger.problem.rule.balances else 1))
        for turn in range(turns):
            seeming = np.minimum(distances, ledger.threat.eps) * (1 + _CLASS_FATIGUE * retries)
            chosen = np.arange(len(ids)), seeming.argmin(axis=1)
            tries = Tries(ids, (self._shrink(spare // turns, turn, target_rank=1),), classes[chosen])
            yield self._round(f"retry {turn + 1}/{turns}", tries)
            distances[chosen] = np.minimum(distances[chosen], ledger.try_distances)
            retries[chosen] += 1
            left -= spare // turns

        polish = Shrink(left, 0, _SMOOTHINGS[0], self._widenings[0], _POLISH_HEAD_START)
        yield self._round("polish", Tries(ids, (polish,)), from_witnesses=True)

    def fewest_changes(self, steps: int) -> Iterator[Round]:
        """The rounds under L0 or a patch, where a count of pixels is too coarse to tell the nearest class.

        So each try works just below the image's best count, and the gap that it leaves there gives a finer
        estimate of its class's distance. The first turn finds a count, and the next ones scout each class.
        """
        ledger, smoothings = self._ledger, Bandit(SPARSE_SMOOTHINGS)
        clean_gaps = np.minimum(ledger.best_gaps, -TINY)
        count = self._class_count(_SPARSE_SCOUTING * steps // _SPARSE_SCOUT_STEPS)
        classes = np.argsort(-clean_gaps, kind="stable")[:, :count]
        estimates, tried = np.full(classes.shape, np.inf), np.zeros(classes.shape)
        lengths = [_SPARSE_FIRST_STEPS] + [_SPARSE_SCOUT_STEPS] * count
        lengths += [_SPARSE_RETRY_STEPS] * (steps // _SPARSE_RETRY_STEPS)
        for turn, wanted in enumerate(lengths):
            if (length := min(wanted, steps - sum(lengths[:turn]))) <= 0:
                return
            ids = ledger.survivors[ledger.distances[ledger.survivors] > 1]
            dealt = smoothings.deal(len(ids))
            ids, dealt = ids[np.argsort(dealt, kind="stable")], np.sort(dealt)  # the round's order
            ranks, noise = np.full(len(ids), max(turn - 1, 0)), 0.0
            if turn > count:
                ranks = (estimates[ids] * (1 + _SPARSE_FATIGUE * tried[ids])).argmin(axis=1)
                noise = _SPARSE_NOISE
            targets, radii = classes[ids, ranks], np.minimum(ledger.distances[ids] - 1, ledger.threat.eps)
            widening = self._widenings[turn % len(self._widenings)]
            groups = (
                Tries(ids, (SparseShrink(length, 1, smoothing, widening, noise),), targets)[dealt == number]
                for number, smoothing in enumerate(smoothings.candidates)
            )
            yield self._round(f"try {turn + 1}", *groups, from_witnesses=True)

            closed = np.maximum(1 - ledger.try_margins / clean_gaps[ids, targets], 0.01)
            found = np.where(np.isfinite(ledger.try_distances), ledger.try_distances, radii / closed)
            estimates[ids, ranks] = np.minimum(estimates[ids, ranks], found)
            tried[ids, ranks] += 1
            smoothings.learn(dealt, (estimates[ids].min(axis=1) / found) ** 4)

    def _other_routes(self, steps: int) -> Iterator[Round]:
        """Scouts the routes through the model's hard choices, and tries each image's nearest again."""
        ledger, ids, scouting = self._ledger, self._ledger.survivors, min(_SCOUT_STEPS, steps)
        routes = detours.routes(ledger.problem)[: max(int(detours.SCOUTING_SHARE * steps / scouting), 1)]
        distances, retries = np.zeros((2, len(routes), len(ids)))
        spare = steps - scouting * len(routes)
        turns = min(max(spare // _RETRY_STEPS, 1), spare)
        with ledger.on_routes(len(routes)):
            for number, route in enumerate(routes):
                tries = Tries(ids, (route, self._shrink(scouting, 0)))
                yield self._round(f"route {number + 1}/{len(routes)}", tries, note=detours.NOTE)
                distances[number] = ledger.try_distances
            for turn in range(turns):
                seeming = np.minimum(distances, ledger.threat.eps) * (1 + _ROUTE_FATIGUE * retries)
                best, shrink = seeming.argmin(axis=0), self._shrink(spare // turns, turn)
                groups = (Tries(ids[best == number], (route, shrink)) for number, route in enumerate(routes))
                yield self._round(f"route retry {turn + 1}/{turns}", *groups)
                order = np.argsort(best, kind="stable")
                np.minimum.at(distances, (best[order], order), ledger.try_distances)
                retries[best[order], order] += 1

    def _class_count(self, affordable: float) -> int:
        return int(np.clip(affordable, 1, min(_MOST_CLASSES, self._ledger.problem.rivals)))

    def _shrink(self, steps: int, turn: int, target_rank: int = 0) -> Shrink:
        # A detour, which has no target, starts with the choices' own gradients.
        widening = self._widenings[turn % len(self._widenings)] if target_rank or turn else 0.0
        smoothing = _SMOOTHINGS[turn % len(_SMOOTHINGS)]
        return Shrink(steps, target_rank, smoothing, widening, noise=_NOISE if turn else 0.0)

    def _round(self, stage: str, *tries: Tries, **details: Any) -> Round:
        return Round(self._attack, next(self._restarts), stage, tries, **details)
