"""Winograd's F(4×4, 3×3): a 3×3 convolution with a quarter of the multiplications (Lavin and Gray, 2016).

The kernel's transform is four times its size, so this pays only for weights that are transformed once.
In float32 the result is off by about 1e-5 of its size.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.transforms.speed import frozen

LEAST_SIDE = 4

_POINTS = (0, 1, -1, 2, -2)


class _Transforms(NamedTuple):
    from_input: np.ndarray
    from_kernel: np.ndarray
    to_output: np.ndarray


@functools.cache
def _transforms(tile: int) -> _Transforms:
    """The Toom-Cook matrices for the first few points and infinity."""
    points = np.array(_POINTS[: tile + 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # These make the input's transform whole numbers.
    scales = np.append(np.prod(points[:, None] - points + np.eye(len(points)), axis=1), 1)[:, None]
    from_input = np.round(np.linalg.inv(powers(tile + 2)).T * scales)
    return _Transforms(from_input, (powers(3) / scales).astype(np.float32), powers(tile).T.astype(np.float32))


def convolve(images: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """NHWC images and an HWIO kernel, at stride 1."""
    _, *space, inputs = images.shape
    sizes = [size + sum(sides) - 2 for size, sides in zip(space, padding, strict=True)]
    # With one tile to an image, reading the kernel takes longer than using it. F(2×2)'s is smaller.
    tile = 2 if max(sizes) <= 4 else 4
    whole = [(low, high + -size % tile, 0) for size, (low, high) in zip(sizes, padding, strict=True)]
    padded = lax.pad(lax.optimization_barrier(images), jnp.float32(0), [(0, 0, 0), *whole, (0, 0, 0)])
    patches = _transform_input(_transform_input(padded, tile), tile)
    products = patches.reshape((tile + 2) ** 2, -1, inputs) @ _transform_kernel(kernel, tile)
    result = _transform_output(products.reshape(*patches.shape[:-1], -1), tile)
    return result[:, : sizes[0], : sizes[1]]


def _transform_input(array: jax.Array, tile: int) -> jax.Array:
    """Cuts the third axis into overlapping patches, and puts their transforms on a new first axis."""
    span = array.shape[2] - tile - 1
    parts = [lax.slice_in_dim(array, at, at + span, tile, axis=2) for at in range(tile + 2)]
    return _combine(_transforms(tile).from_input, parts)


def _transform_output(products: jax.Array, tile: int) -> jax.Array:
    """From (patch, patch, N, tile row, tile column, C) to NHWC."""
    (count, rows, columns), matrix = products.shape[2:5], _transforms(tile).to_output
    half = lax.optimization_barrier(_combine(matrix, list(products))).transpose(1, 2, 3, 0, 4, 5)
    terms = [part[..., None, :] * weights[:, None] for part, weights in zip(half, matrix.T, strict=True)]
    # Fused into the layers that read it, this sum can lose its vectorisation.
    result = lax.optimization_barrier(functools.reduce(jnp.add, terms))
    return result.reshape(count, tile * rows, tile * columns, -1)


def _combine(matrix: np.ndarray, parts: list[jax.Array]) -> jax.Array:
    """A small, sparse matrix product as sums, which is twice as fast as XLA's."""
    terms = ([float(a) * part for a, part in zip(row, parts, strict=True) if a] for row in matrix)
    return jnp.stack([functools.reduce(jnp.add, row) for row in terms])


@frozen.once
def _transform_kernel(kernel: jax.Array, tile: int) -> jax.Array:
    matrix = _transforms(tile).from_kernel
    return jnp.tensordot(np.kron(matrix, matrix), kernel.reshape(9, *kernel.shape[2:]), 1)
