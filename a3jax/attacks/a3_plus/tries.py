"""The tries of `a3-plus`: their kinds, the settings that compete in each, and their kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from a3jax.attacks.adi import Signs
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Norm, Threat
from a3jax.engine.ledger import Problem
from a3jax.kernels import Bias, Kernel, Odi, SmoothedPgd, SparsePgd, UniformNoise

T = TypeVar("T")


class TryKind(NamedTuple):
    """A try's length and start. A clean start is used only once for a target, as it would repeat itself."""

    steps: int
    start: Literal["clean", "noise", "odi"]
    targeted: bool = True
    precise: bool = False  # whether it is for margins too thin for bfloat16
    # A floor under an untargeted try's odds: its height for the image nearest to breaking, and how many
    # places down the ranking it has halved. Near images are often the luckiest so far, so their gains
    # understate those of far ones.
    luck: tuple[float, int] = 0.0, 1


class Tuning(NamedTuple):
    """The settings that compete within a kind of try."""

    smoothing: float  # the surrogate gradient's width for ReLUs
    first_step: float = 1.0  # as a share of eps
    sparse: bool = False  # whether it uses `SparsePgd` in place of `SmoothedPgd`


TARGETED = TryKind(6, "clean"), TryKind(20, "noise"), TryKind(20, "odi")
UNTARGETED = TryKind(20, "odi", False, luck=(0.04, 10)), TryKind(10, "odi", False, luck=(0.008, 150))
ENDGAME = TryKind(80, "noise", precise=True)

# Each setting's candidates. The first is used until there are results. A width of 0 is the true gradient.
WIDENINGS = 0.4, 1.5, 0.0  # the widths for operations that can hide a gradient
_TUNINGS = Tuning(0.4), Tuning(1.5), Tuning(0.1), Tuning(0.0)
_ENDGAME_TUNINGS = Tuning(0.0, first_step=2.0), Tuning(1.0), Tuning(0.3, first_step=2.0), Tuning(2.0)
SPARSE_SMOOTHINGS = 1.5, 0.4, 3.0, 0.1  # large changes to a few pixels reach much further into a ReLU's range

_ODI_SHARE = 0.2  # of the steps
_SPARSE_NOISE = {"clean": 0.0, "noise": 0.25, "odi": 0.5}
# A retry's inertia carries it over small bumps. The endgame's tries end on all but the true gradient.
_INERTIA, _ENDGAME_INERTIA, _ENDGAME_LAST_SMOOTHING = 0.3, 0.4, 0.002
_RANDOMISED_MOMENTUM = 0.8  # it averages out a randomised model's noise
_EVIDENCE = 5.0  # a candidate's share of the tries moves little until it has had about so many successes
_GREED, _LEAST_SHARE = 3, 0.03


def tunings(threat: Threat, smooths: bool, precise: bool = False) -> list[Tuning]:
    """The tunings that compete under a threat. A user's own threat may be sparse or not, so it gets both."""
    chosen = list(_ENDGAME_TUNINGS if precise else _TUNINGS)
    if not isinstance(threat, Norm):
        sparse = [Tuning(width, sparse=True) for width in SPARSE_SMOOTHINGS]
        chosen = sparse if isinstance(threat, Sparse) else [*sparse[:2], *chosen]
    return chosen if smooths else list(dict.fromkeys(tuning._replace(smoothing=0.0) for tuning in chosen))


def kernels_of(problem: Problem, kind: TryKind, tuning: Tuning, widening: float) -> tuple[Kernel, ...]:
    """The kernels of one try."""
    rank, steps = int(kind.targeted), kind.steps
    if tuning.sparse:
        return (SparsePgd(steps, rank, tuning.smoothing, widening, _SPARSE_NOISE[kind.start]),)
    start: list[Kernel] = [] if kind.start == "clean" else [UniformNoise()]
    if kind.start == "odi" and problem.differentiable and Odi.suits(problem.threat):
        odi_steps = round(_ODI_SHARE * steps)
        start.append(Odi(odi_steps, Signs().bias(rank=1) if kind.targeted else Bias()))  # as ADI leans
        steps -= odi_steps
    momentum = _RANDOMISED_MOMENTUM if problem.draws > 1 else 0.0
    search = SmoothedPgd(steps, rank, tuning.smoothing, widening, momentum, first_step=tuning.first_step)
    if kind.precise:
        search = dataclasses.replace(search, inertia=_ENDGAME_INERTIA, last_smoothing=_ENDGAME_LAST_SMOOTHING)
    elif start:
        search = dataclasses.replace(search, inertia=_INERTIA)
    return *start, search


def every_kernel(problem: Problem) -> list[Kernel]:
    """A kernel of each type that the tries may use."""
    kind = TARGETED[0] if problem.draws > 1 else UNTARGETED[0]
    tries = (kernels_of(problem, kind, tuning, 0.0) for tuning in tunings(problem.threat, smooths=False))
    return [kernel for kernels in tries for kernel in reversed(kernels)]


class Bandit(Generic[T]):
    """Shares tries among the candidates for one setting, and gives more to those that have done better."""

    def __init__(self, candidates: Sequence[T], stride: float = 2**0.5) -> None:
        self.candidates, self._stride, self._dealt = candidates, stride, 0
        self._successes, self._expected = np.full((2, len(candidates)), _EVIDENCE)

    @property
    def best(self) -> T:
        return self.candidates[int(self._shares().argmax())]

    def deal(self, count: int) -> np.ndarray:
        """A candidate's number for each of so many tries. An irrational stride spreads them evenly."""
        draws = (self._dealt + np.arange(count)) * self._stride % 1
        self._dealt += count
        return np.searchsorted(np.cumsum(self._shares())[:-1], draws)

    def learn(self, numbers: np.ndarray, successes: np.ndarray) -> None:
        """Learns how well the candidates `numbers` did, from 0 to 1, in tries that were otherwise alike."""
        used = numbers == np.arange(len(self.candidates))[:, None]
        self._successes += used @ successes
        self._expected += used.sum(axis=1) * (successes.mean() if len(successes) else 0)

    def _shares(self) -> np.ndarray:
        weights = (self._successes / self._expected) ** _GREED
        weights = np.maximum(weights / weights.sum(), _LEAST_SHARE)
        return weights / weights.sum()
