"""The verdict, which is the decision whether a point meets its goal in the user's own model.

The *authority* has the last word. It is the user's PyTorch module, or else the unmodified program in float32.
On an accelerator a cheaper TF32 pass, the *stand-in*, answers where its error can't change the result.
"""

import functools
import threading
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from a3jax.core import losses
from a3jax.core.goal import Goal, finite
from a3jax.engine import batches
from a3jax.engine.cost import Meter, Passes
from a3jax.kernels.observation import CLEAR_MARGIN
from a3jax.transforms.meshes import outside_mesh

# Gives the model's outputs for any number of points, and counts the passes on the meter.
Pass = Callable[[np.ndarray, Meter], np.ndarray]

# The stand-in is taken to err by up to this many times its largest error on the sample. On a WRN-28-10 and an
# H100, the largest error in 10,000 images was 13 times the median, and that of a sample is about 6 times.
_SAFETY = 4
# Errors are shares of the leading logits' size. Between these they are put down to TF32.
_LEAST_ERROR, _MOST_ERROR = 1e-5, 0.02
# A search's point that misses by this share of the doubt, about the typical error, may still be a witness.
_NEAR_MISS = 1 / 16
_LEADING_CLASSES = 5
_SPOT_CHECK_EVERY = 128
_GOAL_BATCH = 16


class Verdict(NamedTuple):
    """What the user's own model makes of some images."""

    outputs: np.ndarray  # the mean over draws. For a goal function g they are [0, g]
    predictions: np.ndarray  # the commonest over draws; -1 for NaN
    correct: np.ndarray  # the share of draws in which the goal is not met
    # How far TF32, which users' own code runs by default on a GPU, may move each margin. For a goal
    # function, how far another batch size or device may.
    doubt: np.ndarray | float = 0.0

    @classmethod
    def of(cls, draws: np.ndarray, goal: Goal) -> "Verdict":
        """The verdict on outputs that are shaped (draws, images, classes)."""
        doubt = np.zeros(draws.shape[1], np.float32)
        if goal.rule.function is not None:
            values, sizes, _ = map(np.stack, zip(*(measure_goal(draw, goal) for draw in draws), strict=True))
            draws, doubt = np.stack([np.zeros_like(values), values], axis=-1), CLEAR_MARGIN * sizes.mean(0)
        votes = np.where(np.isnan(draws).any(-1), -1, draws.argmax(-1))
        commonest = votes[0]
        if len(votes) > 1:
            commonest = np.array([np.bincount(column + 1).argmax() - 1 for column in votes.T])
        with np.errstate(invalid="ignore"):
            return cls(draws.mean(0), commonest, (~goal.is_met(draws)).mean(0), doubt)

    def logits(self, probabilities: bool) -> np.ndarray:
        """The outputs as finite logits. `probabilities` says whether that is what the model returns."""
        return _as_logits(self.outputs, probabilities)

    def margins(self, goal: Goal, probabilities: bool) -> np.ndarray:
        """How far each image meets its goal. It is infinite where a logit is NaN."""
        undefined = np.inf if goal.rule.is_met_by_nan else -np.inf
        return np.where(self.predictions < 0, undefined, goal.gaps(self.logits(probabilities)).max(axis=1))

    def sizes(self, goal: Goal, probabilities: bool) -> np.ndarray:
        """For each image, the size that the rounding error of its margin is a share of."""
        sizes = _logit_sizes(goal.tempered(self.logits(probabilities)))
        return sizes if goal.rule.function is None else sizes + self.doubt / CLEAR_MARGIN


@outside_mesh()
def measure_goal(outputs: np.ndarray, goal: Goal) -> tuple[np.ndarray, ...]:
    """For each image: the goal function's value, the size behind its rounding, and whether it has a slope."""
    return batches.in_batches(_measure_goal, _GOAL_BATCH, outputs, goal)


@jax.jit
@jax.vmap
def _measure_goal(outputs: jax.Array, goal: Goal) -> tuple[jax.Array, ...]:
    direction = np.cos(np.arange(len(outputs), dtype=np.float32))
    value, slopes, size = goal.rule.function.measure(outputs, goal.given, direction)
    return value, size, slopes.any()


class StandIn:
    """Gives verdicts from a `rough` pass, and asks the authority about close calls and some spot checks.

    Until the two disagree, a point's verdict depends on that point alone, whoever asks and whenever.

    Args:
        sample: Some of the user's images, on which the rough pass's error is measured.
        expected: The authority's outputs for them.

    Attributes:
        objection: Why the rough pass is no longer trusted, in words for the report. It is None until then.
        was_trusted: Whether it has given any answer that the authority did not see.
    """

    def __init__(
        self, rough: Pass, authority: Pass, sample: np.ndarray, expected: np.ndarray, probabilities: bool
    ) -> None:
        self._rough, self._authority, self._probabilities = rough, authority, probabilities
        self._sample, self._expected = sample, expected
        self._typical_size = float(np.median(self._sizes(expected)))
        self._lock = threading.Lock()
        self.objection: str | None = None
        self.was_trusted = False

    def verdict(
        self, points: np.ndarray, goal: Goal, meter: Meter, from_search: bool = False
    ) -> Verdict | None:
        """The verdict, or None if there is an `objection`. `TracedModel.verdict` explains `from_search`."""
        with self._lock:
            _ = self._doubt_share  # measuring it may raise an objection
        if self.objection:
            return None
        outputs = self._rough(points, meter)
        doubt = self.doubt(outputs)
        # By a hash, so that the choice doesn't depend on the order of the questions.
        is_spot_checked = [zlib.crc32(row.tobytes()) % _SPOT_CHECK_EVERY == 0 for row in outputs]
        asked = self._is_close(outputs, goal, doubt, from_search) | is_spot_checked
        if asked.any():
            second_look = Meter()
            exact = self._authority(points[asked], second_look)
            meter.charge(second_look.passes, needed=Passes())
            if wrong := np.sum(~(self._errors(outputs[asked], exact) <= doubt[asked])):
                self.objection = (
                    f"On {wrong:,} of {asked.sum():,} points that were judged twice, a TF32 pass was further "
                    "from the model's own logits than its measured error allows."
                )
                return None
            outputs[asked] = exact
        self.was_trusted |= not asked.all()
        return Verdict.of(outputs[None], goal)._replace(doubt=doubt)

    def doubt(self, outputs: np.ndarray) -> np.ndarray:
        """For each point, the most that the rough pass is taken to have moved its margin."""
        return np.float32(self._doubt_share) * np.maximum(self._sizes(outputs), self._typical_size)

    @functools.cached_property
    def _doubt_share(self) -> float:
        """The doubt as a share of the logits' size. It is measured late, so nothing waits for a compile."""
        errors = self._errors(self._rough(self._sample, Meter()), self._expected)
        shares = errors / np.maximum(self._sizes(self._expected), self._typical_size).clip(1e-30)
        if wrong := np.sum(~(shares <= _MOST_ERROR)):
            self.objection = (
                f"On {wrong:,} of {len(shares):,} trial images, a TF32 pass was more than {_MOST_ERROR:.0%} "
                "from the model's own logits."
            )
        return _SAFETY * float(np.max(shares, where=shares <= _MOST_ERROR, initial=_LEAST_ERROR))

    def _is_close(self, outputs: np.ndarray, goal: Goal, doubt: np.ndarray, from_search: bool) -> np.ndarray:
        """For each point, whether the rough pass's error could change its prediction or its verdict."""
        rough = Verdict.of(outputs[None], goal)
        second, first = np.partition(rough.logits(self._probabilities), -2, axis=1)[:, -2:].T
        margins = rough.margins(goal, self._probabilities)
        close = np.minimum(first - second, np.abs(margins)) <= doubt
        if from_search:
            close &= margins > -_NEAR_MISS * doubt
        return close | ~np.isfinite(outputs.max(axis=1))

    def _errors(self, rough: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """The most that a gap between two of the leading classes is off by."""
        count = min(_LEADING_CLASSES, exact.shape[1])
        leading = np.hstack([np.argpartition(each, -count, axis=1)[:, -count:] for each in (rough, exact)])
        found, expected = (
            np.take_along_axis(_as_logits(each, self._probabilities), leading, 1) for each in (rough, exact)
        )
        # A class that is masked with -1e9 is rounded far too coarsely to tell anything.
        is_masked = np.maximum(found, expected) < -self._sizes(exact)[:, None] / _LEAST_ERROR**0.5
        errors = np.ptp(np.where(is_masked, 0, found - expected), axis=1)
        return np.where(np.isnan(rough).any(axis=1) == np.isnan(exact).any(axis=1), errors, np.inf)

    def _sizes(self, outputs: np.ndarray) -> np.ndarray:
        return _logit_sizes(_as_logits(outputs, self._probabilities))


def are_probabilities(outputs: np.ndarray) -> bool:
    rows = outputs[np.isfinite(outputs).all(axis=1)]
    return len(rows) > 0 and bool((rows >= 0).all()) and np.allclose(rows.sum(axis=1), 1, atol=0.01)


def _logit_sizes(logits: np.ndarray) -> np.ndarray:
    """For each image, the larger of its two leading logits in magnitude. Rounding errors scale with it."""
    return np.abs(np.partition(logits, -2, axis=1)[:, -2:]).max(axis=1)


def _as_logits(outputs: np.ndarray, probabilities: bool) -> np.ndarray:
    return losses.logits_of(finite(outputs), probabilities)
