"""The range that inputs must stay in."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch

UNIT_RANGE = (0, 1)
# Bounds this many times as wide as the inputs' largest value say nothing of their scale.
_LOOSE = 8


class Bounds(NamedTuple):
    """The range of the inputs, as arrays that broadcast to one image. None in its place means [0, 1]."""

    low: Any
    high: Any
    span: Any  # the widest range, which scales the steps that are not measured by eps

    def __str__(self) -> str:
        def written(side: np.ndarray) -> str:
            if side.size > 4:
                return f"{side.min():.6g}…{side.max():.6g}"
            text = ", ".join(f"{value:.6g}" for value in side.ravel())
            return f"({text})" if side.size > 1 else text

        return f"[{written(self.low)}, {written(self.high)}]"


def limits(bounds: Bounds | None) -> tuple[Any, Any]:
    return UNIT_RANGE if bounds is None else (bounds.low, bounds.high)


def scale_of(span: Any, pixels: Any) -> Any:
    """The scale of the inputs, for NumPy or JAX: the span, or the largest pixel if the bounds are loose."""
    library = np if isinstance(pixels, np.ndarray) else jnp
    largest = abs(pixels).max()
    largest = library.where(largest > 0, largest, 1)
    return library.where(span <= _LOOSE * largest, span, largest).astype(np.float32)


def rounding_of(low: Any, high: Any, pixels: Any) -> Any:
    """The scale of each entry's rounding error: the width of its bounds, but at most 1 + |pixel|."""
    return (np if isinstance(pixels, np.ndarray) else jnp).minimum(high - low, 1 + abs(pixels))


def read_bounds(bounds: Any) -> Bounds | None:
    """The bounds that a user gave, in float32, or a refusal. Traced bounds can't be checked."""
    if bounds is None or isinstance(bounds, Bounds):
        return bounds
    try:
        low, high = map(without_torch, bounds)
        if isinstance(low, jax.core.Tracer) or isinstance(high, jax.core.Tracer):
            low, high = jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32)
            return Bounds(low, high, jnp.max(high - low))
        if any(np.asarray(side).dtype.kind not in "iuf" for side in (low, high)):
            raise TypeError("they are not numbers")
        low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
        ordered = (low <= high).all() and (low < high).any()
    except (TypeError, ValueError) as error:
        raise InputError(
            "bounds must be (low, high), each a number or an array that broadcasts to one image, such as "
            f"(0, 255) or (-math.inf, math.inf): {error}"
        ) from error
    if not ordered or (low == math.inf).any() or (high == -math.inf).any():
        raise InputError(f"The lower bound must lie below the upper, and bounds is {Bounds(low, high, 0)}.")
    if not low.ndim and not high.ndim and (low, high) == UNIT_RANGE:
        return None
    return Bounds(low, high, np.max(high - low))


def check_broadcast(name: str, shape: tuple[int, ...], whole: tuple[int, ...], of: str) -> None:
    """Refuses a shape that doesn't broadcast to `whole`, and suggests one that would."""

    def fits(shape: tuple[int, ...]) -> bool:
        pairs = zip(shape[::-1], whole[::-1], strict=False)
        return len(shape) <= len(whole) and all(own in (1, other) for own, other in pairs)

    if not fits(shape):
        mended = next(filter(fits, ((*shape, *[1] * axes) for axes in range(1, len(whole)))), None)
        hint = f" Did you mean the shape {mended}?" if mended else ""
        raise InputError(f"{name} has the shape {shape}, which doesn't broadcast to {of} {whole}.{hint}")


def check_bounds_shape(bounds: Bounds | None, image_shape: tuple[int, ...]) -> None:
    for side in limits(bounds):
        check_broadcast("A bound", np.shape(side), image_shape, "one image's")
