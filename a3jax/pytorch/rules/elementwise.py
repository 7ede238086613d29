"""Arithmetic, activations and fake quantisation.

At a kink each has PyTorch's derivative, which matters because pixels of exactly 0 and 1 are common.
Kinks are spelt in the ways that `transforms.gradients.surrogates` recognises.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules.table import elementwise, rule, rules


def absolute(x: Any) -> Any:
    return jnp.where(x == 0, 0, jnp.abs(x))


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return lax.stop_gradient(jnp.floor_divide(x, y))
    return jnp.trunc(x / y) if rounding_mode == "trunc" else x / y


def _power(x: Any, exponent: Any) -> Any:
    whole = isinstance(exponent, float) and exponent.is_integer()
    return jnp.power(x, int(exponent) if whole else exponent)


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    """Clamps with a gradient at the bounds, unlike PyTorch 2.14, or pixels at 0 and 1 could never move."""
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def _hardtanh(x: Any, low: float = -1.0, high: float = 1.0) -> Any:
    x = jnp.where(x <= low, low, x)
    return jnp.where(x >= high, high, x)


def _hardsigmoid(x: Any) -> Any:
    return _hardtanh(x + 3, 0, 6) / 6


def _leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    return jnp.where(x > 0, x, slope * x)


def _elu(x: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    # The branch not taken must not overflow, or the gradient is NaN.
    negative = alpha * jnp.expm1(_scaled(jnp.where(-x < 0, 0, x), input_scale))
    return _scaled(jnp.where(x > 0, x, negative), scale)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


_SAME_IN_JAX_NUMPY = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil copysign cos
    cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p log2 logaddexp logical_and logical_not
    logical_or logical_xor maximum minimum reciprocal remainder round sign sin sinh sqrt tan tanh trunc
"""

_FUNCTIONS = {
    "a3jax::stop_gradient": lax.stop_gradient,
    "abs": absolute,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "mul": jnp.multiply,
    "div": _divide,
    "neg _neg_view": jnp.negative,
    "pow": _power,
    "rsqrt": lambda x: lax.rsqrt(x * 1.0),
    "erf": special.erf,
    "erfc": special.erfc,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "where.self": jnp.where,
    "full_like": jnp.full_like,
    "empty_like": jnp.zeros_like,
    "copy": lambda target, source, *_: jnp.broadcast_to(source, target.shape),
    "clamp": _clamp,
    "relu": jax.nn.relu,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu _prelu_kernel": _leaky_relu,
    "threshold": lambda x, threshold, value: jnp.where(x <= threshold, value, x),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "sigmoid": lambda x: jax.nn.sigmoid(x * 1.0),
    "log_sigmoid": jax.nn.log_sigmoid,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": _softplus,
    "_conj _conj_physical": jnp.conj,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "polar": lambda length, angle: length * jnp.exp(1j * angle),
    "angle": lambda x: jnp.angle(jnp.where(x == 0, 1, x)),  # whose derivative at 0 would be NaN
}
rules(elementwise, _FUNCTIONS | {name: getattr(jnp, name) for name in _SAME_IN_JAX_NUMPY.split()})


@rule("rrelu_with_noise_functional")
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> list[Tensor]:
    if training:
        raise NotImplementedError("it is random, since training is True")
    return [x.holding(_leaky_relu(x.array, (lower + upper) / 2))]


@elementwise
def _quantised(x: Any, scale: Any, zero: Any, lowest: int, highest: int) -> Any:
    """Fake quantisation, with PyTorch's straight-through gradient."""
    if isinstance(scale, float):
        scale = np.float32(scale)
    # PyTorch multiplies by the inverse, and a division would round some ties the other way.
    level = jnp.round(x * (1 / scale)) + zero
    inside = (level >= lowest) & (level <= highest)
    value = lax.stop_gradient((jnp.clip(level, lowest, highest) - zero) * scale)
    return value + jnp.where(inside, x - lax.stop_gradient(x), 0)


@rule("fake_quantize_per_tensor_affine_cachemask")
def _quantised_per_tensor(x: Tensor, scale: Any, zero: Any, lowest: int, highest: int) -> list[Tensor]:
    return [_quantised(x, scale, zero, lowest, highest)]


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _quantised_if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int
) -> list[Tensor]:
    return [elementwise(jnp.where)(enabled, _quantised(x, scale, zero, *limits), x)]


@rule("fake_quantize_per_channel_affine_cachemask")
def _quantised_per_channel(x: Tensor, scale: Tensor, zero: Tensor, dim: int, *limits: int) -> list[Tensor]:
    shape = [length if each == dim % x.ndim else 1 for each, length in enumerate(x.shape)]
    return [_quantised(x, scale.reshaped(shape), zero.reshaped(shape), *limits)]
