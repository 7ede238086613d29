"""The candidates for one setting of a search, such as a width. Each earns its share of the tries."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

_EVIDENCE = 5.0  # successes, before which a candidate's share moves little
_GREED, _LEAST_SHARE = 3, 0.03


class Rivalry(Generic[T]):
    """The first candidate is the best until there are results. Tries refer to them by their places."""

    def __init__(self, candidates: Sequence[T], stride: float) -> None:
        self.candidates, self._stride, self._dealt = candidates, stride, 0
        self._successes, self._expected = np.full((2, len(candidates)), _EVIDENCE)

    @property
    def shares(self) -> np.ndarray:
        weights = (self._successes / self._expected) ** _GREED
        weights = np.maximum(weights / weights.sum(), _LEAST_SHARE)
        return weights / weights.sum()

    @property
    def best(self) -> T:
        return self.candidates[int(self.shares.argmax())]

    def deal(self, count: int) -> np.ndarray:
        """A candidate's place for each of so many tries. An irrational stride spreads them evenly."""
        draws = (self._dealt + np.arange(count)) * self._stride % 1
        self._dealt += count
        return np.searchsorted(np.cumsum(self.shares)[:-1], draws)

    def learn(self, places: np.ndarray, successes: np.ndarray) -> None:
        """Takes in how well some tries did, from 0 to 1. They differed in nothing else but their images."""
        used = places == np.arange(len(self.candidates))[:, None]
        self._successes += used @ successes
        self._expected += used.sum(axis=1) * (successes.mean() if len(successes) else 0)
