"""Which tries are likeliest to break an image, going by what the earlier tries gained.

A pair is an image and a wrong class, and its gap is that class's best logit so far less the true one. Gaps
and gains are measured in units of what the opening gained on the image, so they suit any scale of logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from a3jax.attacks.a3_plus.tries import TryKind
from a3jax.core.solvers import TINY
from a3jax.engine.ledger import Ledger
from a3jax.engine.rounds import CLEAN

_CLASSES, _MOST_REPEATS = 16, 4  # the classes considered for an image, and a pair's tries in one wave
# The gains that are expected of a first try, a retry and a precise one before there are results.
_FIRST_GAIN, _LATER_GAIN, _PRECISE_GAIN = 0.3, 0.05, 0.02
# A class that has only been seen in passing will gain about this much over its clean gap once it is attacked.
_HOPE, _NEAREST_HOPE = 0.8, 0.02
# The odds are scaled by the ratio of actual to foreseen breaks. Both counts get `_EVIDENCE` added, and are
# multiplied by `_FADING` at each wave.
_EVIDENCE, _FADING = 2.0, 0.7

_GAINS = np.geomspace(1e-5, 1e3, 65)  # the grid of gains on which a `GainEstimate` keeps its counts
# A pair's earlier tries put it in a stage, from 0, 1, 3, 7 and so on. Each stage has an estimate of its own.
_STAGES = 7
# The prior counts as so many tries at each size of gain, and its tail falls by this power.
_PRIOR_TRIES, _TAIL = 4.0, 2.0
_GAIN_FADING = 0.8  # the weight that earlier gains keep at each new batch of them


class Proposals(NamedTuple):
    """A table with a row for each try that might be made."""

    kinds: np.ndarray  # as places in `Odds.kinds`
    ids: np.ndarray
    targets: np.ndarray  # 0 for an untargeted try
    gaps: np.ndarray  # before the try
    earlier: np.ndarray  # how many tries the pair has had, with those before it in this table
    odds: np.ndarray  # the estimated chance that the try breaks its image

    def take(self, rows: np.ndarray) -> "Proposals":
        return Proposals(*(column[rows] for column in self))


class Wave(NamedTuple):
    tries: Proposals
    # The breaks that are expected of each gradient: on average, and in the least promising try.
    rate: float = 0.0
    last_rate: float = 0.0


class Odds:
    """Plans waves, and learns from them. It is made just after the opening."""

    def __init__(self, ledger: Ledger, kinds: Sequence[TryKind], clean_margins: np.ndarray) -> None:
        self._ledger, self.kinds = ledger, kinds
        gains = np.where(ledger.correct > 0, ledger.best_margin - clean_margins, 0)
        # One opening is a noisy measure, so the typical image's counts as much as the image's own.
        self._units = (gains + (np.median(gains[gains > 0]) if (gains > 0).any() else 1)) / 2
        self._opened = ledger.best_gaps.argmax(axis=1)  # the class that the opening attacked
        self._gains = {kind: GainEstimate(_expected_gain(kind)) for kind in kinds}
        self._breaks, self._foreseen = np.zeros((2, len(kinds)))
        # Pages of zeros that are never written take no memory, which matters with thousands of classes.
        self._tries = {k: np.zeros((len(ledger), ledger.classes if k.targeted else 1), "u2") for k in kinds}

    def plan(self, precise: bool, gradients: float) -> Wave:
        """Picks the tries with the best odds for so many gradients. `precise` asks for the endgame's."""
        nearest, kinds = _nearest_classes(self._ledger), [k for k in self.kinds if k.precise == precise]
        tables = [self._propose(kind, nearest, int(gradients / kind.steps)) for kind in kinds]
        tries = Proposals(*map(np.concatenate, zip(*tables, strict=True)))
        if not len(tries.ids):
            return Wave(tries)
        steps = np.array([kind.steps for kind in self.kinds])[tries.kinds]
        trust = (self._breaks + _EVIDENCE) / (self._foreseen + _EVIDENCE)
        chances = np.minimum(tries.odds * trust[tries.kinds], 0.9)
        # A try is wasted if a better one breaks its image in the same wave.
        standing = _still_standing(tries.ids, chances, chances / steps)
        chances, tries = chances * standing, tries._replace(odds=tries.odds * standing)
        order = np.argsort(-chances / steps, kind="stable")
        chosen = order[np.cumsum(steps[order]) <= gradients]
        rate = chances[chosen].sum() / steps[chosen].sum()
        return Wave(tries.take(chosen), rate, (chances / steps)[chosen[-1]])

    def learn(self, tried: Proposals, after: np.ndarray, breaks: float) -> None:
        """Learns from some tries of one kind, given their gaps `after` and their share of the `breaks`."""
        place = tried.kinds[0]
        self._breaks[place] = _FADING * self._breaks[place] + breaks
        self._foreseen[place] = _FADING * self._foreseen[place] + tried.odds.sum()
        np.add.at(self._tries[self.kinds[place]], (tried.ids, tried.targets), 1)
        # A tie, or a point that the verdict rejected, has closed its gap and broken nothing.
        after = np.where(self._ledger.correct[tried.ids] > 0, np.minimum(after, -TINY), after)
        # A pair's tries are read as if they had run in turn, each on the best gap of those before.
        order = np.lexsort((tried.earlier, tried.targets, tried.ids))
        tried, after = tried.take(order), np.nan_to_num(after[order], nan=-np.inf)
        before = np.minimum(tried.gaps, -TINY)
        for row in np.flatnonzero((np.diff(tried.ids) == 0) & (np.diff(tried.targets) == 0)):
            before[row + 1] = max(before[row], after[row])
        needed = before < 0
        tried, before, after = tried.take(needed), before[needed], after[needed]
        gains = np.nan_to_num(np.minimum(after, 0) - before) / self._units[tried.ids]
        self._gains[self.kinds[place]].learn(gains, after >= 0, tried.earlier)

    def _propose(self, kind: TryKind, nearest: np.ndarray, most: int) -> Proposals:
        """The best tries of one kind, among which a pair may come several times."""

        def best(ids: np.ndarray, targets: np.ndarray, gaps: np.ndarray, earlier: np.ndarray) -> Proposals:
            odds = self._gains[kind].odds(np.nan_to_num(-gaps / self._units[ids]), earlier)
            if not kind.targeted:
                places = np.searchsorted(np.sort(-self._ledger.best_margin[self._ledger.survivors]), -gaps)
                chance, halving = kind.luck
                odds = np.maximum(odds, chance / (1 + places / halving) / (1 + earlier) ** 2)
            table = Proposals(np.full(len(ids), self.kinds.index(kind)), ids, targets, gaps, earlier, odds)
            return table.take(np.argsort(-odds, kind="stable")[:most])

        pairs = best(*self._pairs(kind, nearest))
        if kind.start == "clean":
            return pairs
        rows, repeats = np.divmod(np.arange(len(pairs.ids) * _MOST_REPEATS), _MOST_REPEATS)
        return best(pairs.ids[rows], pairs.targets[rows], pairs.gaps[rows], pairs.earlier[rows] + repeats)

    def _pairs(self, kind: TryKind, nearest: np.ndarray) -> tuple[np.ndarray, ...]:
        """The images and targets that are open to a kind of try, with their gaps and earlier tries."""
        ledger, ids = self._ledger, self._ledger.survivors
        if not kind.targeted:
            return ids, np.zeros_like(ids), ledger.best_margin[ids], self._tries[kind][ids, 0].astype(float)
        ids, targets = np.repeat(ids, nearest.shape[1]), nearest.ravel()
        tries = {other: counts[ids, targets] for other, counts in self._tries.items() if other.targeted}
        is_new, gaps = np.sum(list(tries.values()), axis=0) == 0, ledger.best_gaps[ids, targets]
        if kind.start == "clean":
            logits, units, opened = ledger.logits[CLEAN], self._units[ids], targets == self._opened[ids]
            hoped = logits[ids, targets] - logits[ids, ledger.labels[ids]] + _HOPE * units
            gaps = np.where(opened, gaps, np.maximum(gaps, np.minimum(hoped, -_NEAREST_HOPE * units)))
            return ids[is_new], targets[is_new], gaps[is_new], opened[is_new].astype(float)
        # A retry of another kind counts for less, as it looks in other places.
        others = sum(count for other, count in tries.items() if other != kind and other.start != "clean")
        earlier = tries[kind] + others / (8 if kind.precise else 2)
        return ids[~is_new], targets[~is_new], gaps[~is_new], earlier[~is_new]


class GainEstimate:
    """What one kind of try is likely to gain on a gap, going by the earlier ones.

    A try stops when it breaks its image, so a break only shows that it could gain at least the gap. This is
    the censoring of survival analysis, and the estimate is Kaplan and Meier's, on a grid and with a prior.
    """

    def __init__(self, typical: float) -> None:
        reached = 1 / (1 + (_GAINS / typical) ** _TAIL)
        self._prior = reached / np.append(1, reached[:-1])
        # For each stage and size of gain: how many tries reached the size below, and how many this one too.
        self._set_out, self._passed = np.zeros((2, _STAGES, len(_GAINS)))

    def odds(self, gaps: np.ndarray, tries: np.ndarray) -> np.ndarray:
        """The chance that a try closes each gap, which is positive, after so many earlier tries."""
        stages, steps, logs = _stage(tries), self._prior, np.zeros(len(gaps))
        for stage in range(stages.max(initial=0) + 1):
            steps = (self._passed[stage] + _PRIOR_TRIES * steps) / (self._set_out[stage] + _PRIOR_TRIES)
            own = stages == stage
            logs[own] = np.interp(np.log(gaps[own].clip(_GAINS[0])), np.log(_GAINS), np.cumsum(np.log(steps)))
            # These estimates are the next stage's prior, but of n like tries the last gains one time in n.
            steps[0] = 1 / 2 ** (stage + 1)
        return np.exp(logs) * np.sqrt(2.0**stages / (1 + tries))  # within a stage, the odds go on falling

    def learn(self, gains: np.ndarray, broke: np.ndarray, tries: np.ndarray) -> None:
        """Takes in some tries' gains. Where one `broke` its image, its gain is the gap that it closed."""
        passed, stages = gains[:, None] >= _GAINS, _stage(tries)
        set_out = np.where(broke[:, None], passed, gains[:, None].clip(0) >= np.append(0, _GAINS[:-1]))
        for stage in np.unique(stages):
            self._passed[stage] = _GAIN_FADING * self._passed[stage] + passed[stages == stage].sum(axis=0)
            self._set_out[stage] = _GAIN_FADING * self._set_out[stage] + set_out[stages == stage].sum(axis=0)


def _stage(tries: np.ndarray) -> np.ndarray:
    return np.minimum(np.log2(1 + tries).astype(int), _STAGES - 1)


def _expected_gain(kind: TryKind) -> float:
    if kind.start == "clean":
        return _FIRST_GAIN
    return _PRECISE_GAIN if kind.precise else _LATER_GAIN


def _still_standing(ids: np.ndarray, chances: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """For each try, the chance that its image withstands those of its tries that are worth more."""
    order = np.lexsort((-worth, ids))
    logs = np.log1p(-chances[order])
    before = np.cumsum(logs) - logs
    standing = np.empty(len(ids))
    standing[order] = np.exp(before - before[np.searchsorted(ids[order], ids[order])])
    return standing


def _nearest_classes(ledger: Ledger) -> np.ndarray:
    """Each survivor's wrong classes with the smallest gaps. This takes one pass over the gaps."""
    gaps, ids, count = ledger.best_gaps, ledger.survivors, min(_CLASSES, ledger.problem.rivals)
    chunks = np.array_split(ids, len(ids) * gaps.shape[1] // (1 << 22) + 1)
    return np.vstack([np.sort(np.argpartition(gaps[chunk], -count)[:, -count:]) for chunk in chunks])
