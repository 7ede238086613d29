"""The gradient search of `a3-plus`: a short opening on every image, and then waves of the likeliest tries."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.attacks.a3_plus import detours
from a3jax.attacks.a3_plus.odds import Odds, Proposals
from a3jax.attacks.a3_plus.second_opinions import black_box_cost
from a3jax.attacks.a3_plus.spending import Spending
from a3jax.attacks.a3_plus.tries import ENDGAME, WIDENINGS, Bandit, TryKind, Tuning, kernels_of, tunings
from a3jax.attacks.osd import nearest_classes_first, nearest_first, spread_sample
from a3jax.core.solvers import TINY
from a3jax.core.threat import Norm
from a3jax.engine.ledger import Ledger
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Kernel
from a3jax.transforms.gradients.surrogates import RELU

_OPENING_STEPS = 3
_RACE_IMAGES, _RACE_STEPS, _RACE_SHARE = 32, 8, 0.1
# A wave has this share of the gradients spent so far, and two for each survivor, within these limits. They
# are about what fills an accelerator's small batch and its large one with the longest tries.
_WAVE_GROWTH, _WAVE_LIMITS = 0.12, (1500, 6000)
# A round of the endgame has at most so many tries, and this multiple of a wave's gradients. Each of its
# gradients is reckoned to cost this many of a wave's, for its precision.
_ENDGAME_TRIES, _ENDGAME_SIZE, _ENDGAME_COST = 64, 2, 2
_RANDOMISED_TRIES = (50, 0), (100, 1), (50, 2)  # the steps of each, and the rank of its target


class Waves:
    """Plans the gradient search. A *wave* is a round of the tries that are likeliest to break an image.

    With `surrogates` False, the tries keep to the true gradient.

    Attributes:
        gradient_is_hidden: Whether a surrogate has proved far better than the true gradient.
    """

    def __init__(
        self, ledger: Ledger, spending: Spending, kinds: Sequence[TryKind], surrogates: bool
    ) -> None:
        self._ledger, self._spending, self._kinds = ledger, spending, kinds
        replaced = ledger.problem.surrogates if surrogates else frozenset()
        self._suspects = sorted(replaced - {RELU})  # the operations that may hide the gradient
        self._tunings = Bandit(tunings(ledger.threat, RELU in replaced))
        self._endgame_tunings = Bandit(tunings(ledger.threat, RELU in replaced, precise=True))
        self._widenings = Bandit(WIDENINGS if self._suspects else (0.0,), stride=3**0.5)
        self._survivors_at_endgame = 0  # how many there were when the latest round of the endgame began
        self.gradient_is_hidden = False

    def rounds(self) -> Iterator[Round]:
        ledger, spending, clean_margins = self._ledger, self._spending, self._ledger.best_margin.copy()
        if not isinstance(ledger.threat, Norm) and len(self._tunings.candidates) > 1:
            yield from self._race(self._tunings, lambda tuning: (tuning, self._widenings.best))
        if self._suspects:
            note = f"The search also used surrogate gradients for: {', '.join(self._suspects)}."
            scores = yield from self._race(self._widenings, lambda width: (self._tunings.best, width), note)
            self.gradient_is_hidden = scores[-1] < scores.max() / 2  # the last is the true gradient's
        if ledger.problem.draws > 1:
            yield from self._randomised_rounds()
            return
        opening = self._best_kernels(max(spending.affordable_steps(_OPENING_STEPS), 1), targeted=False)
        yield spending.round("opening", Tries(nearest_first(ledger), opening))
        widening = self._widenings.best if self.gradient_is_hidden else 0.0
        yield from detours.rounds(ledger, spending, self._tunings.best, widening)

        odds = Odds(ledger, self._kinds, clean_margins)
        for number in itertools.count(1):
            before, tries = spending.spent, self._next_tries(odds)
            if len(tries.ids):
                yield from self._wave(number, odds, tries)
            if spending.spent == before:
                break
        ledger.cut_short = spending.images_still_fall()

    def _next_tries(self, odds: Odds) -> Proposals:
        """A wave or a round of the endgame, whichever promises more breaks for its cost."""
        survivors, wanted = len(self._ledger.survivors), self._spending.worth_spending()
        least = min(np.clip(2 * survivors, *_WAVE_LIMITS), wanted / 2)
        size = max(least, _WAVE_GROWTH * self._spending.spent)
        # What is left goes into this wave, if it would only make a thin one.
        wave = odds.plan(precise=False, gradients=wanted if wanted < 1.5 * size else size)
        if ENDGAME not in self._kinds:
            return wave.tries
        most = min(_ENDGAME_TRIES * ENDGAME.steps, _ENDGAME_SIZE * size, wanted)
        endgame = odds.plan(precise=True, gradients=most)
        # The odds can be wrong, so the attack never stops without an endgame since its last break.
        is_owed = self._spending.is_losing_patience() and self._survivors_at_endgame != survivors
        if not len(endgame.tries.ids) or not (is_owed or endgame.rate > _ENDGAME_COST * wave.last_rate):
            return wave.tries
        self._survivors_at_endgame = survivors
        return endgame.tries

    def _wave(self, number: int, odds: Odds, tries: Proposals) -> Iterator[Round]:
        """Deals settings to the tries, runs them side by side, and learns from them."""
        ledger, spending, precise = self._ledger, self._spending, self._kinds[tries.kinds[0]].precise
        tunings = self._endgame_tunings if precise else self._tunings
        widenings, count = self._widenings, len(tries.ids)
        tries = tries.take(np.argsort(tries.kinds, kind="stable"))
        settings = np.stack([tries.kinds, tunings.deal(count), widenings.deal(count)], axis=1)
        # In the order that the round will have: by their settings, and then by image.
        order = np.lexsort((tries.ids, *settings.T[::-1]))
        tries, settings, groups = tries.take(order), settings[order], []
        for each in np.unique(settings, axis=0):
            kind, own = self._kinds[each[0]], tries.take((settings == each).all(axis=1))
            kernels = self._kernels(kind, tunings.candidates[each[1]], widenings.candidates[each[2]])
            groups.append(Tries(own.ids, kernels, own.targets if kind.targeted else None))
        queries = black_box_cost(ledger.problem, len(ledger.survivors), spending.left + spending.spent)
        stage = f"endgame {number}" if precise else f"wave {number}"
        expected = spending.expected().plus(queries)
        yield spending.round(stage, *groups, precise=precise, expected_passes=expected)

        # The tries that broke an image share the credit for it.
        breakers = np.bincount(tries.ids[ledger.try_margins >= 0], minlength=len(ledger))
        credit = (ledger.correct == 0) / np.maximum(breakers, 1)
        for place in np.unique(tries.kinds):
            rows = tries.kinds == place
            tried, after = tries.take(rows), ledger.try_margins[rows]
            odds.learn(tried, after, breaks=credit[tried.ids[after >= 0]].sum())
            # A success is the root of the share of the gap closed, so small gains count beside a rare break.
            successes = np.sqrt(np.clip(1 - after / np.minimum(tried.gaps, -TINY), 0, 1))
            tunings.learn(settings[rows, 1], successes)
            widenings.learn(settings[rows, 2], successes)

    def _race(
        self, bandit: Bandit, settings: Callable[[Any], tuple[Tuning, float]], note: str | None = None
    ) -> Generator[Round, None, np.ndarray]:
        """Tries each candidate on the same images, and returns their scores."""
        ledger, count = self._ledger, len(bandit.candidates)
        affordable = int(_RACE_SHARE * self._spending.left / count / _RACE_STEPS)
        sample = np.sort(spread_sample(ledger, min(_RACE_IMAGES, affordable)))
        before, kind = ledger.best_margin[sample], TryKind(_RACE_STEPS, "clean", targeted=False)
        tries = (Tries(sample, self._kernels(kind, *settings(each))) for each in bandit.candidates)
        yield self._spending.round("race", *tries, note=note)
        if not len(sample) or len(ledger.try_margins) < count * len(sample):
            return np.zeros(count)
        # Any break is as good as any other.
        gains = np.maximum(np.minimum(ledger.try_margins.reshape(count, -1), 0) - before, 0)
        scores = gains / np.maximum(gains.max(axis=0), TINY)
        bandit.learn(np.repeat(np.arange(count), len(sample)), scores.ravel())
        return scores.sum(axis=1)

    def _randomised_rounds(self) -> Iterator[Round]:
        """The rounds for a randomised model. Every image adds to its mean accuracy, so all get long tries."""
        ledger, spending = self._ledger, self._spending
        for most_steps, rank in _RANDOMISED_TRIES:
            if rank < ledger.classes and (steps := spending.affordable_steps(most_steps)):
                ids = ledger.survivors
                targets = nearest_classes_first(ledger, ids)[:, rank - 1] if rank else None
                tries = Tries(ids, self._best_kernels(steps, targeted=rank > 0), targets)
                yield spending.round(f"target {rank}" if rank else "opening", tries, capped=False)

    def _best_kernels(self, steps: int, targeted: bool) -> tuple[Kernel, ...]:
        return self._kernels(TryKind(steps, "clean", targeted), self._tunings.best, self._widenings.best)

    def _kernels(self, kind: TryKind, tuning: Tuning, widening: float) -> tuple[Kernel, ...]:
        # ODI follows the true gradient, which is of no use where that is hidden.
        if self.gradient_is_hidden and kind.start == "odi" and not tuning.sparse:
            kind = kind._replace(start="noise")
        return kernels_of(self._ledger.problem, kind, tuning, widening)
