"""Flax layers set up to compute what PyTorch's do."""

import math

import jax
from flax import nnx


def conv(
    inputs: int,
    outputs: int,
    size: int,
    *,
    stride: int = 1,
    padding: int = 0,
    bias: bool = True,
    rngs: nnx.Rngs,
) -> nnx.Conv:
    # Flax's default, "SAME", pads a strided convolution on one side only.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=padding, use_bias=bias, rngs=rngs)


def batch_norm(channels: int, *, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, epsilon=1e-5, momentum=0.9, rngs=rngs)


def flatten(x: jax.Array) -> jax.Array:
    """Flattens NHWC features in PyTorch's (C, H, W) order, which the next layer's weights expect."""
    return x.transpose(0, 3, 1, 2).reshape(len(x), math.prod(x.shape[1:]))


def identity(x: jax.Array) -> jax.Array:
    return x
