"""The arithmetic of surrogate gradients: a function's slope, measured over an interval instead of at a point.

For an elementwise φ, the secant (φ(a + δ) − φ(a − δ)) / 2δ takes the place of the derivative. The reach δ
is a width τ times the root mean square of a over that layer and image. A width of 0 gives the true slope.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.core.solvers import TINY

# A large layer's scale is estimated from a part of it. A prime stride meets every channel.
_SAMPLED_FROM, _SAMPLE_STRIDE = 2048, 13
_LONG_ROW = 1024
_MASKED = -1e6  # attention masks add a number below this to their logits


def reach(values: jax.Array, width: jax.Array, *, two_sided: bool = False) -> jax.Array:
    """The reach δ, shaped to broadcast against `values`. `width` has one entry for each image.

    With `two_sided`, it is 0 for a layer of one sign, which is a guard such as max(variance, 0).
    """
    values = lax.stop_gradient(values).astype(jnp.float32)
    # The batch is usually the first axis, alone or merged with the next. Some transformers put it second.
    axis = values.shape.index(len(width)) if len(width) in values.shape[:2] else 0
    if not values.ndim or values.shape[axis] % len(width):
        return jnp.zeros(())
    if values.ndim > 2 and values.shape[-1] >= _LONG_ROW:
        # A GPU reduces long rows in the kernel that applies the activation, without reading them again.
        by_row = (values**2).mean(-1), values.min(-1), values.max(-1)
        moments = [_by_image(rows, axis, width) for rows in by_row]
    else:
        sample = _by_image(values, axis, width)
        sample = sample[:, :: _SAMPLE_STRIDE if sample.shape[1] > _SAMPLED_FROM else 1]
        moments = [sample**2, sample, sample]
    # One reduction compiles in a fifth of the time of three.
    squares, least, most = lax.reduce(
        tuple(moments),
        (np.float32(0), np.float32(np.inf), np.float32(-np.inf)),
        lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1]), jnp.maximum(a[2], b[2])),
        (1,),
    )
    scale = jnp.sqrt(squares / moments[0].shape[1])
    usable = jnp.isfinite(scale) & (((least < 0) & (most > 0)) | (not two_sided))
    delta = jnp.repeat(jnp.where(usable, width * scale, 0), values.shape[axis] // len(width))
    return delta.reshape(-1, *[1] * (values.ndim - 1 - axis))


def _by_image(values: jax.Array, axis: int, width: jax.Array) -> jax.Array:
    return jnp.moveaxis(values, axis, 0).reshape(len(width), -1)


def at_least(delta: jax.Array, least: float) -> jax.Array:
    """Raises a reach to `least`, unless it is 0."""
    return jnp.where(delta > 0, jnp.maximum(delta, least), 0)


def per_unit(values: jax.Array, delta: jax.Array) -> jax.Array:
    """values / 2δ, or 0 where δ is 0. Times the rise over the interval, its derivative is the secant."""
    return values.astype(jnp.float32) * jnp.where(delta > 0, 0.5 / jnp.maximum(delta, TINY), 0)


def unary(function: Callable[[Any], Any], values: jax.Array, width: jax.Array, least: float) -> jax.Array:
    """`function(values)`, with its secant as its derivative. Unless δ is 0, it is at least `least`."""
    delta = at_least(reach(values, width), least)
    high, low = (function(lax.stop_gradient(values + side).astype(values.dtype)) for side in (delta, -delta))
    rise = jnp.nan_to_num(high.astype(jnp.float32) - low.astype(jnp.float32))
    result = function(values)
    return with_derivative_of(result, jnp.where(delta > 0, rise * per_unit(values, delta), result))


def choice(result: jax.Array, excess: Any, above: Any, below: Any, width: jax.Array) -> jax.Array:
    """Smooths the derivative of `result = where(excess > 0, above, below)`, mixing both along a ramp."""
    excess = lax.stop_gradient(jnp.broadcast_to(excess, result.shape)).astype(jnp.float32)
    slope = 0.5 / jnp.maximum(reach(excess, width, two_sided=True), TINY)
    ramp = jnp.clip(0.5 + excess * slope, 0, 1).astype(result.dtype)
    return with_derivative_of(result, ramp * above + (1 - ramp) * below)


def softmax(result: jax.Array, logits: jax.Array, axes: tuple[int, ...], width: jax.Array) -> jax.Array:
    """Gives a softmax the derivative that it would have if its logits differed by about 1/τ at most."""
    visible = logits > _MASKED
    centred = jnp.where(visible, logits - jnp.mean(logits, axes, where=visible, keepdims=True), 0)
    temperature = jnp.sqrt(1 + reach(centred, width) ** 2)
    return with_derivative_of(result, jax.nn.softmax(logits / temperature.astype(logits.dtype), axes))


def ranking(scores: jax.Array, axis: int, width: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each place in rising order, returns the nearer neighbour's index and the chance that they swap."""
    visible = jnp.abs(scores) < -_MASKED
    delta = reach(jnp.where(visible, scores - jnp.mean(scores, axis, where=visible, keepdims=True), 0), width)
    order = jnp.argsort(lax.stop_gradient(scores), axis)
    ranked = jnp.take_along_axis(jnp.clip(scores, _MASKED, -_MASKED), order, axis).astype(jnp.float32)
    below = jnp.diff(ranked, axis=axis, prepend=-np.inf)
    above = jnp.diff(ranked, axis=axis, append=np.inf)
    neighbours = jnp.where(below < above, jnp.roll(order, 1, axis), jnp.roll(order, -1, axis))
    return neighbours, jax.nn.sigmoid(-2 * per_unit(jnp.where(below < above, below, above), delta))


def if_widened(widened: jax.Array, plain: jax.Array, width: jax.Array) -> jax.Array:
    """`plain`, with the derivative of `widened` for the images whose width is not 0."""
    return with_derivative_of(plain, jnp.where(reach(jnp.ones_like(plain), width) > 0, widened, plain))


def with_derivative_of(value: jax.Array, stand_in: Any) -> jax.Array:
    """An array that equals `value`, and is differentiated as if it were `stand_in`."""
    stand_in = jnp.broadcast_to(stand_in, value.shape).astype(value.dtype)
    return _replace_derivative(lax.stop_gradient(value), stand_in)


@jax.custom_vjp
def _replace_derivative(value: jax.Array, stand_in: jax.Array) -> jax.Array:
    return value


# A square root after a ReLU has an infinite slope at 0. The true derivative discards it, and a ramp must too.
_replace_derivative.defvjp(
    lambda value, _: (value, None), lambda _, slope: (None, jnp.where(jnp.isfinite(slope), slope, 0))
)
