"""Online statistics-based discarding (OSD): later restarts go only to the images nearest to falling."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.engine.ledger import Ledger

_ROUNDING = 5e-4  # so that 0.3 of 1,000 is 300, in float32 too


def nearest_first(ledger: Ledger) -> np.ndarray:
    """All survivors, in order of their best margin so far."""
    survivors = ledger.survivors
    return survivors[np.argsort(-ledger.best_margin[survivors], kind="stable")]


def nearest_classes_first(ledger: Ledger, ids: np.ndarray) -> np.ndarray:
    """For each of these images, all the classes in order of their best gap so far."""
    return np.argsort(-ledger.best_gaps[ids], kind="stable")


def spread_sample(ledger: Ledger, count: int) -> np.ndarray:
    """Survivors at even steps from the nearest miss to the furthest."""
    ranked = nearest_first(ledger)
    return ranked[:: max(len(ranked) // max(count, 1), 1)][:count]


class Keep(NamedTuple):
    """The `share` of all survivors with the best margin so far, but no fewer than `floor`."""

    share: float = 1.0
    floor: int = 1

    def out_of(self, survivors: Any) -> Any:
        """How many are kept. The number of survivors may be traced."""
        wanted = self.share * survivors + _ROUNDING
        if isinstance(wanted, jax.Array):
            return jnp.clip(wanted, self.floor, survivors).astype(jnp.int32)
        return min(max(int(wanted), self.floor), survivors)

    def choose(self, ledger: Ledger) -> np.ndarray:
        ranked = nearest_first(ledger)
        return np.sort(ranked[: self.out_of(len(ranked))])


@dataclasses.dataclass(frozen=True)
class Osd:
    """Online statistics-based discarding, which gives later restarts to the images nearest to breaking.

    Attributes:
        shares: The share of the unbroken images that each restart gets. The last one repeats, and the
            default is the paper's.
        floor: The fewest images that a restart gets, while so many are unbroken.
    """

    shares: tuple[float, ...] = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.065, 0.03)
    floor: int = 100

    def __post_init__(self) -> None:
        if not self.shares or not all(0 < share <= 1 for share in self.shares):
            raise InputError(f"OSD's shares must each lie in (0, 1], and are {self.shares}.")

    def at(self, restart: int) -> Keep:
        return Keep(self.shares[min(restart, len(self.shares) - 1)], self.floor)
