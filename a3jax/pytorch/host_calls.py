"""`jax.pure_callback`, in a form that can't deadlock on a CPU.

JAX copies a callback's large arguments on the thread pool that may be running the callback. If no other
thread is free, as on one core, the callback waits for that copy for ever. XLA copies arrays of less than
100 KiB at once, so the arguments travel in pieces of that size.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PIECE_BYTES = 96 << 10


@dataclasses.dataclass(frozen=True)
class _Reassembling:
    """A callback that joins its arguments' pieces. It compares by value, so compiled code is reused."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]

    def __call__(self, *arguments: list[Any]) -> Any:
        pairs = zip(arguments, self.shapes, strict=True)
        return self.function(*(np.concatenate(pieces).reshape(shape) for pieces, shape in pairs))


def host_call(function: Callable[..., Any], result_types: Any, *arrays: jax.Array) -> Any:
    """Calls `function` on NumPy copies of the arrays, which it may keep or change."""
    callback = _Reassembling(function, tuple(array.shape for array in arrays))
    return jax.pure_callback(callback, result_types, *map(_pieces, arrays), vmap_method="sequential")


def _pieces(array: jax.Array) -> list[jax.Array]:
    if jax.default_backend() != "cpu":
        return [array.ravel()]
    length = _PIECE_BYTES // array.dtype.itemsize
    return jnp.split(array.ravel(), list(range(length, array.size, length)))
