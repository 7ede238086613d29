"""A model's convolutions and matrix products in the number formats that accelerators multiply fastest.

What lies between the products is computed in float32, but for the sums along a large network's skip
connections, which have to be stored. Only the search is rewritten, and never the verdict.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.transforms import jaxprs


class Precision(enum.StrEnum):
    """From the fastest to the most exact."""

    BFLOAT16 = "bfloat16"
    TF32 = "tf32"  # on a TPU, three passes of bfloat16, which is more exact
    FLOAT32 = "float32"

    def for_pass(self, gradient: bool) -> "Precision":
        """The precision of one pass.

        A pass without a gradient ends a try or steers a black-box search, so its logits need at least TF32.
        """
        return Precision.TF32 if self is Precision.BFLOAT16 and not gradient else self


BFLOAT16_CAPABILITY = 8.0  # the A100's. TF32 came with it too
_MANTISSA_BITS = {Precision.BFLOAT16: 7, Precision.TF32: 10}
_SUMS = ("add", "add_any")
_LARGE_LAYER = 1 << 15  # entries for each image. Rounding a smaller one's sums would save no time


def offered_by(device: Any) -> tuple[Precision, ...]:
    """The precisions that a device multiplies in, from the fastest. A T4 or a V100 has only float32."""
    if device.platform == "cpu" or 0 < cuda_capability(device) < BFLOAT16_CAPABILITY:
        return (Precision.FLOAT32,)
    return tuple(Precision)


def cuda_capability(device: Any) -> float:
    """An NVIDIA GPU's compute capability, and 0 for any other device. AMD's have a name in its place."""
    capability = str(getattr(device, "compute_capability", ""))
    return float(capability) if capability[:1].isdigit() else 0.0


def rounded(array: jax.Array, precision: Precision = Precision.BFLOAT16) -> jax.Array:
    """Rounds to this precision but stays in float32. XLA would be free to drop a cast there and back."""
    return lax.reduce_precision(array, exponent_bits=8, mantissa_bits=_MANTISSA_BITS[precision])


def lowered(
    function: Callable[..., Any], precision: Precision, images_shape: tuple[int, ...], *, emulate: bool
) -> Any:
    """`function` with its float32 products in `precision`.

    Args:
        images_shape: The batch's shape, by which the layers that read the pixels are recognised.
        emulate: Whether to round as an accelerator would and still multiply in float32, for a CPU.
    """
    if precision is Precision.FLOAT32:
        return function
    earlier_products, rounded_shapes = itertools.count(), set()
    large_layer = _LARGE_LAYER * math.prod(images_shape[:1])

    def rule(equation: Any) -> Callable[..., Any] | None:
        name, operands = equation.primitive.name, [var.aval for var in equation.invars]
        if name not in (*jaxprs.PRODUCTS, *_SUMS) or any(x.dtype != jnp.float32 for x in operands):
            return None
        # In bfloat16 a bright pixel moves in steps of 1/256, which would swallow a small perturbation.
        reads_pixels = _lengths(operands[0].shape) == _lengths(images_shape)
        if name in _SUMS:
            first, second = (operand.shape for operand in operands)
            is_residual = first == second and _lengths(first) in rounded_shapes
            return functools.partial(_sum, emulate) if is_residual and not reads_pixels else None
        is_first = next(earlier_products) == 0
        own = Precision.TF32 if is_first or reads_pixels else precision
        result = equation.outvars[0].aval
        if own is Precision.BFLOAT16 and _returns_bfloat16(equation) and result.size >= large_layer:
            rounded_shapes.add(_lengths(result.shape))
        return functools.partial(_emulated_product if emulate else _product, equation, own)

    return jaxprs.rewritten(function, rule)


def _lengths(shape: tuple[int, ...]) -> tuple[int, ...]:
    """What stays of a shape when its axes are reordered, or some of length 1 are added."""
    return tuple(sorted(length for length in shape if length > 1))


def _sum(emulate: bool, first: jax.Array, second: jax.Array) -> jax.Array:
    if emulate:
        return rounded(rounded(first) + rounded(second))
    return (first.astype(jnp.bfloat16) + second.astype(jnp.bfloat16)).astype(jnp.float32)


def _product(equation: Any, precision: Precision, *operands: jax.Array) -> jax.Array:
    if precision is Precision.TF32:
        return _at(lax.Precision.HIGH, equation)(*operands)
    result = jnp.bfloat16 if _returns_bfloat16(equation) else jnp.float32
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype(result)}
    return equation.primitive.bind(*(x.astype(jnp.bfloat16) for x in operands), **params).astype(jnp.float32)


def _emulated_product(equation: Any, precision: Precision, *operands: jax.Array) -> jax.Array:
    result = equation.primitive.bind(*(rounded(x, precision) for x in operands), **equation.params)
    return rounded(result) if precision is Precision.BFLOAT16 and _returns_bfloat16(equation) else result


def _returns_bfloat16(equation: Any) -> bool:
    """Whether a product's result is bfloat16. It is, unless it is a dense layer's one vector per image.

    On a GPU a convolution's result has to be, or XLA turns its operands back into float32.
    """
    long_axes = sum(length > 1 for length in equation.outvars[0].aval.shape[1:])
    return equation.primitive.name == "conv_general_dilated" or long_axes > 1


def at_highest(equation: Any) -> Callable[..., Any] | None:
    """A rule that puts every product at the highest precision, unless the model has chosen one."""
    if equation.primitive.name not in jaxprs.PRODUCTS or equation.params["precision"] is not None:
        return None
    return _at(lax.Precision.HIGHEST, equation)


def _at(precision: lax.Precision, equation: Any) -> Callable[..., Any]:
    return functools.partial(equation.primitive.bind, **equation.params | {"precision": (precision,) * 2})
