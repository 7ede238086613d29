"""Equivalent forms of the operations that XLA runs slowly on a CPU.

They are applied after differentiation, to the search only, so they serve any model and can't
change a verdict.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.transforms.speed import frozen, layers, winograd

Padding = Sequence[tuple[int, int]]

# XLA's convolution needs about _WIDE output channels for its full speed, and has a tenth of it at _THIN.
_WIDE = 32
_THIN = 4
_LONGEST_BLOCK = 8
_MOST_TAPS = 49
_WINOGRAD_CHANNELS = 32
_WINOGRAD_WEIGHTS = 64 << 20  # whose transforms, one for each direction, take 2 GB

_native = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def rule_for(weights: Sequence[Any]) -> frozen.Rule:
    """The rule for CPUs. It uses Winograd for as many 3×3 kernels, smallest first, as its memory allows."""
    sizes = np.sort([weight.size for weight in weights if weight.shape.count(3) >= 2])
    largest = max(sizes[np.cumsum(sizes) <= _WINOGRAD_WEIGHTS], default=0)

    def faster_form(equation: Any, is_frozen: tuple[bool, ...]) -> Callable[..., Any] | None:
        if equation.primitive.name != "conv_general_dilated":
            return layers.pooling_gradient(equation)
        if len(equation.params["window_strides"]) != 2 or equation.params["batch_group_count"] != 1:
            return None
        transforms_kernel = is_frozen == (False, True) and equation.invars[1].aval.size <= largest
        # Every convolution gets channels last, since XLA emits naive code for other layouts inside a loop.
        form = functools.partial(_convolve, transforms_kernel)
        return functools.partial(layers.with_channels_last, form, equation)

    return faster_form


def _convolve(transforms_kernel: bool, equation: Any, images: jax.Array, kernel: jax.Array) -> jax.Array:
    params, is_large = equation.params, math.prod(kernel.shape[:2]) > _MOST_TAPS
    strides, padding, spread = params["window_strides"], params["padding"], params["lhs_dilation"]
    dense = params["feature_group_count"] == 1 and params["rhs_dilation"] == (1, 1)
    simple = dense and not is_large and images.dtype == jnp.float32
    if simple and transforms_kernel and spread == strides == (1, 1) and _suits_winograd(images, kernel):
        return winograd.convolve(images, kernel, padding)
    if is_large and layers.as_matrix_product(equation) is layers.to_patches:
        return layers.to_patches(equation, images, kernel)
    if simple and spread == (1, 1):
        return _plain(images, kernel, padding, strides)
    if simple and strides == (1, 1) and (kernel.shape[3] <= _THIN or _overhangs(images, kernel)):
        return _by_phase(images, kernel, padding, spread)
    kept = ("lhs_dilation", "rhs_dilation", "feature_group_count", "precision", "preferred_element_type")
    return _native(images, kernel, strides, padding, **{name: params[name] for name in kept})


def _suits_winograd(images: jax.Array, kernel: jax.Array) -> bool:
    wide = min(kernel.shape[2:]) >= _WINOGRAD_CHANNELS
    return kernel.shape[:2] == (3, 3) and wide and min(images.shape[1:3]) >= winograd.LEAST_SIDE


def _overhangs(images: jax.Array, kernel: jax.Array) -> bool:
    """Whether the kernel overhangs the image, which makes XLA's convolution some twenty times slower."""
    return images.shape[1] < kernel.shape[0] or images.shape[2] < kernel.shape[1]


def _plain(images: jax.Array, kernel: jax.Array, padding: Padding, strides: Sequence[int]) -> jax.Array:
    _, width, inputs, outputs = kernel.shape
    if _overhangs(images, kernel):
        return _shift_then_multiply(images, kernel, padding, strides)
    if strides == (1, 1) and outputs <= _THIN < inputs:
        return _multiply_then_shift(images, kernel, padding)
    block = min(_WIDE // outputs, _LONGEST_BLOCK, (images.shape[2] - width) // strides[1] + 1)
    if block > 1 and width > 1:
        return _in_blocks(images, kernel, padding, strides, block)
    return _native(images, kernel, strides, padding)


def _in_blocks(
    images: jax.Array, kernel: jax.Array, padding: Padding, strides: Sequence[int], block: int
) -> jax.Array:
    """Computes `block` neighbouring pixels as the channels of one, which fills the vector registers."""
    stride, (left, right) = strides[1], padding[1]
    columns = (images.shape[2] + left + right - kernel.shape[1]) // stride + 1
    padding = [padding[0], (left, right + -columns % block * stride)]
    result = _native(images, _side_by_side(kernel, stride, block), (strides[0], stride * block), padding)
    return result.reshape(*result.shape[:2], -1, kernel.shape[3])[:, :, :columns]


@frozen.once
def _side_by_side(kernel: jax.Array, stride: int, block: int) -> jax.Array:
    shifts = [(place * stride, (block - 1 - place) * stride) for place in range(block)]
    return jnp.concatenate([jnp.pad(kernel, [(0, 0), shift, (0, 0), (0, 0)]) for shift in shifts], axis=3)


def _by_phase(images: jax.Array, kernel: jax.Array, padding: Padding, spread: Sequence[int]) -> jax.Array:
    """Computes a strided layer's gradient without its zeros, with a group of channels for each phase.

    A *phase* is an output pixel's position modulo the stride. Each phase meets only some of the kernel's
    taps.
    """
    sizes, phase_padding, sources = [], [], []
    for length, taps, step, (before, after) in zip(
        images.shape[1:3], kernel.shape[:2], spread, padding, strict=True
    ):
        size = (length - 1) * step + before + after - taps + 2
        first, last = -(before // step), (step + taps - 2 - before) // step
        sizes.append(size)
        phase_padding.append((-first, math.ceil(size / step) + last - length))
        sources.append((range(first * step + before, last * step + before + 1, step), step))
    phases = _plain(images, _phase_kernel(kernel, *sources), phase_padding, (1, 1))
    count, rows, columns, _ = phases.shape
    woven = phases.reshape(count, rows, columns, *spread, -1).swapaxes(2, 3)
    return woven.reshape(count, rows * spread[0], columns * spread[1], -1)[:, : sizes[0], : sizes[1]]


@frozen.once
def _phase_kernel(kernel: jax.Array, *sources: tuple[range, int]) -> jax.Array:
    """The kernel for `_by_phase`. For each axis, `sources` has the first phase's taps and the phase count."""
    lengths = kernel.shape
    kernel = jnp.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])  # a zero tap for the phases that lack one
    for axis in (1, 0):
        taps = np.array(sources[axis][0])[:, None] - np.arange(sources[axis][1])
        exists = (taps >= 0) & (taps < lengths[axis])
        kernel = jnp.take(kernel, np.where(exists, taps, lengths[axis]), axis=axis)
    kernel = kernel.transpose(0, 2, 4, 1, 3, 5)
    return kernel.reshape(*kernel.shape[:3], -1)


def _pad(images: jax.Array, padding: Padding) -> jax.Array:
    return lax.pad(images, jnp.float32(0), [(0, 0, 0), *((*sides, 0) for sides in padding), (0, 0, 0)])


def _shift_then_multiply(
    images: jax.Array, kernel: jax.Array, padding: Padding, strides: Sequence[int]
) -> jax.Array:
    """Gathers each output pixel's patch, and applies the kernel as one matrix product."""
    height, width = kernel.shape[:2]
    padded = _pad(images, padding)
    rows, columns = padded.shape[1] - height + 1, padded.shape[2] - width + 1
    patches = [
        padded[:, row : row + rows : strides[0], column : column + columns : strides[1]]
        for row, column in np.ndindex(height, width)
    ]
    return jnp.concatenate(patches, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def _multiply_then_shift(images: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Multiplies each pixel by all the taps in one matrix product, and sums the shifted results."""
    height, width = kernel.shape[:2]
    # Without the barrier, XLA transposes the images, which are the larger.
    products = lax.optimization_barrier(jnp.einsum("nyxi,hwio->nyxhwo", images, kernel))
    products = products.transpose(3, 4, 0, 1, 2, 5)
    (top, bottom), (left, right) = padding
    shifted = [
        _pad(products[y, x], [(top - y, bottom - (height - 1 - y)), (left - x, right - (width - 1 - x))])
        for y, x in np.ndindex(height, width)
    ]
    return functools.reduce(jnp.add, shifted)
