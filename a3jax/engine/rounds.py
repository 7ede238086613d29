"""What an attack asks of the engine, which is rounds of tries, and what comes of them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from a3jax.engine.cost import Passes
from a3jax.kernels import Kernel

CLEAN = "clean"  # the name under which the ledger keeps the clean images' logits


@dataclasses.dataclass(frozen=True, eq=False)
class Tries:
    """One try for each entry of `ids`. A try runs `kernels` in turn, each from where the last one ended.

    Attributes:
        ids: The images. One that is listed several times gets other random draws each time.
        targets: For each try, a wrong class to put at rank 1, ahead of the round's ranking.
    """

    ids: np.ndarray
    kernels: tuple[Kernel, ...]
    targets: np.ndarray | None = None

    def __getitem__(self, index: slice | np.ndarray) -> "Tries":
        return Tries(self.ids[index], self.kernels, None if self.targets is None else self.targets[index])


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """Tries that run side by side, so that none depends on another's result.

    Attributes:
        attack: The name under which the report lists the images that this round breaks.
        restart: With that name, this picks the random draws. Give each round its own.
        stage: What the progress line calls this round.
        ranking: The name of the logits in the ledger that rank each image's wrong classes.
        saves_ranking: The name under which the ledger keeps the logits at each image's best point.
        note: A remark to add to the report.
        expected_passes: What the attack expects this round and its later ones to take, if that differs
            from its declared cost.
        from_witnesses: Whether a try starts from its image's witness, if it has one.
        precise: Whether its margins are too thin for bfloat16, so that an accelerator uses TF32 at least.
    """

    attack: str
    restart: int
    stage: str
    tries: tuple[Tries, ...]
    ranking: str = CLEAN
    saves_ranking: str | None = None
    note: str | None = None
    expected_passes: Passes | None = None
    from_witnesses: bool = False
    precise: bool = False

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The image of each try. A try's number is its place here."""
        return np.concatenate([np.zeros(0, np.int64), *(group.ids for group in self.tries)])

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """For each try, the place in `tries` of the group that it belongs to."""
        return np.repeat(np.arange(len(self.tries)), [len(group.ids) for group in self.tries])

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """For each try, its target or -1."""
        each = [np.full(len(g.ids), -1) if g.targets is None else g.targets for g in self.tries]
        return np.concatenate([np.zeros(0, np.int64), *each])

    @functools.cached_property
    def repeats(self) -> np.ndarray:
        """For each try, how many earlier ones have the same image."""
        order = np.argsort(self.ids, kind="stable")
        repeats = np.empty(len(order), int)
        repeats[order] = np.arange(len(order)) - np.searchsorted(self.ids[order], self.ids[order])
        return repeats

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for group in self.tries if len(group.ids) for kernel in group.kernels]


class Outcome(NamedTuple):
    """The results of some of a round's tries, in the form that hosts exchange and that a run saves."""

    # For each try:
    numbers: np.ndarray  # its place in the round
    ids: np.ndarray
    margin: np.ndarray  # the best that it reached
    best_gaps: np.ndarray
    logits: np.ndarray  # with no columns unless the round saves a ranking
    health: np.ndarray  # the counts that `Health` names
    rejected: np.ndarray  # points that the search took for witnesses, and the verdict did not
    has_witness: np.ndarray
    # For each try that has a witness, the verdict on it:
    correct: np.ndarray  # the share of the model's draws that withstand the witness, so usually 0
    predictions: np.ndarray
    clear: np.ndarray  # whether its margin is beyond rounding
    found_at: np.ndarray  # the pass of the try that found the witness
    direction: np.ndarray  # ODI's weights on the true and the reached class
    witnesses: Any = None  # only the rows of `has_witness`


def cost_of(kernels: Sequence[Kernel], classes: int) -> Passes:
    """The passes of one try that doesn't break its image."""
    plan = [gradient for kernel in kernels for gradient in kernel.passes(classes)]
    return Passes(len(plan), sum(plan))
