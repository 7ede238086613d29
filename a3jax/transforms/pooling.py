"""The gradient of a max pool as elementwise work. XLA's own form scatters, which is slow on any device."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MOST_TAPS = 16


def faster_gradient(equation: Any) -> Callable[..., jax.Array] | None:
    """A `jaxprs.Rule`."""
    params = equation.params
    if equation.primitive.name != "select_and_scatter_add" or params["select_prim"] is not lax.ge_p:
        return None
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    return functools.partial(_unpool, window, strides, padding) if math.prod(window) <= _MOST_TAPS else None


def _unpool(
    window: Sequence[int], strides: Sequence[int], padding: Any, cotangent: jax.Array, inputs: jax.Array
) -> jax.Array:
    """Each window's cotangent goes to its first maximum."""
    padded = lax.pad(
        inputs, np.array(-np.inf, inputs.dtype), [(before, after, 0) for before, after in padding]
    )
    spans = [(count - 1) * stride + 1 for count, stride in zip(cotangent.shape, strides, strict=True)]
    best, *others = (
        lax.slice(padded, tap, np.add(tap, spans).tolist(), strides) for tap in np.ndindex(*window)
    )
    winner = jnp.zeros(cotangent.shape, jnp.int8)
    for number, candidate in enumerate(others, 1):
        best, winner = jnp.maximum(best, candidate), jnp.where(candidate > best, number, winner)

    # The input is cut into tiles of one stride. A window covers the tile where it starts, and those after it.
    reached = [math.ceil(size / stride) for size, stride in zip(window, strides, strict=True)]
    beyond = [
        (0, tiles * stride - size) for tiles, stride, size in zip(reached, strides, window, strict=True)
    ]
    numbers = np.pad(np.arange(math.prod(window), dtype=np.int8).reshape(window), beyond, constant_values=-1)
    numbers = numbers.reshape(list(itertools.chain(*zip(reached, strides, strict=True))))
    within = tuple(range(1, numbers.ndim, 2))

    def share(shift: tuple[int, ...]) -> jax.Array:
        sides = [(tile, tiles - 1 - tile) for tile, tiles in zip(shift, reached, strict=True)]
        winners, slopes = (jnp.expand_dims(jnp.pad(array, sides), within) for array in (winner, cotangent))
        own = numbers[tuple(itertools.chain(*((slice(tile, tile + 1), slice(None)) for tile in shift)))]
        return jnp.where(winners == own, slopes, 0)

    tiled = functools.reduce(jnp.add, map(share, np.ndindex(*reached)))
    covered = tiled.reshape([tiles * stride for tiles, stride in zip(tiled.shape[::2], strides, strict=True)])
    edges = [
        (-before, wanted + before - length, 0)
        for (before, _), wanted, length in zip(padding, inputs.shape, covered.shape, strict=True)
    ]
    return lax.pad(covered, np.array(0, covered.dtype), edges)
