"""Equivalent forms of the operations that XLA runs slowly on an accelerator.

They are applied after differentiation, to the search only, so they serve any model and can't
change a verdict.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.transforms import pooling


def faster_form(equation: Any, is_frozen: tuple[bool, ...]) -> Callable[..., Any] | None:
    """A `frozen.Rule`."""
    name = equation.primitive.name
    if name == "erfc":  # JAX's exact GELU has it, and XLA expands it into too much code to fuse
        return lambda x: 1 - lax.erf(x)
    if name != "conv_general_dilated":
        return pooling.faster_gradient(equation)
    if form := _as_matrix_product(equation):
        return functools.partial(_with_channels_last, form, equation)
    return functools.partial(_with_stored_kernel, equation) if is_frozen[1] else None


def _as_matrix_product(equation: Any) -> Callable[..., jax.Array] | None:
    """For a layer whose windows tile the image, as a ViT's patches do, and for its gradient."""
    params = equation.params
    images, kernel = (var.aval.shape for var in equation.invars)
    numbers = params["dimension_numbers"]
    taps = tuple(kernel[axis] for axis in numbers.rhs_spec[2:])
    dense = params["feature_group_count"] == params["batch_group_count"] == 1
    if not dense or len(taps) != 2 or min(taps) < 2 or params["rhs_dilation"] != (1, 1):
        return None
    steps = params["window_strides"], params["lhs_dilation"], params["padding"]
    sides = (images[axis] for axis in numbers.lhs_spec[2:])
    if steps == (taps, (1, 1), ((0, 0), (0, 0))):
        return None if any(side % n for side, n in zip(sides, taps, strict=True)) else _from_patches
    return _to_patches if steps == ((1, 1), taps, tuple((n - 1, n - 1) for n in taps)) else None


def _with_channels_last(
    form: Callable[..., jax.Array], equation: Any, images: jax.Array, kernel: jax.Array
) -> jax.Array:
    (n, c, *space), (o, i, *taps), output_axes = equation.params["dimension_numbers"]
    multiply = functools.partial(
        jnp.matmul,
        precision=equation.params["precision"],
        preferred_element_type=equation.outvars[0].aval.dtype,
    )
    result = form(multiply, images.transpose(n, *space, c), kernel.transpose(*taps, i, o))
    n, c, *space = output_axes
    return jnp.moveaxis(result, (0, 1, 2, 3), (n, *space, c))


def _from_patches(multiply: Callable[..., jax.Array], images: jax.Array, kernel: jax.Array) -> jax.Array:
    (count, height, width, _), (down, across, inputs, outputs) = images.shape, kernel.shape
    patches = images.reshape(count, height // down, down, width // across, across, inputs).swapaxes(2, 3)
    return multiply(patches.reshape(*patches.shape[:3], -1), kernel.reshape(-1, outputs))


def _to_patches(multiply: Callable[..., jax.Array], images: jax.Array, kernel: jax.Array) -> jax.Array:
    (count, rows, columns, _), (down, across, inputs, outputs) = images.shape, kernel.shape
    patches = multiply(images, lax.rev(kernel, (0, 1)).transpose(2, 0, 1, 3).reshape(inputs, -1))
    patches = patches.reshape(count, rows, columns, down, across, outputs).swapaxes(2, 3)
    return patches.reshape(count, rows * down, columns * across, outputs)


def _with_stored_kernel(equation: Any, images: jax.Array, kernel: jax.Array) -> Any:
    """A convolution whose kernel is put beforehand in the order in which cuDNN reads it."""
    numbers = equation.params["dimension_numbers"]
    outputs, inputs, *taps = numbers.rhs_spec
    last, middle = kernel.ndim - 1, tuple(range(1, kernel.ndim - 1))
    if max(equation.params["lhs_dilation"], default=1) == 1:
        kernel, order = kernel.transpose(outputs, *taps, inputs), (0, last, *middle)
    else:
        # XLA knows a strided layer's gradient by a flip of the kernel just before it. With the flip done
        # beforehand, it would convolve an input that is mostly zeros.
        unflipped = lax.optimization_barrier(lax.rev(kernel, taps).transpose(inputs, *taps, outputs))
        kernel, order = lax.rev(unflipped, middle), (last, 0, *middle)
    params = equation.params | {"dimension_numbers": numbers._replace(rhs_spec=order)}
    return equation.primitive.bind(images, kernel, **params)
