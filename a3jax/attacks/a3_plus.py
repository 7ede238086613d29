"""`a3-plus`: ADI and OSD carried to their conclusion. docs/attacks.md explains each part."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import ClassVar

from a3jax.attacks import black_box, boundary, detours, recipes, waves
from a3jax.attacks.base import Attack
from a3jax.attacks.spending import Spending, typical_gradients
from a3jax.core.errors import InputError
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round
from a3jax.kernels import Kernel

# Gradients for each image and radius.
QUICK_BUDGET, QUICK_BUDGET_IF_RANDOMISED = 20, 400


@dataclasses.dataclass(frozen=True)
class A3Plus(Attack):
    """The default attack.

    Attributes:
        budget: The most gradients to spend, for each image given. With None, it decides by itself.
        smoothing: False, for an ablation, keeps the model's true gradient.
        pairs: False makes every try untargeted.
        breadth: False makes every try targeted.
        polish: False leaves out the endgame on the nearest misses.
    """

    budget: float | None = None
    smoothing: bool = True
    pairs: bool = True
    breadth: bool = True
    polish: bool = True
    name: str = "a3-plus"
    revision: ClassVar[int] = 3

    def __post_init__(self) -> None:
        is_number = isinstance(self.budget, numbers.Real) and not isinstance(self.budget, bool)
        if self.budget is not None and not (is_number and 1 <= self.budget < math.inf):
            raise InputError(f"The budget is 'quick' or at least 1 gradient per image, not {self.budget!r}.")

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        spending = Spending(ledger, self.name, self.budget)
        allowed = list(recipes.TARGETED) if self.pairs else []
        if self.pairs and self.polish:
            allowed.append(recipes.ENDGAME)
        if self.breadth or not self.pairs:
            allowed += recipes.UNTARGETED
        search = waves.Waves(ledger, spending, allowed, self.smoothing)
        if ledger.problem.has_gradient(self.smoothing):
            yield from search.rounds()
        yield from boundary.rounds(ledger, spending)
        yield from black_box.rounds(
            ledger, spending, ledger.problem.gradients_trusted or search.gradient_is_hidden
        )

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        searches = recipes.every_kernel(problem) if problem.has_gradient(self.smoothing) else ()
        return *searches, *detours.kernels(problem), *boundary.kernels(problem), *black_box.kernels(problem)

    def cost(self, problem: Problem, survivors: int) -> Passes:
        gradients = typical_gradients(problem, survivors, self.budget)
        queries = black_box.cost(problem, survivors, math.inf if self.budget is None else gradients)
        return Passes(gradients, gradients).times(problem.has_gradient(self.smoothing)).plus(queries)

    @property
    def allows_bfloat16(self) -> bool:
        return True

    @property
    def draws(self) -> int:
        return 2
