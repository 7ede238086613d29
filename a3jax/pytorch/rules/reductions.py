"""Operators that work along axes: sums, extremes, norms, softmax, sorting and Fourier transforms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules.elementwise import absolute
from a3jax.pytorch.rules.table import rule, rules

Dims = int | Sequence[int] | None


def _reduce(function: Callable[..., Any], x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    listed = [dims] if isinstance(dims, int) else dims or x.order
    return x.holding(function(x.array, tuple(map(x.axis, listed)) if x.ndim else (), keepdims=True))


def _along_axis(function: Callable[..., Any], x: Tensor, dim: int, *_: Any) -> Tensor:
    return x.holding(function(x.array, x.axis(dim)))


def _root(x: Any, degree: float) -> Any:
    """A root with PyTorch's derivative of 0 at 0, where JAX's would be NaN."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / degree))


@rule("var.correction")
def _variance(x: Tensor, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(functools.partial(jnp.var, ddof=1 if correction is None else correction), x, dims)


@rule("std.correction")
def _deviation(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return x.holding(_root(_variance(x, *arguments, **options).array, 2))


@rule("var_mean.correction")
def _variance_and_mean(x: Tensor, dims: Dims = None, **options: Any) -> list[Tensor]:
    return [_variance(x, dims, **options), _reduce(jnp.mean, x, dims)]


@rule("linalg_vector_norm")
def _norm(x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False) -> Tensor:
    without_powers: dict[float, Any] = {0: jnp.count_nonzero, math.inf: jnp.max, -math.inf: jnp.min}
    if order in without_powers:
        return _reduce(without_powers[order], x.holding(absolute(x.array)), dims)
    powers = x.array**2 if order == 2 else absolute(x.array) ** order
    return x.holding(_root(_reduce(jnp.sum, x.holding(powers), dims).array, order))


@rule("_cdist_forward")
def _distances(x: Tensor, y: Tensor, order: float, compute_mode: int | None) -> Tensor:
    return _norm(Tensor.of(x.plain[..., :, None, :] - y.plain[..., None, :, :]), order, -1)


def _place(function: Callable[..., Any], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return Tensor.of(function(x.plain))
    return x.holding(function(x.array, x.axis(dim), keepdims=True))


def _picked(x: Tensor, dim: int, places: Any) -> list[Tensor]:
    return [x.holding(jnp.take_along_axis(x.array, places, x.axis(dim))), x.holding(places)]


def _extreme(function: Callable[..., Any], x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _picked(x, dim, _place(function, x, dim).array)


def _ranked(x: Tensor, dim: int, ranks: slice, descending: bool = False) -> list[Tensor]:
    places = jnp.argsort(lax.stop_gradient(x.array), x.axis(dim), descending=descending)
    return _picked(x, dim, places[(slice(None),) * x.axis(dim) + (ranks,)])


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> list[Tensor]:
    return _ranked(x, dim, slice(None), descending)


@rule("topk")
def _top(x: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any) -> list[Tensor]:
    return _ranked(x, dim, slice(count), largest)


@rule("kthvalue")
def _kth(x: Tensor, rank: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _ranked(x, dim, slice(rank - 1, rank))


@rule("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _kth(x, (x.shape[dim] + 1) // 2, dim)


def _transformed(
    function: Callable[..., Any], x: Tensor, dims: Sequence[int], scaling: int, last_length: int = 0
) -> Tensor:
    """Applies an unscaled Fourier transform. PyTorch's `scaling` of 0, 1 or 2 then divides by 1, √n or n."""
    lengths = [*(x.shape[dim] for dim in dims[:-1]), last_length or x.shape[dims[-1]]]
    result = function(x.array, lengths, [x.axis(dim) for dim in dims])
    return x.holding(result / math.prod(lengths) ** (scaling / 2))


@rule("_fft_c2c")
def _complex_transform(x: Tensor, dims: Sequence[int], scaling: int, forward: bool) -> Tensor:
    inverse = functools.partial(jnp.fft.ifftn, norm="forward")
    return _transformed(jnp.fft.fftn if forward else inverse, x, dims, scaling)


@rule("_fft_r2c")
def _from_real(x: Tensor, dims: Sequence[int], scaling: int, one_sided: bool) -> Tensor:
    return _transformed(jnp.fft.rfftn if one_sided else jnp.fft.fftn, x, dims, scaling)


# Each operator's form, and the function of arrays that goes in it.
_OPERATORS: dict[str, tuple[Any, ...]] = {
    "sum": (_reduce, jnp.sum),
    "mean": (_reduce, jnp.mean),
    "prod": (_reduce, jnp.prod),
    "any": (_reduce, jnp.any),
    "amax max.default": (_reduce, jnp.max),
    "amin min.default": (_reduce, jnp.min),
    "logsumexp": (_reduce, jax.nn.logsumexp),
    "argmax": (_place, jnp.argmax),
    "argmin": (_place, jnp.argmin),
    "max.dim": (_extreme, jnp.argmax),
    "min.dim": (_extreme, jnp.argmin),
    "_softmax": (_along_axis, jax.nn.softmax),
    "_log_softmax": (_along_axis, jax.nn.log_softmax),
    "cumsum": (_along_axis, jnp.cumsum),
    "_fft_c2r": (_transformed, functools.partial(jnp.fft.irfftn, norm="forward")),
}
rules(lambda parts: functools.partial(*parts), _OPERATORS)
