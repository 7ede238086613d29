"""The search behind `minimal_distances`. docs/attacks.md explains it."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator

import numpy as np

from a3jax.attacks import detours, fewest
from a3jax.attacks.base import Attack
from a3jax.core.errors import InputError
from a3jax.core.sparse import Sparse
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Problem
from a3jax.engine.nearest import NearestLedger
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Kernel
from a3jax.kernels.shrink import Shrink
from a3jax.kernels.sparse_pgd import SparseShrink
from a3jax.transforms.surrogates import RELU

LEAST_BUDGET = 10
# The shares of the budget for scouting and for polishing. The rest goes to retries.
_SCOUTING, _POLISHING = 0.3, 0.2
_MOST_CLASSES, _SCOUT_STEPS, _RETRY_STEPS = 9, 8, 30
# A class that has been retried seems this much further away, so that a close second gets its turn.
_FATIGUE = 0.05
# The retries take these widths of the surrogate gradient in turn, and all but the first add noise.
_SMOOTHINGS, _WIDENINGS, _NOISE = (0.4, 1.5, 0.1), (0.4, 1.5, 0.0), 0.3
_POLISH_HEAD_START = 0.25


@dataclasses.dataclass(frozen=True)
class Minimal(Attack):
    """Scouts the likeliest classes, tries the nearest again, and then polishes the best witness."""

    budget: float = 300
    name: str = "minimal"

    def __post_init__(self) -> None:
        is_number = isinstance(self.budget, numbers.Real) and not isinstance(self.budget, bool)
        if not (is_number and LEAST_BUDGET <= self.budget < math.inf):
            raise InputError(
                f"The budget is at least {LEAST_BUDGET} gradients per image, not {self.budget!r}."
            )

    def rounds(self, ledger: NearestLedger) -> Iterator[Round]:  # type: ignore[override]
        ids, problem, restarts = ledger.survivors, ledger.problem, itertools.count()
        left = self.budget * len(ledger) - ledger.useful_gradients
        steps = max(int(min(self.budget, left / max(len(ids), 1))), 2)
        if isinstance(problem.threat, Sparse):
            yield from fewest.rounds(ledger, self.name, steps)
            return
        has_suspects = bool(problem.surrogates - {RELU})

        def shrink(steps: int, turn: int, target_rank: int = 0) -> Kernel:
            place = turn % len(_SMOOTHINGS)
            # A detour starts with the choices' own gradients.
            widens = has_suspects and (target_rank or turn)
            widths = _SMOOTHINGS[place], _WIDENINGS[place] if widens else 0.0
            return Shrink(steps, target_rank, *widths, noise=_NOISE * (turn > 0))

        def search(stage: str, targets: np.ndarray, steps: int, turn: int = 0) -> Round:
            return Round(self.name, next(restarts), stage, (Tries(ids, (shrink(steps, turn, 1),), targets),))

        if detours.routes(problem) and steps >= LEAST_BUDGET // 2:
            yield from detours.nearest_rounds(ledger, self.name, restarts, steps // 2, shrink)
            steps -= steps // 2

        count = int(np.clip(_SCOUTING * steps // _SCOUT_STEPS, 1, min(_MOST_CLASSES, problem.rivals)))
        classes = np.argsort(-ledger.best_gaps[ids], axis=1, kind="stable")[:, :count]
        distances, retries = np.zeros((2, *classes.shape))
        scouting = min(_SCOUT_STEPS, steps // 2)
        for rank in range(count):
            yield search(f"class {rank + 1}/{count}", classes[:, rank], scouting)
            distances[:, rank] = ledger.try_distances

        spare = steps - count * scouting - max(int(_POLISHING * steps), 1)
        # Gaps that must close together, as a target's to every other class do, take longer to balance.
        turns = max(spare // (_RETRY_STEPS * (3 if problem.rule.balances else 1)), 0)
        for turn in range(turns):
            seeming = np.minimum(distances, problem.threat.eps) * (1 + _FATIGUE * retries)
            chosen = np.arange(len(ids)), seeming.argmin(axis=1)
            yield search(f"retry {turn + 1}/{turns}", classes[chosen], spare // turns, turn)
            distances[chosen] = np.minimum(distances[chosen], ledger.try_distances)
            retries[chosen] += 1

        left = steps - count * scouting - turns * (spare // max(turns, 1))
        polish = Shrink(left, 0, _SMOOTHINGS[0], _WIDENINGS[0] * has_suspects, _POLISH_HEAD_START)
        yield Round(self.name, next(restarts), "polish", (Tries(ids, (polish,)),), from_witnesses=True)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        return (SparseShrink() if isinstance(problem.threat, Sparse) else Shrink(), *detours.kernels(problem))

    def cost(self, problem: Problem, survivors: int) -> Passes:
        return Passes(int(1.25 * self.budget), int(self.budget)).times(survivors)

    @property
    def minimises(self) -> bool:
        return True
