"""`a3-plus`, the default attack, which spends each gradient where it is likeliest to break an image.

docs/attacks.md describes its five stages, which are in these files:

- `waves.py` has the opening, the waves and the endgame. `tries.py` lists the kinds of try, `odds.py`
  estimates their chances, and `spending.py` says when to stop.
- `detours.py` has the tries that force a model's hard choices, after the opening.
- `second_opinions.py` has FAB and the black-box search.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import ClassVar

from a3jax.attacks.a3_plus import detours, second_opinions, tries
from a3jax.attacks.a3_plus.spending import Spending, typical_gradients
from a3jax.attacks.a3_plus.waves import Waves
from a3jax.attacks.base import Attack
from a3jax.core.errors import InputError, is_number
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round
from a3jax.kernels.base import Kernel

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
    allows_bfloat16 = True
    draws = 2

    def __post_init__(self) -> None:
        if self.budget is not None and not is_number(self.budget, least=1):
            raise InputError(f"The budget is 'quick' or at least 1 gradient per image, not {self.budget!r}.")

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        kinds = list(tries.TARGETED) if self.pairs else []
        if self.pairs and self.polish:
            kinds.append(tries.ENDGAME)
        if self.breadth or not self.pairs:
            kinds += tries.UNTARGETED
        spending = Spending(ledger, self.name, self.budget)
        waves = Waves(ledger, spending, kinds, self.smoothing)
        if ledger.problem.has_gradient(self.smoothing):
            yield from waves.rounds()
        yield from second_opinions.fab_rounds(ledger, spending)
        trusted = ledger.problem.gradients_trusted or waves.gradient_is_hidden
        yield from second_opinions.black_box_rounds(ledger, spending, trusted)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        searches = tries.every_kernel(problem) if problem.has_gradient(self.smoothing) else ()
        others = *second_opinions.fab_kernels(problem), *second_opinions.black_box_kernels(problem)
        return *searches, *detours.routes(problem)[:1], *others

    def cost(self, problem: Problem, survivors: int) -> Passes:
        gradients = typical_gradients(problem, survivors, self.budget)
        budget = math.inf if self.budget is None else gradients
        queries = second_opinions.black_box_cost(problem, survivors, budget)
        return queries.plus(Passes(gradients, gradients)) if problem.has_gradient(self.smoothing) else queries
