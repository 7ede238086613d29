"""Attacks that run another attack's rounds, to watch them, cut them short or leave images out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from a3jax.attacks import Attack
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, cost_of
from a3jax.evaluation.reports.report import Report
from a3jax.kernels import Kernel


def _of_inner(attribute: str) -> Any:
    return property(lambda wrapper: getattr(wrapper.attack, attribute))


@dataclasses.dataclass(frozen=True)
class Wrapper(Attack):
    """An attack around another. It takes the inner attack's name, and so makes the same random draws."""

    attack: Attack

    name = _of_inner("name")
    revision = _of_inner("revision")
    allows_bfloat16 = _of_inner("allows_bfloat16")
    draws = _of_inner("draws")

    def parts(self, problem: Problem) -> tuple[Attack, ...]:
        return tuple(dataclasses.replace(self, attack=part) for part in self.attack.parts(problem))

    def kernels(self, problem: Problem) -> Iterable[Kernel]:
        return self.attack.kernels(problem)

    def cost(self, problem: Problem, survivors: int) -> Passes | None:
        return self.attack.cost(problem, survivors)


@dataclasses.dataclass(frozen=True)
class Watched(Wrapper):
    """Runs another attack, and calls `look` on the ledger before its first round and after each."""

    look: Callable[[Ledger], None] = dataclasses.field(repr=False)

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        self.look(ledger)
        for round_ in self.attack.rounds(ledger):
            yield round_
            self.look(ledger)


@dataclasses.dataclass(frozen=True)
class CutOff(Wrapper):
    """Runs another attack, but starts no round once the run has averaged `gradients` for each image."""

    gradients: int

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        most = self.gradients * len(ledger)
        return itertools.takewhile(lambda _: ledger.useful_gradients < most, self.attack.rounds(ledger))

    def cost(self, problem: Problem, survivors: int) -> Passes | None:
        most, whole = self.gradients * problem.images, self.attack.cost(problem, survivors)
        return whole and min(whole, Passes(most, most))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Screen:
    """The images that a strong attack left so far from falling that weaker ones need not try them.

    Attributes:
        set_aside: For each image, whether it is one of those.
        margins: For each image, the best margin that the strong attack reached.
    """

    set_aside: np.ndarray
    margins: np.ndarray

    @classmethod
    def of(cls, report: Report, nearest: int) -> Self:
        """Sets aside the report's robust images, but for the `nearest` with the highest margins."""
        robust, set_aside = np.flatnonzero(report.robust), np.zeros(report.n, bool)
        set_aside[robust[np.argsort(-report.best_margin[robust], kind="stable")[nearest:]]] = True
        return cls(set_aside, report.best_margin)


@dataclasses.dataclass(frozen=True)
class Screened(Wrapper):
    """Runs another attack, but skips its tries on the images that a `Screen` set aside, as if they failed.

    The attack still plans for the whole set. The images set aside stand in OSD's ranking at the screen's
    margins, and their tries are counted as passes, so that shares and costs mean what they would without
    a screen. The other images get the same random draws as they would without one.

    Attributes:
        after: How many rounds run on every image before the screen applies.
    """

    screen: Screen
    after: int = 0

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        rounds, set_aside = self.attack.rounds(ledger), self.screen.set_aside
        yield from itertools.islice(rounds, self.after)
        ledger.best_margin[set_aside] = np.maximum(ledger.best_margin, self.screen.margins)[set_aside]
        note = (
            f"A screen set {set_aside.sum():,} images aside. Their tries were taken to fail, and are counted "
            "in the passes though they were not run."
        )
        for round_ in rounds:
            for group in round_.tries:
                left_out = int(set_aside[group.ids].sum())
                ledger.meter.charge(cost_of(group.kernels, ledger.classes).times(left_out))
            tries = tuple(group[~set_aside[group.ids]] for group in round_.tries)
            yield dataclasses.replace(round_, tries=tries, note=" ".join(filter(None, (round_.note, note))))
