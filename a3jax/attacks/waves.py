"""The gradient search of `a3-plus`: a short opening on every image, and then waves of the likeliest tries."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from a3jax.attacks import adi, black_box
from a3jax.attacks.odds import Choice, Odds, Recipe
from a3jax.attacks.osd import nearest_first, spread_sample
from a3jax.attacks.rivalry import Rivalry
from a3jax.attacks.spending import Spending
from a3jax.core.solvers import TINY
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Norm, Threat
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Bias, Kernel, Odi, SmoothedPgd, SparsePgd, UniformNoise
from a3jax.transforms.surrogates import RELU

TARGETED = Recipe(6, "clean"), Recipe(20, "noise"), Recipe(20, "odi")
UNTARGETED, LONG_RUN = Recipe(20, "odi", targeted=False), Recipe(60, "noise")

_OPENING_STEPS, _ODI_STEPS = 3, 4
# The first of each serves until there are results, and the last is the true gradient.
_SMOOTHINGS, WIDENINGS = (0.4, 1.5, 0.1, 0.0), (0.4, 1.5, 0.0)
# Large changes to a few pixels reach much further into a ReLU's range.
SPARSE_SMOOTHINGS, _SPARSE_NOISE = (1.5, 0.4, 3.0, 0.1), {"clean": 0.0, "noise": 0.25, "odi": 0.5}
_RACE_IMAGES, _RACE_STEPS, _RACE_SHARE = 32, 8, 0.1
# A wave's gradients: one for each survivor, this share of those spent, or this minimum, whichever is most.
_WAVE_GROWTH, _WAVE_LEAST = 0.12, 1500
# A randomised model's tries: their steps, and the rank of their target. Momentum averages out the noise.
_RANDOMISED_TRIES, _RANDOMISED_MOMENTUM = ((50, 0), (100, 1), (50, 2)), 0.8


class Style(NamedTuple):
    """Whether a try uses `SparsePgd` in place of `SmoothedPgd`, and its surrogate's width for ReLUs."""

    sparse: bool
    smoothing: float


def kernels(problem: Problem) -> tuple[Kernel, ...]:
    used: list[Kernel] = []
    if not isinstance(problem.threat, Sparse):
        used += [SmoothedPgd()] if problem.draws > 1 else [SmoothedPgd(), UniformNoise()]
    if problem.draws == 1 and _has_odi(problem):
        used.append(Odi())
    if SparsePgd.suits(problem.threat):
        used.append(SparsePgd())
    return tuple(used)


def _styles(threat: Threat, smooths: bool) -> list[Style]:
    """A user's threat may be of either kind, so both searches compete under it."""
    dense = [Style(False, width) for width in (_SMOOTHINGS if smooths else [0.0])]
    sparse = [Style(True, width) for width in (SPARSE_SMOOTHINGS if smooths else [0.0])]
    if isinstance(threat, Norm):
        return dense
    return sparse if isinstance(threat, Sparse) else [*sparse[:2], *dense]


class Waves:
    """With `surrogates` False it keeps to the true gradient.

    Attributes:
        gradient_is_hidden: Whether a surrogate has proved far better than the true gradient.
    """

    def __init__(
        self, ledger: Ledger, spending: Spending, recipes: Sequence[Recipe], surrogates: bool
    ) -> None:
        self._ledger, self._spending, self._recipes = ledger, spending, recipes
        replaced = ledger.problem.surrogates if surrogates else frozenset()
        self._suspects, self.gradient_is_hidden = sorted(replaced - {RELU}), False
        self._styles = Rivalry(_styles(ledger.threat, RELU in replaced), stride=2**0.5)
        self._widenings = Rivalry(WIDENINGS if self._suspects else (0.0,), stride=3**0.5)

    def rounds(self) -> Iterator[Round]:
        ledger, spending, clean_margins = self._ledger, self._spending, self._ledger.best_margin.copy()
        if not isinstance(ledger.threat, Norm) and len(self._styles.candidates) > 1:
            yield from self._race(self._styles, lambda style: (style, self._widenings.best))
        if self._suspects:
            note = f"The search also used surrogate gradients for: {', '.join(self._suspects)}."
            scores = yield from self._race(self._widenings, lambda width: (self._styles.best, width), note)
            self.gradient_is_hidden = scores[-1] < scores.max() / 2
        if ledger.problem.draws > 1:
            yield from self._randomised_rounds()
            return
        opening = self._best_kernels(max(spending.affordable_steps(_OPENING_STEPS), 1), False)
        yield spending.round("opening", Tries(nearest_first(ledger), opening))

        odds = Odds(ledger, self._recipes, clean_margins)
        for wave in itertools.count(1):
            before, wanted = spending.spent, spending.worth_spending()
            size = max(len(ledger.survivors), _WAVE_GROWTH * before, min(_WAVE_LEAST, wanted / 4))
            if wanted:
                yield from self._wave(f"wave {wave}", odds, odds.choose(min(size, wanted)))
            if spending.spent == before:
                break
        ledger.cut_short = spending.images_still_fall

    def _race(
        self, rivalry: Rivalry, settings: Callable[[Any], tuple[Style, float]], note: str | None = None
    ) -> Generator[Round, None, np.ndarray]:
        """Tries each candidate on the same images, and returns their scores."""
        ledger, count = self._ledger, len(rivalry.candidates)
        affordable = int(_RACE_SHARE * self._spending.left / count / _RACE_STEPS)
        sample = np.sort(spread_sample(ledger, min(_RACE_IMAGES, affordable)))
        before, recipe = ledger.best_margin[sample], Recipe(_RACE_STEPS, "clean", targeted=False)
        tries = (Tries(sample, self._kernels(recipe, *settings(each))) for each in rivalry.candidates)
        yield dataclasses.replace(self._spending.round("race", *tries), note=note)
        if not len(sample) or len(ledger.try_margins) < count * len(sample):
            return np.zeros(count)
        # Any break is as good as any other.
        gains = np.maximum(np.minimum(ledger.try_margins.reshape(count, -1), 0) - before, 0)
        scores = gains / np.maximum(gains.max(axis=0), TINY)
        rivalry.learn(np.repeat(np.arange(count), len(sample)), scores.ravel())
        return scores.sum(axis=1)

    def _wave(self, stage: str, odds: Odds, choices: list[Choice]) -> Iterator[Round]:
        """Runs the chosen tries side by side, and learns from them."""
        ledger, spending, groups, dealt = self._ledger, self._spending, [], []
        for choice in choices:
            widths = np.stack([w.deal(len(choice.ids)) for w in (self._styles, self._widenings)], axis=1)
            # In the order that the round will have: by their widths, and then by image.
            order = np.lexsort((choice.ids, *widths.T[::-1]))
            dealt.append((order, widths[order]))
            for pair in np.unique(widths, axis=0):
                settings = self._styles.candidates[pair[0]], self._widenings.candidates[pair[1]]
                tries = Tries(choice.ids, self._kernels(choice.recipe, *settings), choice.targets)
                groups.append(tries[order[(widths[order] == pair).all(axis=1)]])
        queries = black_box.cost(ledger.problem, len(ledger.survivors), spending.left + spending.spent)
        yield (round_ := spending.round(stage, *groups, expected=spending.expected().plus(queries)))
        if len(round_.ids) < sum(len(choice.ids) for choice in choices):  # there was no more to spend
            return

        results = np.split(ledger.try_margins, np.cumsum([len(choice.ids) for choice in choices]))
        for choice, (order, widths), after in zip(choices, dealt, results, strict=False):
            odds.learn(choice.recipe, choice.ids[order], choice.gaps[order], after)
            closed = np.clip(1 - after / np.minimum(choice.gaps[order], -TINY), 0, 1)
            # By the root, so that many small gains count beside a rare break.
            self._styles.learn(widths[:, 0], np.sqrt(closed))
            self._widenings.learn(widths[:, 1], np.sqrt(closed))

    def _kernels(self, recipe: Recipe, style: Style, widening: float) -> tuple[Kernel, ...]:
        problem, rank = self._ledger.problem, int(recipe.targeted)
        if style.sparse:
            return (SparsePgd(recipe.steps, rank, style.smoothing, widening, _SPARSE_NOISE[recipe.start]),)
        start: tuple[Kernel, ...] = () if recipe.start == "clean" else (UniformNoise(),)
        # ODI follows the true gradient, which is of no use where that is hidden.
        has_odi = recipe.start == "odi" and _has_odi(problem) and not self.gradient_is_hidden
        if has_odi:  # it leans towards a target as ADI does
            start += (Odi(_ODI_STEPS, adi.Signs().bias(rank=1) if recipe.targeted else Bias()),)
        steps = recipe.steps - _ODI_STEPS if has_odi else recipe.steps
        momentum = _RANDOMISED_MOMENTUM if problem.draws > 1 else 0.0
        return *start, SmoothedPgd(steps, rank, style.smoothing, widening, momentum)

    def _randomised_rounds(self) -> Iterator[Round]:
        """Every image adds to the mean accuracy, so each gets a few long tries."""
        ledger, spending = self._ledger, self._spending
        for most_steps, rank in _RANDOMISED_TRIES:
            if rank < ledger.classes and (steps := spending.affordable_steps(most_steps)):
                ids = ledger.survivors
                targets = (
                    np.argsort(-ledger.best_gaps[ids], axis=1, kind="stable")[:, rank - 1] if rank else None
                )
                tries = Tries(ids, self._best_kernels(steps, rank > 0), targets)
                yield spending.round(f"target {rank}" if rank else "opening", tries, capped=False)

    def _best_kernels(self, steps: int, targeted: bool) -> tuple[Kernel, ...]:
        return self._kernels(Recipe(steps, "clean", targeted), self._styles.best, self._widenings.best)


def _has_odi(problem: Problem) -> bool:
    return problem.differentiable and Odi.suits(problem.threat)
