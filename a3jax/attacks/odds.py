"""Which tries are likeliest to break an image, going by what the earlier tries gained.

A pair is an image and a wrong class, and its gap is that class's best logit so far less the true one. Gaps
and gains are measured in units of what the opening gained on the image, so they suit any scale of logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from a3jax.attacks.gains import Gains
from a3jax.attacks.recipes import Recipe
from a3jax.core.solvers import TINY
from a3jax.engine.ledger import Ledger
from a3jax.engine.rounds import CLEAN

_CLASSES, _MOST_REPEATS = 16, 4  # for each image, and for each pair in one wave
# The gains that are expected of a first try, a retry and a precise one before there are results.
_FIRST_GAIN, _LATER_GAIN, _PRECISE_GAIN = 0.3, 0.05, 0.02
# A class that has only been seen in passing will gain about this much over its clean gap once it is attacked.
_HOPE, _NEAREST_HOPE = 0.8, 0.02
# The odds are scaled by the breaks that came over those foreseen. Both start here, and fade with each wave.
_EVIDENCE, _FADING = 2.0, 0.7


class Offer(NamedTuple):
    """Tries of one recipe. An untargeted try's target is 0."""

    ids: np.ndarray
    targets: np.ndarray
    gaps: np.ndarray  # before the tries
    earlier: np.ndarray  # how many tries the pair has had, with those before it in this offer
    odds: np.ndarray

    def take(self, rows: np.ndarray) -> "Offer":
        return Offer(*(column[rows] for column in self))


class Plan(NamedTuple):
    offers: dict[Recipe, Offer]
    # The breaks that are expected of each gradient: on average, and in the least promising try.
    rate: float
    last_rate: float


class Odds:
    def __init__(self, ledger: Ledger, recipes: Sequence[Recipe], clean_margins: np.ndarray) -> None:
        self._ledger = ledger
        gains = np.where(ledger.correct > 0, ledger.best_margin - clean_margins, 0)
        # One opening is a noisy measure, so the typical image's counts as much as the image's own.
        self._units = (gains + (np.median(gains[gains > 0]) if (gains > 0).any() else 1)) / 2
        self._opened = ledger.best_gaps.argmax(axis=1)  # the class that the opening attacked
        self._gains = {recipe: Gains(_expected_gain(recipe)) for recipe in recipes}
        self._breaks, self._foreseen = dict.fromkeys(recipes, 0.0), dict.fromkeys(recipes, 0.0)
        # Pages of zeros that are never written take no memory, which matters with thousands of classes.
        self._tries = {
            r: np.zeros((len(ledger), ledger.classes if r.targeted else 1), np.uint16) for r in recipes
        }

    def plan(self, recipes: Sequence[Recipe], gradients: float) -> Plan:
        """The tries with the best odds for each gradient, for at most so many gradients."""
        nearest = _nearest_classes(self._ledger)
        offers = [self._offer(recipe, nearest, int(gradients / recipe.steps)) for recipe in recipes]
        counts = [len(offer.ids) for offer in offers]
        if not sum(counts):
            return Plan({}, 0.0, 0.0)
        every, kinds = (
            Offer(*map(np.concatenate, zip(*offers, strict=True))),
            np.repeat(range(len(recipes)), counts),
        )
        steps = np.repeat([recipe.steps for recipe in recipes], counts)
        trust = [(self._breaks[r] + _EVIDENCE) / (self._foreseen[r] + _EVIDENCE) for r in recipes]
        chances = np.minimum(every.odds * np.repeat(trust, counts), 0.9)
        # A try is wasted if a better one breaks its image in the same wave.
        standing = _still_standing(every.ids, chances, chances / steps)
        chances, every = chances * standing, every._replace(odds=every.odds * standing)
        order = np.argsort(-chances / steps, kind="stable")
        chosen = order[np.cumsum(steps[order]) <= gradients]
        by_recipe = {
            recipes[kind]: every.take(chosen[kinds[chosen] == kind]) for kind in np.unique(kinds[chosen])
        }
        return Plan(by_recipe, chances[chosen].sum() / steps[chosen].sum(), (chances / steps)[chosen[-1]])

    def learn(self, recipe: Recipe, tried: Offer, after: np.ndarray, breaks: float) -> None:
        """Takes in what some tries made of their gaps, and their share of the images that fell."""
        self._breaks[recipe] = _FADING * self._breaks[recipe] + breaks
        self._foreseen[recipe] = _FADING * self._foreseen[recipe] + tried.odds.sum()
        np.add.at(self._tries[recipe], (tried.ids, tried.targets), 1)
        # A pair's tries are read as if they had run in turn, each on the best gap of those before.
        order = np.lexsort((tried.earlier, tried.targets, tried.ids))
        # A tie, or a point that the verdict rejected, has closed its gap and broken nothing.
        after = np.where(self._ledger.correct[tried.ids] > 0, np.minimum(after, -TINY), after)
        tried, after = tried.take(order), np.nan_to_num(after[order], nan=-np.inf)
        before, repeats = (
            np.minimum(tried.gaps, -TINY),
            (np.diff(tried.ids) == 0) & (np.diff(tried.targets) == 0),
        )
        for row in np.flatnonzero(repeats):
            before[row + 1] = max(before[row], after[row])
        needed = before < 0
        tried, before, after = tried.take(needed), before[needed], after[needed]

        gains = np.nan_to_num(np.minimum(after, 0) - before) / self._units[tried.ids]
        self._gains[recipe].learn(gains, after >= 0, tried.earlier)

    def _offer(self, recipe: Recipe, nearest: np.ndarray, most: int) -> Offer:
        """This recipe's best tries, among which a pair may come several times."""

        def best(ids: np.ndarray, targets: np.ndarray, gaps: np.ndarray, earlier: np.ndarray) -> Offer:
            distances = np.nan_to_num(-gaps / self._units[ids])
            odds = self._gains[recipe].odds(distances, earlier)
            if not recipe.targeted:
                places = np.searchsorted(np.sort(-self._ledger.best_margin[self._ledger.survivors]), -gaps)
                chance, halving = recipe.luck
                odds = np.maximum(odds, chance / (1 + places / halving) / (1 + earlier) ** 2)
            return Offer(ids, targets, gaps, earlier, odds).take(np.argsort(-odds, kind="stable")[:most])

        pairs = best(*self._candidates(recipe, nearest))
        if recipe.start == "clean":
            return pairs
        rows, repeats = np.divmod(np.arange(len(pairs.ids) * _MOST_REPEATS), _MOST_REPEATS)
        return best(pairs.ids[rows], pairs.targets[rows], pairs.gaps[rows], pairs.earlier[rows] + repeats)

    def _candidates(self, recipe: Recipe, nearest: np.ndarray) -> tuple[np.ndarray, ...]:
        """The images and targets that a recipe may try, with their gaps and earlier tries."""
        ledger, ids = self._ledger, self._ledger.survivors
        if not recipe.targeted:
            return ids, np.zeros_like(ids), ledger.best_margin[ids], self._tries[recipe][ids, 0].astype(float)
        ids, targets = np.repeat(ids, nearest.shape[1]), nearest.ravel()
        tries = {other: counts[ids, targets] for other, counts in self._tries.items() if other.targeted}
        is_new, gaps = np.sum(list(tries.values()), axis=0) == 0, ledger.best_gaps[ids, targets]
        if recipe.start == "clean":
            logits, units, opened = ledger.logits[CLEAN], self._units[ids], targets == self._opened[ids]
            hoped = logits[ids, targets] - logits[ids, ledger.labels[ids]] + _HOPE * units
            gaps = np.where(opened, gaps, np.maximum(gaps, np.minimum(hoped, -_NEAREST_HOPE * units)))
            return ids[is_new], targets[is_new], gaps[is_new], opened[is_new].astype(float)
        # A retry by another recipe counts for less, as it looks in other places.
        others = sum(count for other, count in tries.items() if other != recipe and other.start != "clean")
        earlier = tries[recipe] + others / (8 if recipe.precise else 2)
        return ids[~is_new], targets[~is_new], gaps[~is_new], earlier[~is_new]


def _expected_gain(recipe: Recipe) -> float:
    if recipe.start == "clean":
        return _FIRST_GAIN
    return _PRECISE_GAIN if recipe.precise else _LATER_GAIN


def _still_standing(ids: np.ndarray, chances: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """For each try, the chance that its image withstands those of its tries that are worth more."""
    order = np.lexsort((-worth, ids))
    logs = np.log1p(-chances[order])
    before = np.cumsum(logs) - logs
    standing = np.empty(len(ids))
    standing[order] = np.exp(before - before[np.searchsorted(ids[order], ids[order])])
    return standing


def _nearest_classes(ledger: Ledger) -> np.ndarray:
    """Each image's wrong classes with the smallest gaps. This takes one pass over the gaps."""
    gaps, ids, count = ledger.best_gaps, ledger.survivors, min(_CLASSES, ledger.problem.rivals)
    chunks = np.array_split(ids, len(ids) * gaps.shape[1] // (1 << 22) + 1)
    return np.concatenate(
        [np.sort(np.argpartition(gaps[chunk], -count, axis=1)[:, -count:]) for chunk in chunks]
    )
