"""Adaptive Auto Attack (Liu et al., CVPR 2022): the schedule of its released code, and that of its paper."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from a3jax.attacks import adi
from a3jax.attacks.osd import Keep, Osd
from a3jax.attacks.restarts import FixedSchedule
from a3jax.attacks.state_machine import Lookup, Restart, StateMachine, Tally, where
from a3jax.core.threat import Linf
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Problem
from a3jax.kernels import Bias, Kernel, Odi, Pgd, RandomCorner, UniformNoise


class Stage(NamedTuple):
    share: float  # the share of the survivors that OSD keeps
    odi_steps: int
    attack_steps: int
    restarts: int


OPENING = (Stage(1, 0, 8, 1), Stage(1, 7, 15, 1), Stage(1, 7, 15, 1))
USUAL = (
    *OPENING,
    Stage(0.7, 7, 32, 1),
    Stage(0.6, 7, 37, 1),
    Stage(0.5, 7, 37, 1),
    Stage(0.4, 7, 42, 1),
    Stage(0.3, 7, 47, 1),
    Stage(0.2, 7, 52, 1),
    Stage(0.1, 7, 57, 1),
    Stage(0.1, 7, 57, 4),
    Stage(0.065, 7, 62, 4),
    Stage(0.03, 7, 67, 50),
)
# For models where ODI's steps alone break many images, a sign of masked gradients.
MASKED = (
    *OPENING,
    Stage(1, 10, 15, 10),
    Stage(1, 15, 20, 1),
    Stage(1, 15, 25, 1),
    Stage(1, 10, 20, 1),
    Stage(1, 10, 25, 1),
    Stage(1, 10, 28, 1),
    Stage(1, 10, 30, 1),
    Stage(0.8, 10, 35, 5),
    Stage(0.5, 10, 45, 5),
    Stage(0.5, 10, 55, 20),
)

_FLOOR = 100  # the fewest images that OSD keeps
_MASKED_SHARE, _FEW_SURVIVORS = 0.05, 0.1
_GRADIENTS_PER_IMAGE, _STEPS_WHEN_SPENT = 1000, 15
# The release has rules for 10, 100 and 1,000 classes. A model gets the nearest by ratio, up to these limits.
_LIKE_TEN, _LIKE_HUNDRED = 31, 316


class _Progress(NamedTuple):
    restart: Any = 0
    stage: Any = 0
    restarts_in_stage: Any = 0
    # These two are settled as each stage begins.
    masked: Any = False
    few_survive: Any = False
    signs: Any = 0  # what ADI has learnt, as a place in `adi.ALL_SIGNS`
    after_stage_0: Any = 0  # the number of survivors as stage 1 began
    observed: Any = 0  # the first restart of stage 1, from which ADI learns


@dataclasses.dataclass(frozen=True)
class A3(StateMachine):
    """Adaptive Auto Attack, with the schedule of its released code, which gave the published figures."""

    name: str = "a3"
    allows_bfloat16 = True

    def glance(self, problem: Problem) -> Kernel | None:
        return RandomCorner() if isinstance(problem.threat, Linf) else None

    def restart_count(self, problem: Problem) -> int:
        return sum(
            max(_stage(problem.classes, number, masked, True).restarts for masked in (False, True))
            for number in range(len(USUAL))
        )

    def first(self, tally: Tally) -> _Progress:
        return _Progress(few_survive=tally.unbroken_share < _FEW_SURVIVORS)

    def restart_in(self, problem: Problem, state: _Progress, tally: Tally) -> Restart:
        turns = math.lcm(*_periods(problem.classes))
        stage = (len(USUAL), state.stage), (2, state.masked)
        direction = (len(adi.ALL_SIGNS), state.signs), (turns, (state.restart - state.observed) % turns)
        spent = 2, tally.gradients_each >= _GRADIENTS_PER_IMAGE
        odi = Lookup(functools.partial(_odi, problem.classes), *stage, *direction)
        pgd = Lookup(functools.partial(_pgd, problem.classes), *stage, spent)
        return Restart((Lookup(UniformNoise), odi, pgd), self.keep(_stage_in(state, problem.classes).share))

    def following(self, problem: Problem, state: _Progress, tally: Tally) -> _Progress:
        observes = (state.stage == 1) & (state.restart == state.observed) & (problem.classes <= _LIKE_TEN)
        state = state._replace(
            restart=state.restart + 1,
            restarts_in_stage=state.restarts_in_stage + 1,
            signs=where(observes, tally.signs, state.signs),
        )
        by_odi = tally.broken_by_odi >= _MASKED_SHARE * state.after_stage_0
        next_stage = state._replace(
            stage=state.stage + 1,
            restarts_in_stage=0,
            masked=(state.stage + 1 >= len(OPENING)) & by_odi,
            few_survive=tally.unbroken_share < _FEW_SURVIVORS,
            after_stage_0=where(state.stage == 0, tally.survivors, state.after_stage_0),
            observed=where(state.stage == 0, state.restart, state.observed),
        )
        return where(state.restarts_in_stage < _stage_in(state, problem.classes).restarts, state, next_stage)

    def goes_on(self, problem: Problem, state: _Progress) -> Any:
        return state.stage < len(USUAL)

    def stage(self, problem: Problem, state: _Progress) -> str:
        name = f"stage {state.stage}/{len(USUAL) - 1}"
        return f"{name} (masked)" if state.masked else name

    def keep(self, share: float) -> Keep:
        """The survivors that a restart gets, where the schedule names this share."""
        return Keep(share, _FLOOR)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        return UniformNoise(), Odi(), Pgd()

    def cost(self, problem: Problem, survivors: int) -> Passes:
        total, few_survive = Passes(), survivors < _FEW_SURVIVORS * problem.images
        for number in range(len(USUAL)):
            stage = _stage(problem.classes, number, False, few_survive)
            steps, tries = stage.odi_steps + stage.attack_steps, self.keep(stage.share).out_of(survivors)
            total = total.plus(Passes(steps + 1, steps).times(tries * stage.restarts))
        return total


def _stage(classes: int, number: int, masked: bool, few_survive: bool = False) -> Stage:
    stage = (MASKED if masked else USUAL)[number]
    if classes > _LIKE_HUNDRED:
        restarts = 32 if number == len(USUAL) - 1 and not masked else stage.restarts + 1
        stage = stage._replace(attack_steps=stage.attack_steps + 10, restarts=restarts)
    return stage._replace(share=1, restarts=stage.restarts + 10) if few_survive else stage


def _stage_in(state: _Progress, classes: int) -> Stage:
    indices = (len(USUAL), state.stage), (2, state.masked), (2, state.few_survive)
    return Lookup(functools.partial(_stage, classes), *indices).made()


def _pgd(classes: int, number: int, masked: bool, spent: bool) -> Pgd:
    steps = _stage(classes, number, masked).attack_steps
    return Pgd(min(steps, _STEPS_WHEN_SPENT) if spent else steps)


def _odi(classes: int, number: int, masked: bool, signs: int, turn: int) -> Odi | None:
    """The ODI kernel of restart `turn`, counted from stage 1. The favoured class takes each rank in turn."""
    steps = _stage(classes, number, masked).odi_steps
    if number < 2:
        return Odi(steps) if steps else None
    rank, second = (1 + turn % period for period in _periods(classes))
    bias = (adi.Signs(1, 1) if masked else adi.ALL_SIGNS[signs]).bias(rank)
    if masked and number >= 11:
        bias = dataclasses.replace(bias, true_low=0.0, true_high=0.0)
    elif not masked and number >= 10:
        ranks = (rank, second) if classes <= _LIKE_TEN else (rank, rank)
        bias = Bias(-0.8, 0.1, ranks, (bias.weights[0], adi.RIVAL_WEIGHT))
    # The other classes' noise grows with their number, so the bias grows too.
    return Odi(steps, bias.times(max(classes / 10, 1)))


def _periods(classes: int) -> tuple[int, int]:
    """After how many restarts the first and the second favoured class come round again."""
    if classes <= _LIKE_TEN:
        return min(9, classes - 1), min(4, classes - 1)
    return (14, 4) if classes <= _LIKE_HUNDRED else (20, 4)


@dataclasses.dataclass(frozen=True)
class PaperA3(FixedSchedule):
    """A3 with the schedule in its paper's text. Its 62 restarts cost as much as the released schedule."""

    name: str = "a3-paper"
    restarts: int = 62
    allows_bfloat16 = True

    def restart_count(self, problem: Problem) -> int:
        return self.restarts

    def try_at(self, problem: Problem, restart: int, signs: adi.Signs) -> tuple[Kernel, ...]:
        return *adi.Adi(7).kernels(restart, signs), Pgd(min(25 + 5 * restart, 50))

    def keep(self, restart: int) -> Keep:
        return Osd().at(restart)
