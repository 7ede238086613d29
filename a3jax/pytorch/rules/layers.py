"""Convolutions, matrix products, normalisation and attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.pytorch.layout import Tensor, channels_last
from a3jax.pytorch.rules.table import Rule, elementwise, in_pytorchs_order, per_axis, rule

_add, _subtract, _multiply = map(elementwise, (jnp.add, jnp.subtract, jnp.multiply))
_matmul = rule("matmul", "mm", "bmm")(in_pytorchs_order(jnp.matmul))


def weight_order(layer: Rule | None, rank: int) -> tuple[int, ...]:
    """The order of axes in which to store a layer's weight: HWIO, or inputs before outputs."""
    return (*range(2, rank), 1, 0) if layer in (_convolution, _linear) and rank > 1 else tuple(range(rank))


@rule("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank, order = x.ndim - 2, channels_last(x.ndim)
    stride, padding, dilation, output_padding = (
        per_axis(option, rank) for option in (stride, padding, dilation, output_padding)
    )
    kernel = weight.laid(weight_order(_convolution, x.ndim))
    sides, spread = [(amount, amount) for amount in padding], (1,) * rank
    if transposed:
        *taps, outputs, inputs = kernel.shape
        grouped = jnp.flip(kernel, range(rank)).reshape(*taps, outputs, groups, inputs // groups)
        kernel = grouped.swapaxes(-1, -3).reshape(*taps, inputs // groups, groups * outputs)
        before = (np.array(taps) - 1) * dilation - padding
        sides = list(zip(before.tolist(), (before + output_padding).tolist(), strict=True))
        stride, spread = spread, stride
    space = "DHW"[-rank:]
    layouts = f"N{space}C", f"{space}IO", f"N{space}C"
    result = lax.conv_general_dilated(x.laid(order), kernel, stride, sides, spread, dilation, layouts, groups)
    return Tensor(result if bias is None else result + bias.array, order)


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.with_last(-1)
    result = x.holding(x.array @ weight.with_rank(2).laid((1, 0)))
    return result if bias is None else _add(result, bias)


@rule("addmm")
def _add_product(start: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _multiply(_matmul(x, y), alpha)
    return _add(product, _multiply(start, beta)) if beta else product


@rule("bilinear")
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _affine(Tensor.of(jnp.einsum("...i,oij,...j->...o", x.plain, weight.plain, y.plain)), None, bias)


def _standardised(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    axes = tuple(map(x.axis, dims))
    centred = x.array - jnp.mean(x.array, axes, keepdims=True)
    return x.holding(centred * lax.rsqrt(jnp.mean(centred**2, axes, keepdims=True) + eps))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else _multiply(x, weight)
    return x if bias is None else _add(x, bias)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """Vectors with one value for each channel, shaped to broadcast against `x`."""
    return [vector and vector.reshaped((1, x.shape[1], *[1] * (x.ndim - 2))) for vector in vectors]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> list[Tensor]:
    scale = _affine(variance.holding(lax.rsqrt(variance.array + eps)), weight, None)
    centre, scale, bias = _by_channel(x, mean, scale, bias)
    return [_affine(_subtract(x, centre), scale, bias)]


@rule("_native_batch_norm_legit.no_stats")
def _norm_by_own_statistics(
    x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Tensor]:
    """Batch norm without running statistics. Instance norm is exported as this, with images as channels."""
    return [_affine(_standardised(x, (0, *range(2, x.ndim)), eps), *_by_channel(x, weight, bias))]


@rule("layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _affine(_standardised(x, range(-len(shape), 0), eps), weight, bias)


@rule("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    count, channels, *space = x.shape
    grouped = x.reshaped((count, groups, channels // groups, *space))
    result = _standardised(grouped, range(2, grouped.ndim), eps).reshaped(x.shape)
    return _affine(result, *_by_channel(x, weight, bias))


@rule("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise NotImplementedError("it is random, since dropout_p isn't 0")
    keys, values = key.plain, value.plain
    if enable_gqa:
        keys, values = (jnp.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (keys, values))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query.plain * scale) @ keys.swapaxes(-1, -2)
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -jnp.inf)
    if mask is None or _hides_nothing(mask.array):
        return Tensor.of(jax.nn.softmax(scores) @ values)
    scores = jnp.where(mask.plain, scores, -jnp.inf) if mask.array.dtype == bool else scores + mask.plain
    # A query that may attend to nothing gets zeros, not NaN.
    blind = jnp.isneginf(scores).all(-1, keepdims=True)
    return Tensor.of(jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores))) @ values)


def _hides_nothing(mask: Any) -> bool:
    """Whether a mask is a constant with no effect. `transformers` passes such masks, which prevent fusion."""
    if isinstance(mask, jax.core.Tracer):
        return False
    return bool(np.all(mask) if mask.dtype == bool else not np.any(mask))
