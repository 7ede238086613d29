"""Flax layers set up to compute what PyTorch's do.

Saved runs know a model by a hash of its program and of its weights, which are in the order of the layers'
names. So renaming a layer, or swapping the terms of a sum, makes another model of it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

Layer = Callable[[jax.Array], jax.Array]


class Chain(nnx.Module):
    """Applies its layers in turn. Each keyword names its layer, as a checkpoint does."""

    def __init__(self, **layers: Layer) -> None:
        self.order = tuple(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, x: jax.Array) -> jax.Array:
        for name in self.order:
            x = getattr(self, name)(x)
        return x


def conv(
    inputs: int, outputs: int, size: int, stride: int = 1, padding: int | str = 0, **rest: Any
) -> nnx.Conv:
    # Flax's default, "SAME", pads a strided convolution on one side only.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=padding, **rest)


def plain_conv(inputs: int, outputs: int, size: int, stride: int = 1, **rest: Any) -> nnx.Conv:
    """A convolution as residual networks have it: no bias, and padded evenly."""
    return conv(inputs, outputs, size, stride, size // 2, use_bias=False, **rest)


def batch_norm(channels: int, *, affine: bool = True, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, epsilon=1e-5, momentum=0.9, use_scale=affine, use_bias=affine, rngs=rngs)


def layer_norm(channels: int, epsilon: float = 1e-6, *, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance loses its digits where the mean is large, as it is in trained transformers.
    return nnx.LayerNorm(channels, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def mlp(width: int, rngs: nnx.Rngs) -> Chain:
    wide = 4 * width
    return Chain(fc1=nnx.Linear(width, wide, rngs=rngs), act=gelu, fc2=nnx.Linear(wide, width, rngs=rngs))


def conv_stem(widths: tuple[int, ...], strides: tuple[int, ...], rngs: nnx.Rngs) -> list[Layer]:
    """The convolutional stem that Singh et al. (2023) put in place of a patch embedding."""
    layers: list[Layer] = []
    for inputs, outputs, stride in zip((3, *widths), widths, strides, strict=False):
        layers += conv(inputs, outputs, 3, stride, 1, rngs=rngs), layer_norm(outputs, rngs=rngs), gelu
    return layers


def gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


def unit_length(x: jax.Array, axis: int) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(axis, keepdims=True) + 1e-24)


def flatten(x: jax.Array) -> jax.Array:
    """Flattens NHWC features in PyTorch's (C, H, W) order, which the next layer's weights expect."""
    return x.transpose(0, 3, 1, 2).reshape(len(x), math.prod(x.shape[1:]))


def average(x: jax.Array) -> jax.Array:
    return x.mean(axis=(1, 2))


def identity(x: jax.Array) -> jax.Array:
    return x


class CosineHead(nnx.Linear):
    """Pang et al. (2020) score each class by the cosine between its weights and the features."""

    def __init__(self, features: int, classes: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(features, classes, use_bias=False, rngs=rngs)

    def __call__(self, inputs: jax.Array, out_sharding: None = None) -> jax.Array:
        return unit_length(inputs, 1) @ unit_length(self.kernel[...], 0)


class ConvHead(nnx.Module):
    """A linear layer without a bias, stored as a 1x1 convolution."""

    def __init__(self, features: int, classes: int, *, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (classes, features, 1, 1)) / features**0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight[:, :, 0, 0].T
