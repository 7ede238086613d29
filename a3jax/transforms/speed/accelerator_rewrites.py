"""Equivalent forms of the operations that XLA runs slowly on an accelerator.

They are applied after differentiation, to the search only, so they serve any model and can't
change a verdict.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from a3jax.transforms.speed import layers


def faster_form(equation: Any, is_frozen: tuple[bool, ...]) -> Callable[..., Any] | None:
    """The `frozen.Rule` for accelerators: a faster function for this equation, or None."""
    name = equation.primitive.name
    if name == "erfc":  # JAX's exact GELU has it, and XLA expands it into too much code to fuse
        return lambda x: 1 - lax.erf(x)
    if name != "conv_general_dilated":
        return layers.pooling_gradient(equation)
    if form := layers.as_matrix_product(equation):
        return functools.partial(layers.with_channels_last, form, equation)
    return functools.partial(_with_stored_kernel, equation) if is_frozen[1] else None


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
