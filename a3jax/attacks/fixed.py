"""Attacks whose restarts follow from a few counts. The same code runs on the host and under jit."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from a3jax.attacks import adi
from a3jax.attacks.base import Attack
from a3jax.attacks.osd import Keep
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import CLEAN, Round, Tries, cost_of
from a3jax.kernels import Kernel
from a3jax.kernels.plans import Choice

_GLANCE = "corner"


class Tally(NamedTuple):
    """What an attack has done so far. Under jit these are traced."""

    survivors: Any
    unbroken_share: Any
    broken_by_odi: Any  # the images that fell before ODI's steps were over
    gradients_each: Any
    signs: Any  # the place in `adi.ALL_SIGNS` of the directions that worked in the latest restart


class Restart(NamedTuple):
    # Every restart has the same types of kernel in the same places. A choice of None leaves one out.
    kernels: tuple[Choice, ...]
    keep: Keep


class Restarting(Attack):
    """A state machine that asks for one restart after another.

    A state is a named tuple of numbers, of which `restart` counts from 0. Under jit they are traced, so the
    methods branch on them only through `plans.where` and `plans.Choice`.
    """

    @abc.abstractmethod
    def restart_count(self, problem: Problem) -> int:
        """The most restarts that it can make."""

    @abc.abstractmethod
    def first(self, problem: Problem, tally: Tally) -> Any:
        """The state before the first restart."""

    @abc.abstractmethod
    def restart_in(self, problem: Problem, state: Any, tally: Tally) -> Restart: ...

    @abc.abstractmethod
    def following(self, problem: Problem, state: Any, tally: Tally) -> Any:
        """The state after a restart."""

    def goes_on(self, problem: Problem, state: Any) -> Any:
        return state.restart < self.restart_count(problem)

    def glance(self, problem: Problem) -> Kernel | None:
        """A first try on every image, whose logits rank the wrong classes in place of the clean ones."""
        return None

    def stage(self, problem: Problem, state: Any) -> str:
        return f"{state.restart + 1}/{self.restart_count(problem)}"

    def note(self, problem: Problem) -> str | None:
        return None

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        problem, ranking, spent_before = ledger.problem, CLEAN, ledger.useful_gradients

        def tally_after(restart: int) -> Tally:
            own = ledger.fell_to == self.name
            return Tally(
                survivors=len(ledger.survivors),
                unbroken_share=np.mean(ledger.correct > 0),
                broken_by_odi=np.sum(own & ledger.fell_to_odi_steps),
                gradients_each=(ledger.useful_gradients - spent_before) / len(ledger),
                signs=adi.place_of_signs(
                    ledger.fell_with_direction[own & (ledger.fell_in_restart == restart)]
                ),
            )

        if glance := self.glance(problem):
            yield Round(self.name, -1, _GLANCE, (Tries(ledger.survivors, (glance,)),), saves_ranking=_GLANCE)
            ranking = _GLANCE
        state = self.first(problem, tally := tally_after(-1))
        while self.goes_on(problem, state):
            choices, keep = self.restart_in(problem, state, tally)
            tries = Tries(keep.choose(ledger), tuple(filter(None, (choice.made() for choice in choices))))
            yield Round(
                self.name,
                state.restart,
                self.stage(problem, state),
                (tries,),
                ranking,
                note=self.note(problem),
            )
            state = self.following(problem, state, tally := tally_after(state.restart))


class _Place(NamedTuple):
    restart: Any = 0
    signs: Any = 0


class FixedSchedule(Restarting):
    """An attack whose restarts are known beforehand, but for the signs that ADI sees in the first."""

    @abc.abstractmethod
    def try_at(self, problem: Problem, restart: int, signs: adi.Signs) -> tuple[Kernel | None, ...]:
        """Every restart has the same types in the same places, with None for one that it leaves out."""

    @abc.abstractmethod
    def keep(self, restart: int) -> Keep: ...

    def first(self, problem: Problem, tally: Tally) -> _Place:
        return _Place()

    def restart_in(self, problem: Problem, state: _Place, tally: Tally) -> Restart:
        restart, signs = (self.restart_count(problem), state.restart), (len(adi.ALL_SIGNS), state.signs)

        def kernel_at(place: int) -> Choice:
            return Choice(lambda r, s: self.try_at(problem, r, adi.ALL_SIGNS[s])[place], (restart, signs))

        places = range(len(self.try_at(problem, 0, adi.Signs())))
        return Restart(tuple(map(kernel_at, places)), Choice(self.keep, (restart,)).made())

    def following(self, problem: Problem, state: _Place, tally: Tally) -> _Place:
        return _Place(state.restart + 1, state.signs + (state.restart == 0) * tally.signs)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        return self._present(problem, self.restart_count(problem) - 1)

    def cost(self, problem: Problem, survivors: int) -> Passes:
        total = Passes()
        for restart in range(self.restart_count(problem)):
            each = cost_of(self._present(problem, restart), problem.classes)
            total = total.plus(each.times(self.keep(restart).out_of(survivors)))
        return total

    def _present(self, problem: Problem, restart: int) -> tuple[Kernel, ...]:
        return tuple(filter(None, self.try_at(problem, restart, adi.Signs())))
