"""Attacks whose restarts follow from a few counts. The same code plans them on the host and under jit."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.attacks import adi
from a3jax.attacks.base import Attack
from a3jax.attacks.osd import Keep
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import CLEAN, Round, Tries
from a3jax.kernels.base import Kernel, select
from a3jax.kernels.batch import narrow_type

T = TypeVar("T")
_GLANCE = "corner"


class Lookup:
    """Computes `build(*index)` for an index that may be traced, by building a table of every possible case.

    Each part of the index is a pair: how many values it can take, and its value. `made` gives the result.
    """

    def __init__(self, build: Callable[..., Any], *index: tuple[int, Any]) -> None:
        values: list[Sequence[int]] = []
        self.place: Any = 0
        for size, part in index:
            if isinstance(part, jax.Array):
                values.append(range(size))
                self.place = self.place * size + part
            else:
                values.append([int(part)])
        self.cases = [build(*case) for case in itertools.product(*values)]

    def made(self) -> Any:
        return self.among(self.cases)

    def among(self, trees: list[Any]) -> Any:
        """Picks the index's tree out of one for each case. A leaf that all share stays a plain value."""

        def column(first: Any, *others: Any) -> Any:
            if all(other is first or (np.isscalar(first) and other == first) for other in others):
                return first
            values = jnp.asarray([first, *others])
            return values.astype(narrow_type(values.dtype))[self.place]

        return trees[0] if len(trees) == 1 else jax.tree.map(column, *trees)


def where(condition: Any, chosen: T, other: T) -> T:
    """A choice between two states, which touches no device unless the condition is traced."""
    if isinstance(condition, jax.Array):
        return select(condition, chosen, other)
    return chosen if condition else other


class Tally(NamedTuple):
    """What an attack has done so far. Under jit these are traced."""

    survivors: Any
    unbroken_share: Any
    broken_by_odi: Any  # the images that fell before ODI's steps were over
    gradients_each: Any  # the gradients taken so far, for each image of the test set
    signs: Any  # the place in `adi.ALL_SIGNS` of the directions that worked in the latest restart


class Restart(NamedTuple):
    # Every restart has the same types of kernel in the same places. A None leaves one out.
    kernels: tuple[Lookup, ...]
    keep: Keep


class StateMachine(Attack):
    """An attack that asks for one restart after another, and so works in `perturb` too.

    A state is a named tuple of numbers, of which `restart` counts from 0. Under jit they are traced, so the
    methods branch on them only through `where` and `Lookup`.
    """

    @abc.abstractmethod
    def restart_count(self, problem: Problem) -> int:
        """The most restarts that it can make."""

    @abc.abstractmethod
    def first(self, tally: Tally) -> Any:
        """The state before the first restart."""

    @abc.abstractmethod
    def restart_in(self, problem: Problem, state: Any, tally: Tally) -> Restart: ...

    @abc.abstractmethod
    def following(self, problem: Problem, state: Any, tally: Tally) -> Any:
        """The state after a restart."""

    def goes_on(self, problem: Problem, state: Any) -> Any:
        return state.restart < self.restart_count(problem)

    def glance(self, problem: Problem) -> Kernel | None:
        """The kernel of an optional first round, whose logits rank the wrong classes in all later ones."""
        return None

    def stage(self, problem: Problem, state: Any) -> str:
        return f"{state.restart + 1}/{self.restart_count(problem)}"

    def note(self, problem: Problem) -> str | None:
        return None

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        problem, ranking, spent_before = ledger.problem, CLEAN, ledger.useful_gradients

        def tally_after(restart: int) -> Tally:
            own = ledger.fell_to == self.name
            directions = ledger.fell_with_direction[own & (ledger.fell_in_restart == restart)]
            return Tally(
                survivors=len(ledger.survivors),
                unbroken_share=np.mean(ledger.correct > 0),
                broken_by_odi=np.sum(own & ledger.fell_to_odi_steps),
                gradients_each=(ledger.useful_gradients - spent_before) / len(ledger),
                signs=adi.place_of_signs(directions),
            )

        if glance := self.glance(problem):
            yield Round(self.name, -1, _GLANCE, (Tries(ledger.survivors, (glance,)),), saves_ranking=_GLANCE)
            ranking = _GLANCE
        tally = tally_after(-1)
        state = self.first(tally)
        while self.goes_on(problem, state):
            lookups, keep = self.restart_in(problem, state, tally)
            tries = Tries(keep.choose(ledger), tuple(filter(None, (lookup.made() for lookup in lookups))))
            stage = self.stage(problem, state)
            yield Round(self.name, state.restart, stage, (tries,), ranking, note=self.note(problem))
            tally = tally_after(state.restart)
            state = self.following(problem, state, tally)
