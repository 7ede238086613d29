"""Pooling over fixed or adaptive windows, and interpolation, along one to three axes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules.table import per_axis, rule

_INTERPOLATIONS = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa
"""
_OTHER_LENGTH = 2  # the length of the other axes while `_resize` measures one axis's matrix


class _Axis(NamedTuple):
    """A window that slides along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def taps(self) -> np.ndarray:
        """The places that each window covers, padding included."""
        room = self.length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        starts = np.arange(0, room + (self.stride if self.ceil_mode else 1), self.stride) - self.padding
        return starts[starts < self.length, None] + self.dilation * np.arange(self.size)

    @property
    def windows(self) -> list[np.ndarray]:
        return [taps[(taps >= 0) & (taps < self.length)] for taps in self.taps]

    @property
    def sides(self) -> tuple[int, int]:
        return self.padding, max(int(self.taps[-1, -1]) + 1 - self.length, 0)


def _sliding(
    x: Tensor, rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> list[_Axis]:
    options = (per_axis(option, rank) for option in (size, stride or size, padding, dilation))
    return [_Axis._make((*axis, ceil)) for axis in zip(x.shape[-rank:], *options, strict=True)]


def _adaptive_windows(length: int, count: int) -> list[np.ndarray]:
    return [np.arange(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]


def _reduce_windows(x: Tensor, axes: Sequence[_Axis], start: float, combine: Callable[..., Any]) -> Tensor:
    every = [_Axis(length, 1, 1, 0, 1, False) for length in x.shape[: -len(axes)]] + list(axes)
    stored = [every[dim] for dim in x.order]
    sizes, strides, sides = zip(*((axis.size, axis.stride, axis.sides) for axis in stored), strict=True)
    initial = np.array(start, x.array.dtype)
    return x.holding(lax.reduce_window(x.array, initial, combine, sizes, strides, sides))


def _maxima_and_places(x: Tensor, windows: Sequence[Sequence[np.ndarray]]) -> list[Tensor]:
    """Each window's first maximum, and its place in the flattened image. Windows are given for each axis."""
    rank = len(windows)
    places = np.zeros((1, 1), int)  # (window, tap)
    for length, along in zip(x.shape[-rank:], windows, strict=True):
        widest = max(map(len, along))
        taps = np.array([np.pad(window, (0, widest - len(window)), "edge") for window in along])
        places = (places[:, None, :, None] * length + taps[:, None, :]).reshape(len(places) * len(taps), -1)
    candidates = x.reshaped((*x.shape[:-rank], math.prod(x.shape[-rank:]))).plain[..., places]
    winners = jnp.argmax(candidates, -1)
    maxima = jnp.take_along_axis(candidates, winners[..., None], -1)
    return [Tensor.of(maxima), Tensor.of(jnp.asarray(places)[np.arange(len(places)), winners])]


def _max_pool_with_places(rank: int, x: Tensor, *options: Any) -> list[Tensor]:
    return _maxima_and_places(x, [axis.windows for axis in _sliding(x, rank, *options)])


def _max_pool(rank: int, x: Tensor, *options: Any) -> Tensor:
    axes = _sliding(x, rank, *options)
    if any(axis.dilation > 1 for axis in axes):  # JAX can't differentiate a dilated window
        return _max_pool_with_places(rank, x, *options)[0]
    return _reduce_windows(x, axes, -np.inf, lax.max)


def _adaptive_max_pool(rank: int, x: Tensor, counts: Sequence[int]) -> list[Tensor]:
    return _maxima_and_places(x, list(map(_adaptive_windows, x.shape[-rank:], per_axis(counts, rank))))


def _average_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    axes = _sliding(x, rank, size, stride, padding, 1, ceil_mode)
    if not divisor and all(a.size == a.stride and not a.padding and not a.length % a.size for a in axes):
        return _adaptive_average_pool(rank, x, [axis.length // axis.size for axis in axes])
    counts = [
        (axis.taps < axis.length + axis.padding).sum(1) if count_include_pad else list(map(len, axis.windows))
        for axis in axes
    ]
    divisors = Tensor.of(functools.reduce(np.multiply.outer, map(np.array, counts))).with_rank(x.ndim)
    sums = _reduce_windows(x, axes, 0, lax.add).array
    return x.holding(sums / (divisor or divisors.laid(x.order).astype(sums.dtype)))


def _adaptive_average_pool(rank: int, x: Tensor, counts: Sequence[int]) -> Tensor:
    lengths, counts = x.shape[-rank:], per_axis(counts, rank)
    if not np.remainder(lengths, counts).any():
        split = [n for length, count in zip(lengths, counts, strict=True) for n in (count, length // count)]
        tiles = x.reshaped((*x.shape[:-rank], *split))
        within = [tiles.axis(dim) for dim in range(1 - 2 * rank, 0, 2)]
        return tiles.holding(jnp.mean(tiles.array, within, keepdims=True))
    for dim, length, count in zip(range(-rank, 0), lengths, counts, strict=True):
        windows = _adaptive_windows(length, count)
        rows = [np.isin(np.arange(length), window) / len(window) for window in windows]
        x = _mixed_along(x, dim, np.transpose(rows))
    return x


def _mixed_along(x: Tensor, dim: int, matrix: np.ndarray) -> Tensor:
    """Applies a matrix shaped (old length, new length) along one axis."""
    mixed = jnp.tensordot(x.array, matrix.astype(x.array.dtype), (x.axis(dim), 0), precision="highest")
    return x.holding(jnp.moveaxis(mixed, -1, x.axis(dim)))


def _resize(name: str, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    """Resizes by one matrix for each axis, which comes from running PyTorch's own operator on an identity.

    So it has PyTorch's conventions for corners, rounding and antialiasing without restating them.
    """
    *corners, scales = options
    rank = x.ndim - 2
    for axis, length in enumerate(x.shape[2:]):
        only_sizes, only_scales = (
            given and [given[axis] if other == axis else rest for other in range(rank)]
            for given, rest in ((sizes, _OTHER_LENGTH), (scales, 1.0))
        )
        identity = np.multiply.outer(np.eye(length), np.ones([_OTHER_LENGTH] * (rank - 1))).astype(np.float32)
        impulses = torch.from_numpy(np.moveaxis(identity, 1, 1 + axis)[:, None].copy())
        responses = getattr(torch.ops.aten, name).vec(impulses, only_sizes, *corners, only_scales).numpy()
        matrix = np.moveaxis(responses[:, 0], 1 + axis, 1)[(..., *[0] * (rank - 1))]
        x = _mixed_along(x, 2 + axis, matrix)
    return x


for _name in _INTERPOLATIONS.split():
    rule(f"{_name}.vec")(functools.partial(_resize, _name))
_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool_with_places,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "avg_pool{}d": _average_pool,
    "adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
}
for _name, _rank in itertools.product(_POOLS, (1, 2, 3)):
    rule(_name.format(_rank))(functools.partial(_POOLS[_name], _rank))
