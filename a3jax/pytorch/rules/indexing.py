"""Operators that move elements about: views, slices, joins, padding and gathers."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.pytorch.layout import Tensor, aligned
from a3jax.pytorch.rules.table import elementwise, in_pytorchs_order, rule, rules

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@rule("alias", "clone", "_to_copy", "view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _same_elements(x: Tensor, *_: Any) -> Tensor:
    return x


rule("permute")(Tensor.permuted)


@rule("expand")
def _expand(x: Tensor, shape: Sequence[int], implicit: bool = False) -> Tensor:
    x = x.with_rank(len(shape))
    return x.holding(jnp.broadcast_to(x.array, [x.shape[d] if shape[d] < 0 else shape[d] for d in x.order]))


@rule("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.with_rank(len(repeats))
    return x.holding(jnp.tile(x.array, [repeats[dim] for dim in x.order]))


@rule("slice")
def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return x.holding(lax.slice_in_dim(x.array, start, max(start, end), step, x.axis(dim)))


@rule("select")
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    return _slice(x, dim, index, index + 1 or None)


@rule("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    place = (slice(None),) * x.axis(dim) + (slice(*slice(start, end, step).indices(x.shape[dim])),)
    return x.holding(jnp.asarray(x.array).at[place].set(source.laid(x.order).astype(x.array.dtype)))


@rule("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return _slice_scatter(x, source.reshaped(_select(x, dim, index).shape), dim, index, index + 1 or None)


@rule("split_with_sizes")
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    return [x.holding(part) for part in lax.split(x.array, sizes, x.axis(dim))]


@rule("cat")
def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    arrays, order = aligned([tensor for tensor in tensors if tensor.array.size] or tensors)
    return Tensor(jnp.concatenate(arrays, order.index(dim % len(order))), order)


@rule("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.holding(jnp.flip(x.array, [x.axis(dim) for dim in dims]))


@rule("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return Tensor.of(jnp.roll(x.plain, shifts[0]))
    return x.holding(jnp.roll(x.array, tuple(shifts), tuple(map(x.axis, dims))))


@rule("view_as_real")
def _as_pairs(x: Tensor) -> Tensor:
    return Tensor(jnp.stack([x.array.real, x.array.imag], -1), (*x.order, x.ndim))


@rule("view_as_complex")
def _from_pairs(x: Tensor) -> Tensor:
    x = x.with_last(-1)
    return Tensor(lax.complex(x.array[..., 0], x.array[..., 1]), x.order[:-1])


@rule("pad")
def _pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads as `F.pad` does: `amounts` run from the last axis backwards, and a negative one crops."""
    sides = np.zeros((x.ndim, 2), int)
    sides[::-1][: len(amounts) // 2] = np.reshape(amounts, (-1, 2))
    sides = sides[list(x.order)]

    def constant(array: Any, sides: np.ndarray) -> Any:
        return lax.pad(array, jnp.asarray(value or 0, array.dtype), [(a, b, 0) for a, b in sides.tolist()])

    def extend(array: Any) -> Any:
        return jnp.pad(array, sides.clip(min=0), _PAD_MODES[mode])

    if mode == "constant":
        return x.holding(constant(x.array, sides))
    if mode == "circular":
        return x.holding(extend(constant(x.array, sides.clip(max=0))))
    return x.holding(constant(extend(x.array), sides.clip(max=0)))


@rule("constant_pad_nd")
def _pad_with_constant(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    return _pad(x, amounts, "constant", value)


@rule("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.holding(jnp.take(x.array, index.array.reshape(-1), x.axis(dim)))


def _places(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, mask = indices
    if not any(skipped) and mask.array.dtype == bool and values.array.size == 1 and not accumulate:
        # As in x[x < 0] = 0, which JAX can't index by.
        mask = mask.reshaped(mask.shape + (1,) * (x.ndim - mask.ndim - len(skipped)))
        return elementwise(jnp.where)(mask, values.reshaped(()), x)
    places = jnp.asarray(x.plain).at[_places([index and index.plain for index in indices])]
    return Tensor.of(places.add(values.plain) if accumulate else places.set(values.plain))


def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    windows = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, dim), dim % x.ndim + 1, -1)


def _along(index: Any, dim: int) -> tuple[Any, ...]:
    """The places that `gather` reads and `scatter` writes."""
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


@rule("scatter.src", "scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    values = source.plain[tuple(map(slice, index.shape))] if isinstance(source, Tensor) else source
    return Tensor.of(jnp.asarray(x.plain).at[_along(index.plain, dim)].set(values))


_GATHERS = {
    "diagonal": jnp.diagonal,
    "unfold": _unfold,
    "embedding": lambda table, index, *_: jnp.take(table, index, 0),
    "gather": lambda x, dim, index, sparse_grad=False: jnp.asarray(x)[_along(index, dim)],
    "index.Tensor _unsafe_index": lambda x, indices: jnp.asarray(x)[_places(indices)],
}
rules(in_pytorchs_order, _GATHERS)
