"""Forms of a max pool's gradient and of a ViT's patch layer that are faster on any device."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A convolution as a function of its equation, NHWC images and an HWIO kernel.
Form = Callable[[Any, jax.Array, jax.Array], jax.Array]

_MOST_TAPS = 16


def with_channels_last(form: Form, equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 2-D convolution in any layout, computed by `form`."""
    (n, c, *space), (o, i, *taps), output_axes = equation.params["dimension_numbers"]
    result = form(equation, images.transpose(n, *space, c), kernel.transpose(*taps, i, o))
    n, c, *space = output_axes
    return jnp.moveaxis(result, (0, 1, 2, 3), (n, *space, c))


def as_matrix_product(convolution: Any) -> Form | None:
    """A matrix product for a layer whose windows tile the image (as in a ViT) or its gradient, or None."""
    params, (images, kernel) = convolution.params, (var.aval.shape for var in convolution.invars)
    sides = (images[axis] for axis in params["dimension_numbers"].lhs_spec[2:])
    taps = tuple(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    dense = params["feature_group_count"] == params["batch_group_count"] == 1
    if not dense or len(taps) != 2 or min(taps) < 2 or params["rhs_dilation"] != (1, 1):
        return None
    steps = params["window_strides"], params["lhs_dilation"], params["padding"]
    if steps == (taps, (1, 1), ((0, 0), (0, 0))):
        return None if any(side % n for side, n in zip(sides, taps, strict=True)) else _from_patches
    return to_patches if steps == ((1, 1), taps, tuple((n - 1, n - 1) for n in taps)) else None


def _from_patches(equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    (count, height, width, _), (down, across, inputs, outputs) = images.shape, kernel.shape
    patches = images.reshape(count, height // down, down, width // across, across, inputs).swapaxes(2, 3)
    return _product(equation, patches.reshape(*patches.shape[:3], -1), kernel.reshape(-1, outputs))


def to_patches(equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    (count, rows, columns, _), (down, across, inputs, outputs) = images.shape, kernel.shape
    patches = _product(equation, images, lax.rev(kernel, (0, 1)).transpose(2, 0, 1, 3).reshape(inputs, -1))
    patches = patches.reshape(count, rows, columns, down, across, outputs).swapaxes(2, 3)
    return patches.reshape(count, rows * down, columns * across, outputs)


def _product(equation: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    precision, dtype = equation.params["precision"], equation.outvars[0].aval.dtype
    return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)


def pooling_gradient(equation: Any) -> Callable[..., jax.Array] | None:
    """A `jaxprs.Rule` that turns a max pool's gradient into elementwise work. XLA's own form scatters."""
    params = equation.params
    if equation.primitive.name != "select_and_scatter_add" or params["select_prim"] is not lax.ge_p:
        return None
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    return functools.partial(_unpool, window, strides, padding) if math.prod(window) <= _MOST_TAPS else None


def _unpool(
    window: Sequence[int], strides: Sequence[int], padding: Any, cotangent: jax.Array, inputs: jax.Array
) -> jax.Array:
    """Each window's cotangent goes to its first maximum."""
    padded = lax.pad(inputs, np.array(-np.inf, inputs.dtype), [(low, high, 0) for low, high in padding])
    spans = (np.array(cotangent.shape) - 1) * strides + 1
    best, *others = (lax.slice(padded, at, np.add(at, spans).tolist(), strides) for at in np.ndindex(*window))
    winner = jnp.zeros(cotangent.shape, jnp.int8)
    for number, candidate in enumerate(others, 1):
        best, winner = jnp.maximum(best, candidate), jnp.where(candidate > best, number, winner)

    # The input is cut into tiles of one stride. A window covers the tile where it starts, and those after it.
    reached = [math.ceil(size / stride) for size, stride in zip(window, strides, strict=True)]
    beyond = [(0, -size % stride) for size, stride in zip(window, strides, strict=True)]
    numbers = np.pad(np.arange(math.prod(window), dtype=np.int8).reshape(window), beyond, constant_values=-1)
    numbers = numbers.reshape(list(itertools.chain(*zip(reached, strides, strict=True))))
    within = tuple(range(1, numbers.ndim, 2))

    def share(shift: tuple[int, ...]) -> jax.Array:
        sides = [(tile, tiles - 1 - tile) for tile, tiles in zip(shift, reached, strict=True)]
        winners, slopes = (jnp.expand_dims(jnp.pad(array, sides), within) for array in (winner, cotangent))
        own = numbers[tuple(itertools.chain(*((slice(tile, tile + 1), slice(None)) for tile in shift)))]
        return jnp.where(winners == own, slopes, 0)

    tiled = functools.reduce(jnp.add, map(share, np.ndindex(*reached)))
    covered = tiled.reshape(np.multiply(tiled.shape[::2], strides))
    lacking = np.subtract(inputs.shape, covered.shape).tolist()
    edges = [(-before, before + more, 0) for (before, _), more in zip(padding, lacking, strict=True)]
    return lax.pad(covered, np.array(0, covered.dtype), edges)
