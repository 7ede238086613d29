"""Plain convolutional networks, and ConvNeXt. The layers' names and positions follow the checkpoints."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import relu

from a3jax.models.layers import Chain, Layer, average, conv, conv_stem, flatten, identity, layer_norm, mlp

_pool = partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
_overlapping_pool = partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2))


def two_conv_net(
    rngs: nnx.Rngs, classes: int = 10, *, channels: Sequence[int], kernel: int, dense: tuple[int, int]
) -> nnx.Sequential:
    """Two convolutions that halve the image, then two dense layers."""
    halving = partial(conv, size=kernel, stride=2, padding=(kernel - 1) // 2, rngs=rngs)
    features = halving(channels[0], channels[1]), relu, halving(channels[1], channels[2]), relu, flatten
    head = nnx.Linear(*dense, rngs=rngs), relu, nnx.Linear(dense[1], classes, rngs=rngs)
    return nnx.Sequential(*features, *head)


def trades_small_cnn(rngs: nnx.Rngs, classes: int = 10) -> Chain:
    """The MNIST network of TRADES (Zhang et al. 2019)."""
    convolution, linear = partial(conv, size=3, rngs=rngs), partial(nnx.Linear, rngs=rngs)
    first: dict[str, Layer] = {"conv1": convolution(1, 32), "relu1": relu, "conv2": convolution(32, 32)}
    second: dict[str, Layer] = {"conv3": convolution(32, 64), "relu3": relu, "conv4": convolution(64, 64)}
    features = Chain(**first, relu2=relu, pool1=_pool, **second, relu4=relu, pool2=_pool)
    head = Chain(fc1=linear(1024, 200), act1=relu, fc2=linear(200, 200), act2=relu, fc3=linear(200, classes))
    return Chain(feature_extractor=features, flatten=flatten, classifier=head)


def alexnet(rngs: nnx.Rngs, classes: int) -> Chain:
    """torchvision's AlexNet. Its dropout layers are identities here."""
    features = nnx.Sequential(
        *(conv(3, 64, 11, stride=4, padding=2, rngs=rngs), relu, _overlapping_pool),
        *(conv(64, 192, 5, padding=2, rngs=rngs), relu, _overlapping_pool),
        *(conv(192, 384, 3, padding=1, rngs=rngs), relu),
        *(conv(384, 256, 3, padding=1, rngs=rngs), relu),
        *(conv(256, 256, 3, padding=1, rngs=rngs), relu, _overlapping_pool),
    )
    classifier = nnx.Sequential(
        *(identity, nnx.Linear(9216, 4096, rngs=rngs), relu),
        *(identity, nnx.Linear(4096, 4096, rngs=rngs), relu),
        nnx.Linear(4096, classes, rngs=rngs),
    )
    return Chain(features=features, flatten=flatten, classifier=classifier)


def convnext(
    rngs: nnx.Rngs, classes: int, *, width: int, depths: Sequence[int], stem: tuple[int, ...] = ()
) -> Chain:
    """ConvNeXt (Liu et al. 2022). `stem` holds the widths of a convolutional stem, in place of patches."""
    patches = [] if stem else [conv(3, width, 4, stride=4, rngs=rngs), layer_norm(width, rngs=rngs)]
    stages = (_convnext_stage(width * 2**index, depth, index > 0, rngs) for index, depth in enumerate(depths))
    return Chain(
        stem=nnx.Sequential(*patches, *conv_stem(stem, (2, 2, 1), rngs)),
        stages=nnx.Sequential(*stages),
        average=average,
        norm=layer_norm(8 * width, rngs=rngs),
        fc=nnx.Linear(8 * width, classes, rngs=rngs),
    )


def _convnext_stage(width: int, depth: int, halves: bool, rngs: nnx.Rngs) -> Chain:
    halving = [layer_norm(width // 2, rngs=rngs), conv(width // 2, width, 2, 2, rngs=rngs)] if halves else []
    blocks = (_ConvNeXtBlock(width, rngs) for _ in range(depth))
    return Chain(downsample=nnx.Sequential(*halving), blocks=nnx.Sequential(*blocks))


class _ConvNeXtBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv_dw = conv(width, width, 7, padding=3, feature_group_count=width, rngs=rngs)
        self.norm = layer_norm(width, rngs=rngs)
        self.mlp = mlp(width, rngs)
        self.gamma = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.gamma[...] * self.mlp(self.norm(self.conv_dw(x)))
