"""Two one-dimensional searches behind the projections. Neither sorts, which XLA does slowly."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

TINY = 1e-30
_NEWTON_STEPS = 8
_BISECTIONS = 28


def divisor(size: jax.Array) -> jax.Array:
    """A size to divide by, which is 1 in place of 0.

    A floor of `TINY` would not do. XLA may turn a / b / c into a / (b · c), where two floors multiply to 0.
    """
    return jnp.where(size >= jnp.finfo(jnp.float32).tiny, size, 1)


def fill_level(weight: ArrayLike, rate: jax.Array, room: jax.Array, total: ArrayLike) -> jax.Array:
    """The level t at which Σ weight · min(t · rate, room) reaches `total`, or fills every room.

    The sum is concave and piecewise linear in t, so Newton's method from 0 never overshoots.
    """

    # XLA sums fifteen times slower when the last axis has length one, as a grey image's does.
    weight, rate, room = jnp.ravel(weight), rate.ravel(), room.ravel()

    def improve(_: int, level: jax.Array) -> jax.Array:
        filled = jnp.sum(weight * jnp.minimum(level * rate, room))
        slope = jnp.sum(jnp.where(level * rate < room, weight * rate, 0))
        rise = jnp.where(slope > TINY, jnp.maximum(total - filled, 0) / divisor(slope), 0)
        return jnp.minimum(level + rise, 1 / TINY)  # an infinite level times a rate of 0 would be NaN

    # Under `shard_map`, a loop must start from a value that varies among the devices as its result does.
    return lax.fori_loop(0, _NEWTON_STEPS, improve, jnp.zeros_like(rate[0] + room[0] + weight[0] + total))


def bisect(too_low: Callable[[jax.Array], jax.Array], upper: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A tight bracket, within [0, upper], around the threshold where `too_low` turns false."""

    def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        rise = too_low(middle)
        return jnp.where(rise, middle, low), jnp.where(rise, high, middle)

    return lax.fori_loop(0, _BISECTIONS, halve, (jnp.zeros_like(upper), upper))
