"""Counts the passes through the model."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from a3jax.core import keys


class Passes(NamedTuple):
    """Images pushed through the model. A gradient counts once in each direction."""

    forward: int = 0
    backward: int = 0

    def plus(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def minus(self, other: "Passes") -> "Passes":
        return Passes(self.forward - other.forward, self.backward - other.backward)

    def times(self, factor: int) -> "Passes":
        return Passes(self.forward * factor, self.backward * factor)

    @staticmethod
    def total(each: Iterable["Passes"]) -> "Passes":
        return functools.reduce(Passes.plus, each, Passes())


@dataclasses.dataclass
class Meter:
    """The passes of one piece of work, or of a whole run."""

    names: tuple[str | int, ...] = ()  # they identify the work, and seed a randomised model's keys
    passes: Passes = dataclasses.field(default_factory=Passes)
    padding: Passes = dataclasses.field(default_factory=Passes)  # those of them that no image needed
    by_device: list[int] = dataclasses.field(default_factory=list)  # each device's forward passes, from `add`

    def charge(self, passes: Passes, needed: Passes | None = None) -> None:
        """Counts some passes. If only some were `needed`, the rest are counted as padding too."""
        self.passes = self.passes.plus(passes)
        if needed is not None:
            self.padding = self.padding.plus(passes.minus(needed))

    def credit(self, needed: Passes) -> None:
        """Notes that images needed some of the passes that were charged as padding."""
        self.padding = self.padding.minus(needed)

    def plus(self, other: "Meter") -> "Meter":
        return Meter(self.names, self.passes.plus(other.passes), self.padding.plus(other.padding))

    def key(self, seed: int) -> np.ndarray:
        """A random key that no other pass has had, and that a resumed run finds again."""
        return keys.stream(seed, "model", *self.names, self.passes.forward)

    def bill(self, host: int, devices: int) -> np.ndarray:
        """Packs the counts into one array, the *bill*, for other hosts and the journal. `add` reads it."""
        return np.array([*self.passes, *self.padding, host, devices], np.int64)

    def add(self, bill: np.ndarray) -> None:
        forward, backward, idle_forward, idle_backward, host, devices = bill.tolist()
        self.charge(Passes(forward, backward), Passes(forward - idle_forward, backward - idle_backward))
        self.by_device += [0] * ((host + 1) * devices - len(self.by_device))
        for device in range(host * devices, (host + 1) * devices):
            self.by_device[device] += forward // devices  # a host's devices have equal shares of every batch
