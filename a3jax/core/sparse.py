"""Threats that limit where an image changes, and not by how much: a few pixels, or one square patch."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.solvers import bisect, divisor
from a3jax.core.threat import Threat

_MOST_CHANNELS = 4  # of an input whose other axes don't show which one holds the channels
_FAINT = 0.01  # of the inputs' range


class Sparse(Threat):
    """A threat that lets a few entries, the *support*, take any values within the bounds."""

    @abc.abstractmethod
    def best_support(self, scores: jax.Array, favour: Any = 1.0) -> jax.Array:
        """A mask of the allowed support with the highest sum of `scores`, which must not be negative.

        `favour` is one number or is shaped like `scores`. It scales the worth of each pixel or window.
        """

    def project(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        inside = self.clip(point)
        # How much of the squared distance to `point` each entry saves by joining the support.
        saved = (inside - clean) * (2 * point - inside - clean)
        return jnp.where(self.best_support(saved), inside, clean)

    def linear_gain(self, gradient: jax.Array, point: jax.Array) -> jax.Array:
        """The most that a move from `point` would gain if the model were linear."""
        gains = jnp.abs(gradient) * self.room(point, gradient)
        return jnp.sum(jnp.where(self.best_support(gains), gains, 0))

    def distances(self, points: np.ndarray, clean: np.ndarray) -> np.ndarray:
        return np.array([self.length(changed) for changed in points != clean], float)

    def pull_inside(self, points: np.ndarray, clean: np.ndarray) -> np.ndarray:
        return points.copy()  # a count has no rounding

    def _check(self) -> None:
        if self.eps != math.floor(self.eps):
            raise InputError(f"Under {self.name}, eps is a whole number, such as 5, and not {self.eps:g}.")
        if not isinstance(self.span, jax.core.Tracer) and self.span == math.inf:
            raise InputError(f"Under {self.name}, a pixel may change by any amount, so give finite bounds.")


class L0(Sparse):
    """At most eps pixels change. The channels of one position are one pixel."""

    name = "L0"

    def length(self, vector: Any) -> Any:
        return (vector != 0).any(self._channel_axes(vector.shape)).sum().astype(np.float32)

    def best_support(self, scores: jax.Array, favour: Any = 1.0) -> jax.Array:
        by_pixel = jnp.sum(scores * favour, self._channel_axes(scores.shape), keepdims=True)
        return jnp.broadcast_to(_largest(by_pixel, jnp.floor(self.eps)), scores.shape)

    def _channel_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return channel_axes(shape)


class L0Entries(L0):
    """At most eps entries change, so each channel of a pixel counts by itself."""

    name = "L0-entries"

    def _channel_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return ()


class Patch(Sparse):
    """One square of side eps changes, anywhere in the image."""

    name = "patch"

    def length(self, vector: Any) -> Any:
        """The side of the smallest square that covers every change."""
        changed = (vector != 0).any(self._channel_axes(vector.shape))
        height, width = _extent(changed.any(1)), _extent(changed.any(0))
        return (height + (width - height).clip(0)).astype(np.float32)

    def best_support(self, scores: jax.Array, favour: Any = 1.0) -> jax.Array:
        axes = self._channel_axes(scores.shape)
        by_pixel = scores.sum(axes)
        rows, columns = (_windows(size, jnp.floor(self.eps)) for size in by_pixel.shape)
        sums = jnp.linalg.multi_dot([rows, by_pixel, columns.T], precision="highest")
        # A window at an edge is listed several times, so the edges are not neglected.
        worth = sums * jnp.broadcast_to(favour, scores.shape).max(axes)
        top, left = jnp.unravel_index(jnp.argmax(worth), worth.shape)
        window = jnp.outer(rows[top], columns[left]) > 0
        return jnp.broadcast_to(jnp.expand_dims(window, axes), scores.shape)

    def _channel_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) not in (2, 3):
            raise InputError(
                f"A patch needs images shaped (H, W), (H, W, C) or (C, H, W), and these are shaped {shape}."
            )
        return channel_axes(shape)


def restricted(
    threat: Threat, values: jax.Array, clean: jax.Array, scores: jax.Array, favour: Any = 1.0
) -> jax.Array:
    """A point within the threat that takes `values` at the best-scored entries, and is clean elsewhere."""
    if isinstance(threat, Sparse):
        return jnp.where(threat.best_support(scores, favour), values, clean)
    # Any other threat reveals its support by what its projection keeps of a faint offset, sized by score.
    scores = scores * favour
    sizes = _FAINT * widths(threat) * jnp.sqrt(scores / divisor(scores.max()) + _FAINT**2)
    inwards = jnp.where(threat.high - clean > clean - threat.low, sizes, -sizes)
    support = threat.project(clean + inwards, clean) != clean
    return threat.project(jnp.where(support, values, clean), clean)


def widths(threat: Threat) -> jax.Array:
    """How far apart each entry's bounds lie, or the size of the inputs where they are infinite."""
    apart = jnp.asarray(threat.high - threat.low, jnp.float32)
    return jnp.where(jnp.isfinite(apart), apart, threat.span)


def channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axis of one input's channels, if it has three axes or more: the shorter of its first and last."""
    if len(shape) < 3:
        return ()
    axis = 0 if shape[0] < shape[-1] else len(shape) - 1
    if shape[axis] > _MOST_CHANNELS and shape[axis] >= min(np.delete(shape, axis)):
        raise InputError(
            f"It is unclear which axis of an input shaped {shape} holds the channels, and so what a pixel "
            "is. Add an axis of length 1 if it has none, or count entries with norm='L0-entries'."
        )
    return (axis,)


def _largest(scores: jax.Array, count: jax.Array) -> jax.Array:
    """A mask of at most `count` of the largest positive scores. Among equals, the first are taken."""
    flat = scores.ravel()
    low, high = bisect(lambda cut: jnp.sum(flat > cut) > count, jnp.max(flat))
    above, tied = flat > high, (flat > low) & (flat <= high)
    return (above | (tied & (jnp.cumsum(tied) <= count - above.sum()))).reshape(scores.shape)


def _extent(changed: Any) -> Any:
    """The length from the first True to the last, for a NumPy or JAX array."""
    return ((changed.cumsum() > 0) & (changed[::-1].cumsum()[::-1] > 0)).sum()


def _windows(size: int, side: jax.Array) -> jax.Array:
    """A row for each place along an axis, with ones in the window around it, moved to fit inside."""
    places = jnp.arange(size, dtype=jnp.float32)
    offsets = places - jnp.clip(places - side // 2, 0, jnp.maximum(size - side, 0))[:, None]
    return ((offsets >= 0) & (offsets < side)).astype(jnp.float32)
