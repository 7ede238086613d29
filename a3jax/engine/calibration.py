"""A trial of the search's gradient against the verdict, which picks the precision of the search."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from a3jax.core.bounds import scale_of
from a3jax.core.goal import HUGE, Goal
from a3jax.core.images import Images
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Norm, Threat
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.model import ModuleUse
from a3jax.engine.search_model import SearchModel
from a3jax.engine.verdict import Verdict
from a3jax.kernels.observation import CLEAR_MARGIN, Health
from a3jax.transforms.speed.precision import Precision

IMAGES = 32
_BUDGET_SHARE = 0.125  # the trial's share of the gradients that a budget can spare
_NOISE, _STEP, _TINY_STEP = 4 / 255, 1 / 255, 1 / 4096  # of the inputs' range
# A precision is tolerated if a tiny step along its gradient gains this share of what the gradient promises,
_LEAST_GAIN = 0.8
# and if no margin is off by more than this share of what a step of size eps would typically gain.
_MOST_ERROR = 0.1
# In float32, a translation differs from its module if a margin is off by this share of the logits' size.
_UNFAITHFUL = 1e-3


class Trial(NamedTuple):
    precision: Precision = Precision.FLOAT32  # the fastest that the model tolerates
    gap_error: float = 0.0  # how far the search's margins then lay from the verdict's
    health: Sequence[int] = (0,) * len(Health)
    # How often a step along the gradient beat a step against it, and how often they differed at all.
    uphill: int = 0
    decided: int = 0


def sample_size(spare: float) -> int:
    """How many images a trial takes, if a budget can spare so many gradients."""
    return max(int(min(IMAGES, _BUDGET_SHARE * spare)), 0)


def calibrate(
    model: SearchModel,
    precisions: Sequence[Precision],
    images: Images,
    goal: Goal,
    threat: Threat,
    count: int,
    meter: Meter,
) -> Trial:
    """Tries `precisions` in turn on `count` images, until the model tolerates one. The last is float32."""
    if not count:
        return Trial()
    traced, sample = model.traced, _Sample(model, images, goal, threat, count, meter)
    module = traced.original
    if traced.classifier.stochastic:  # nothing can be compared
        return Trial(health=sample.observe(Precision.FLOAT32).health.sum(axis=0).tolist())
    if not model.has_verdicts_margins:
        precisions = [Precision.FLOAT32]
    elif module and model.runs_in_module:
        precisions = [precision for precision in precisions if precision in module.precisions]

    for precision in precisions:
        seen = sample.observe(precision)
        error = sample.gap_error(seen)
        failed = precision is Precision.BFLOAT16 and module and module.fails_in_bfloat16
        if precision is Precision.FLOAT32 or (not failed and sample.tolerates(seen.gradient, error)):
            break
        sample.discard()
    is_translation = module and traced.module_use is ModuleUse.NOTHING
    if is_translation and precision is Precision.FLOAT32 and (evidence := sample.disagreement(seen)):
        traced.distrust_translation(evidence, model.has_verdicts_margins, model.guide is not None)
        if traced.module_use is not ModuleUse.NOTHING:
            sample.discard()
            return calibrate(model, [Precision.FLOAT32], images, goal, threat, count, meter)
    health = seen.health.sum(axis=0).tolist()
    if not model.has_verdicts_margins:
        return Trial(health=health)
    gains, _ = sample.gains(seen.gradient, _STEP)
    return Trial(precision, error, health, int((gains > 0).sum()), int((np.abs(gains) > 0).sum()))


@jax.jit
def _linear_gains(threat: Sparse, gradients: jax.Array, points: jax.Array) -> jax.Array:
    return jax.vmap(threat.linear_gain)(gradients, points)


class _Sample:
    """The points of a trial, some clean and some noisy, with the verdict's margins at them."""

    def __init__(
        self, model: SearchModel, images: Images, goal: Goal, threat: Threat, count: int, meter: Meter
    ) -> None:
        ids = images.spaced_ids(count)
        self._model, self._threat, self._meter, self._goal = model, threat, meter, goal[ids]
        # Noise moves points off the ties of a flat background, and makes repeats of an image into new trials.
        self._noisy = noisy = (np.arange(count) % 2 == 1) | (np.diff(ids, prepend=-1) == 0)
        noisy |= model.traced.whole_output  # a goal function may rise in every direction from the clean image
        self._points = points = images[ids]
        self._span = 1 if threat.bounds is None else float(scale_of(threat.span, points))
        noise = np.random.default_rng(0).uniform(-_NOISE, _NOISE, points[noisy].shape)
        points[noisy] = np.clip(points[noisy] + self._span * noise, threat.low, threat.high)
        if not model.traced.classifier.stochastic:
            # These come from the authority, since its TF32 stand-in would share the search's errors.
            self._verdict = Verdict.of(model.traced.outputs(points, meter), self._goal)
            self._margins = self._margins_of(self._verdict)

    def observe(self, precision: Precision) -> Any:
        model = self._model.replace(precision=precision)
        return model.observe_margins(self._points, self._goal, True, self._meter)

    def discard(self) -> None:
        """Counts the last observation as padding, so that a budget buys the same search on any hardware."""
        self._meter.padding = self._meter.padding.plus(Passes(1, 1).times(len(self._points)))

    def disagreement(self, seen: Any) -> str | None:
        """A sentence on how a float32 search differs from the verdict, or None if that is just rounding."""
        sizes = self._verdict.sizes(self._goal, self._model.probabilities)
        if self._model.has_verdicts_margins:
            differs = np.abs(seen.margin - self._margins) > _UNFAITHFUL * np.maximum(sizes, np.median(sizes))
        else:  # Only the predictions can be compared, where the head hasn't tied or rejected them.
            chosen, outputs = seen.logits.argmax(axis=1), self._verdict.outputs
            own = outputs[np.arange(len(chosen)), chosen]
            differs = ((outputs > own[:, None]) & (seen.logits > -HUGE)).any(axis=1)
        if not differs.any():
            return None
        return f"The module's translation differed from it on {differs.sum()} of {len(differs)} trial images."

    def gap_error(self, seen: Any) -> float:
        """How far the search's margins lie from the verdict's at most, or 0 if that is just rounding."""
        errors = np.abs(seen.margin - self._margins)
        return float(np.max(errors, where=errors > CLEAR_MARGIN * np.abs(seen.logits.max(axis=1)), initial=0))

    def tolerates(self, gradient: np.ndarray, error: float) -> bool:
        """Whether a precision that gave this gradient and this error in the margins is good enough."""
        threat, noisy = self._threat, self._noisy
        if not isinstance(threat, Norm | Sparse):  # it is unknown what a step of size eps gains
            return False
        gains, promised = self.gains(gradient, _TINY_STEP)
        telling = noisy & ~np.isnan(gains) & (promised > 0)
        if 2 * telling.sum() < max(noisy.sum(), 1):
            return False
        if isinstance(threat, Sparse):
            reach = np.asarray(_linear_gains(threat, gradient, self._points))
        else:
            reach = threat.eps * np.linalg.norm(gradient.reshape(len(noisy), -1), threat.dual_order, axis=1)
        steady = np.median(gains[telling] / promised[telling]) >= _LEAST_GAIN
        return bool(steady and error <= _MOST_ERROR * np.median(reach))

    def gains(self, gradient: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
        """What a step along the gradient gains over a step against it, and what the gradient promises."""
        step, threat = np.float32(size * self._span) * np.sign(gradient), self._threat
        along, against = np.clip([self._points + step, self._points - step], threat.low, threat.high)
        promised = (gradient * (along - against)).reshape(len(gradient), -1).sum(axis=1)
        uphill, downhill = (self._model.traced.verdict(p, self._goal, self._meter) for p in (along, against))
        return self._margins_of(uphill) - self._margins_of(downhill), promised

    def _margins_of(self, verdict: Verdict) -> np.ndarray:
        """The verdict's margins, with NaN for those that are too large to mean anything."""
        margins = verdict.margins(self._goal, self._model.probabilities)
        return np.where(np.abs(margins) < self._model.largest_margin, margins, np.nan)
