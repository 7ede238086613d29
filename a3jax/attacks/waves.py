"""The gradient search of `a3-plus`: a short opening on every image, and then waves of the likeliest tries."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.attacks import black_box, detours, recipes
from a3jax.attacks.odds import Odds, Plan
from a3jax.attacks.osd import nearest_first, spread_sample
from a3jax.attacks.recipes import ENDGAME, Recipe, Style
from a3jax.attacks.rivalry import Rivalry
from a3jax.attacks.spending import Spending
from a3jax.core.solvers import TINY
from a3jax.core.threat import Norm
from a3jax.engine.ledger import Ledger
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Kernel
from a3jax.transforms.surrogates import RELU

_OPENING_STEPS = 3
_RACE_IMAGES, _RACE_STEPS, _RACE_SHARE = 32, 8, 0.1
# A wave has this share of the gradients spent so far, and two for each survivor, within these limits. They
# are about what fills an accelerator's small batch and its large one with the longest tries.
_WAVE_GROWTH, _WAVE_LIMITS = 0.12, (1500, 6000)
# A round of the endgame has at most so many tries, and this multiple of a wave's gradients. Each of its
# gradients is reckoned to cost this many of a wave's, for its precision.
_ENDGAME_TRIES, _ENDGAME_SIZE, _ENDGAME_COST = 64, 2, 2
# A randomised model's tries: their steps, and the rank of their target.
_RANDOMISED_TRIES = (50, 0), (100, 1), (50, 2)


class Waves:
    """With `surrogates` False it keeps to the true gradient.

    Attributes:
        gradient_is_hidden: Whether a surrogate has proved far better than the true gradient.
    """

    def __init__(
        self, ledger: Ledger, spending: Spending, allowed: Sequence[Recipe], surrogates: bool
    ) -> None:
        self._ledger, self._spending, self._recipes = ledger, spending, allowed
        replaced = ledger.problem.surrogates if surrogates else frozenset()
        self._suspects, self.gradient_is_hidden = sorted(replaced - {RELU}), False
        self._styles, self._endgame_styles = (
            Rivalry(recipes.styles(ledger.threat, RELU in replaced, precise), stride=2**0.5)
            for precise in (False, True)
        )
        self._survivors_at_endgame = 0  # when its latest round began
        self._widenings = Rivalry(recipes.WIDENINGS if self._suspects else (0.0,), stride=3**0.5)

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
        widening = self._widenings.best if self.gradient_is_hidden else 0.0
        yield from detours.rounds(ledger, spending, self._styles.best, widening)

        odds = Odds(ledger, self._recipes, clean_margins)
        for number in itertools.count(1):
            before, plan = spending.spent, self._next_plan(odds)
            if plan.offers:
                yield from self._wave(number, odds, plan)
            if spending.spent == before:
                break
        ledger.cut_short = spending.images_still_fall

    def _next_plan(self, odds: Odds) -> Plan:
        """A wave or a round of the endgame, whichever promises more breaks for its cost."""
        spending, wanted = self._spending, self._spending.worth_spending()
        least = min(np.clip(2 * len(self._ledger.survivors), *_WAVE_LIMITS), wanted / 2)
        size = max(least, _WAVE_GROWTH * spending.spent)
        # What is left goes into this wave, if it would only make a thin one.
        wave = odds.plan([r for r in self._recipes if not r.precise], wanted if wanted < 1.5 * size else size)
        if ENDGAME not in self._recipes:
            return wave
        endgame = odds.plan([ENDGAME], min(_ENDGAME_TRIES * ENDGAME.steps, _ENDGAME_SIZE * size, wanted))
        # The odds can be wrong, so the attack never stops without an endgame since its last break.
        is_owed = spending.is_losing_patience and self._survivors_at_endgame != len(self._ledger.survivors)
        if not endgame.offers or not (is_owed or endgame.rate > _ENDGAME_COST * wave.last_rate):
            return wave
        self._survivors_at_endgame = len(self._ledger.survivors)
        return endgame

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

    def _wave(self, number: int, odds: Odds, plan: Plan) -> Iterator[Round]:
        """Runs the planned tries side by side, and learns from them."""
        ledger, spending, precise = self._ledger, self._spending, ENDGAME in plan.offers
        styles, widenings = self._endgame_styles if precise else self._styles, self._widenings
        groups, dealt = [], []
        for recipe, offer in plan.offers.items():
            places = np.stack([styles.deal(len(offer.ids)), widenings.deal(len(offer.ids))], axis=1)
            # In the order that the round will have: by their settings, and then by image.
            order = np.lexsort((offer.ids, *places.T[::-1]))
            offer, places = offer.take(order), places[order]
            dealt.append((recipe, offer, places))
            for pair in np.unique(places, axis=0):
                kernels = self._kernels(recipe, styles.candidates[pair[0]], widenings.candidates[pair[1]])
                tries = Tries(offer.ids, kernels, offer.targets if recipe.targeted else None)
                groups.append(tries[(places == pair).all(axis=1)])
        queries = black_box.cost(ledger.problem, len(ledger.survivors), spending.left + spending.spent)
        stage = f"{'endgame' if precise else 'wave'} {number}"
        round_ = spending.round(stage, *groups, expected=spending.expected().plus(queries))
        yield dataclasses.replace(round_, precise=precise)

        results = np.split(ledger.try_margins, np.cumsum([len(offer.ids) for _, offer, _ in dealt]))
        # The tries that broke an image share the credit for it.
        breakers = np.bincount(round_.ids[ledger.try_margins >= 0], minlength=len(ledger))
        credit = (ledger.correct == 0) / np.maximum(breakers, 1)
        for (recipe, offer, places), after in zip(dealt, results, strict=False):
            odds.learn(recipe, offer, after, breaks=credit[offer.ids[after >= 0]].sum())
            # By the root, so that many small gains count beside a rare break.
            successes = np.sqrt(np.clip(1 - after / np.minimum(offer.gaps, -TINY), 0, 1))
            styles.learn(places[:, 0], successes)
            widenings.learn(places[:, 1], successes)

    def _kernels(self, recipe: Recipe, style: Style, widening: float) -> tuple[Kernel, ...]:
        # ODI follows the true gradient, which is of no use where that is hidden.
        if self.gradient_is_hidden and recipe.start == "odi" and not style.sparse:
            recipe = recipe._replace(start="noise")
        return recipes.kernels(self._ledger.problem, recipe, style, widening)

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
