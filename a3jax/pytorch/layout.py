"""Arrays that remember how their axes are ordered, so that permuting one moves no data.

PyTorch's graph is written for NCHW and XLA is fast in NHWC. A convolution leaves its result in NHWC, and
the operations after it work on the array in that order.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Axis `i` of `array` is the axis that PyTorch numbers `order[i]`. A `dim` is PyTorch's number."""

    array: Any
    order: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        return cls(array, tuple(range(array.ndim)))

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[self.axis(dim)] for dim in range(self.ndim))

    @property
    def plain(self) -> Any:
        """The array with its axes in PyTorch's order."""
        return self.laid(range(self.ndim))

    def axis(self, dim: int) -> int:
        return self.order.index(dim % self.ndim)

    def laid(self, order: Sequence[int]) -> Any:
        """The array with its axes in this order."""
        return self.array if tuple(order) == self.order else self.array.transpose(*map(self.axis, order))

    def with_last(self, *dims: int) -> "Tensor":
        """The same tensor, stored with these axes last."""
        last = [dim % self.ndim for dim in dims]
        order = (*(dim for dim in self.order if dim not in last), *last)
        return Tensor(self.laid(order), order)

    def holding(self, array: Any) -> "Tensor":
        return Tensor(array, self.order)

    def permuted(self, dims: Sequence[int]) -> "Tensor":
        sources = [dim % self.ndim for dim in dims]
        return Tensor(self.array, tuple(map(sources.index, self.order)))

    def with_rank(self, rank: int) -> "Tensor":
        """Adds leading axes of length 1, as broadcasting does."""
        return self.reshaped((1,) * (rank - self.ndim) + self.shape)

    def reshaped(self, shape: Sequence[int]) -> "Tensor":
        """PyTorch's reshape. Only axes that are merged have to be brought side by side."""
        if tuple(shape) == self.shape:
            return self
        if not math.prod(shape):
            return Tensor.of(self.array.reshape(shape))
        groups = sorted(_matching_groups(self.shape, shape), key=lambda group: self.axis(group[0][0]))
        before = [dim for old, _ in groups for dim in old]
        after = [dim for _, new in groups for dim in new]
        in_place = before == [dim for dim in self.order if dim in before]
        array = self.array if in_place else self.laid(_unit_axes(self.shape) + before)
        order = _unit_axes(shape) + after
        return Tensor(array.reshape([shape[dim] for dim in order]), tuple(order))


def channels_last(rank: int) -> tuple[int, ...]:
    """NHWC, for any number of spatial axes."""
    return (0, *range(2, rank), 1)


def aligned(values: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """Brings tensors to one rank and order, and returns their arrays and that order. Other values stay."""
    rank = max(value.ndim for value in values if isinstance(value, Tensor))
    ranked = [value.with_rank(rank) if isinstance(value, Tensor) else value for value in values]
    # The largest is not transposed. Among equals, an order other than PyTorch's was chosen for a reason.
    order = max(
        (value for value in ranked if isinstance(value, Tensor)),
        key=lambda tensor: (tensor.array.size, tensor.order != tuple(range(rank))),
    ).order
    return [value.laid(order) if isinstance(value, Tensor) else value for value in ranked], order


def _unit_axes(shape: Sequence[int]) -> list[int]:
    return [dim for dim, length in enumerate(shape) if length == 1]


def _matching_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, without axes of length 1."""
    ends = [[math.prod(shape[: dim + 1]) for dim in range(len(shape))] for shape in (old, new)]
    cuts = sorted(set(ends[0]) & set(ends[1]) | {1})

    def run(shape: Sequence[int], sizes: list[int], low: int, high: int) -> list[int]:
        return [dim for dim, size in enumerate(sizes) if low < size <= high and shape[dim] > 1]

    return [(run(old, ends[0], *cut), run(new, ends[1], *cut)) for cut in itertools.pairwise(cuts)]
