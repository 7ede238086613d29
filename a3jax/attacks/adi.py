"""Adaptive direction initialisation (ADI): lean ODI's directions the way that has worked on this model."""

import dataclasses
from typing import Any, NamedTuple

from a3jax.kernels.base import Kernel
from a3jax.kernels.starts import ANY_RANK, Bias, Odi, UniformNoise

RIVAL_WEIGHT = 0.8


class Signs(NamedTuple):
    """The paper's κ: the signs of the successful directions' sum, at the true and the reached class."""

    true: int = -1
    reached: int = 1

    def bias(self, rank: int) -> Bias:
        low, high = (-0.5, 0.1) if self.true < 0 else (-0.1, 0.5)
        return Bias(low, high, (rank, ANY_RANK), (RIVAL_WEIGHT * self.reached, 0.0))


ALL_SIGNS = Signs(-1, 1), Signs(-1, -1), Signs(1, 1), Signs(1, -1)


def place_of_signs(directions: Any) -> Any:
    """The place in `ALL_SIGNS` of these directions' signs. With no directions it is the first."""
    true, reached = directions.sum(axis=0)
    return 2 * (true > 0) + (reached < 0)


@dataclasses.dataclass(frozen=True)
class Adi:
    """Adaptive direction initialisation, a start for any attack.

    The first restart begins with plain ODI. Later ones bias ODI's direction towards what worked in the first.

    Attributes:
        steps: The number of ODI steps.
        reverse: Whether to turn the bias round. That is the paper's R-ADI ablation, and a weaker attack.
    """

    steps: int = 7
    reverse: bool = False

    def kernels(self, restart: int, signs: Signs) -> tuple[Kernel, ...]:
        bias = signs.bias(ANY_RANK) if restart else Bias()
        return UniformNoise(), Odi(self.steps, bias.times(-1 if self.reverse else 1))
