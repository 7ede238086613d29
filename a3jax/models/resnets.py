"""Residual networks. Their variants differ in ways that no tensor's shape shows."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import relu

from a3jax.models.layers import Chain, Layer, average, batch_norm, conv, flatten, identity, plain_conv

Block = Callable[[int, int, int, nnx.Rngs], nnx.Module]  # from the inputs, the outputs and the stride

_pool = partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))


def _stages(
    block: Block, inputs: int, widths: Sequence[int], depths: Sequence[int], stride: int, rngs: nnx.Rngs
) -> nnx.Sequential:
    """Builds a ResNet's stages. The first has this `stride`, and every later one halves the image."""
    stages = []
    for outputs, depth in zip(widths, depths, strict=True):
        later = (block(outputs, outputs, 1, rngs) for _ in range(depth - 1))
        stages.append(nnx.Sequential(block(inputs, outputs, stride, rngs), *later))
        inputs, stride = outputs, 2
    return nnx.Sequential(*stages)


def resnet(
    rngs: nnx.Rngs,
    classes: int,
    *,
    block: Block,
    widths: Sequence[int],
    depths: Sequence[int],
    stem: int = 64,
    large: bool = False,
    pool: bool = False,
) -> Chain:
    """A ResNet, named as in torchvision. A `large` one has a strided 7x7 stem, then a pool or a stride."""
    return Chain(
        conv1=plain_conv(3, stem, 7, 2, rngs=rngs) if large else plain_conv(3, stem, 3, rngs=rngs),
        bn1=batch_norm(stem, rngs=rngs),
        relu=relu,
        pool=_pool if pool else identity,
        stages=_stages(block, stem, widths, depths, 2 if large and not pool else 1, rngs),
        average=average,
        fc=nnx.Linear(widths[-1], classes, rngs=rngs),
    )


class _Residual(Chain):
    """Adds a shortcut to what its layers give, and activates the sum."""

    def __init__(self, downsample: Layer, activation: Layer = relu, **layers: Layer) -> None:
        super().__init__(**layers)
        self.downsample, self.activation = downsample, activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activation(super().__call__(x) + self.downsample(x))


def _shortcut(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> Layer:
    if inputs == outputs and stride == 1:
        return identity
    return nnx.Sequential(plain_conv(inputs, outputs, 1, stride, rngs=rngs), batch_norm(outputs, rngs=rngs))


def _two_convs(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> tuple[Layer, Layer, Layer, Layer]:
    """The convolutions of a basic block, each followed by its batch norm."""
    first = plain_conv(inputs, outputs, 3, stride, rngs=rngs), batch_norm(outputs, rngs=rngs)
    return *first, plain_conv(outputs, outputs, 3, rngs=rngs), batch_norm(outputs, rngs=rngs)


def basic_block(inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> nnx.Module:
    conv1, bn1, conv2, bn2 = _two_convs(inputs, outputs, stride, rngs)
    shortcut = _shortcut(inputs, outputs, stride, rngs)
    return _Residual(shortcut, conv1=conv1, bn1=bn1, relu=relu, conv2=conv2, bn2=bn2)


def bottleneck(
    inputs: int,
    outputs: int,
    stride: int,
    rngs: nnx.Rngs,
    narrowing: int = 4,
    groups: int = 1,
    robust: bool = False,
) -> nnx.Module:
    """A bottleneck block. `robust` gives Peng et al.'s (2023): SiLU, squeeze and excitation, and no bn1."""
    inner, activation = outputs // narrowing, jax.nn.silu if robust else relu
    return _Residual(
        _shortcut(inputs, outputs, stride, rngs),
        activation,
        conv1=plain_conv(inputs, inner, 1, rngs=rngs),
        bn1=identity if robust else batch_norm(inner, rngs=rngs),
        activation1=activation,
        conv2=plain_conv(inner, inner, 3, stride, feature_group_count=groups, rngs=rngs),
        bn2=batch_norm(inner, rngs=rngs),
        activation2=activation,
        se=_SqueezeExcitation(inner, inputs // 4, rngs) if robust else identity,
        conv3=plain_conv(inner, outputs, 1, rngs=rngs),
        bn3=batch_norm(outputs, rngs=rngs),
    )


class PreActBottleneck(nnx.Module):
    """The pre-activation bottleneck block of Chen et al. (2020)."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        inner = outputs // 4
        self.bn0, self.conv1 = batch_norm(inputs, rngs=rngs), plain_conv(inputs, inner, 1, rngs=rngs)
        self.bn1, self.conv2 = batch_norm(inner, rngs=rngs), plain_conv(inner, inner, 3, stride, rngs=rngs)
        self.bn2, self.conv3 = batch_norm(inner, rngs=rngs), plain_conv(inner, outputs, 1, rngs=rngs)
        self.downsample = _shortcut(inputs, outputs, stride, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        activated = relu(self.bn0(x))
        residual = self.conv3(relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(activated)))))))
        return residual + (x if self.downsample is identity else self.downsample(activated))


class _SqueezeExcitation(nnx.Module):
    def __init__(self, channels: int, squeezed: int, rngs: nnx.Rngs) -> None:
        self.fc1 = conv(channels, squeezed, 1, rngs=rngs)
        self.fc2 = conv(squeezed, channels, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.nn.sigmoid(self.fc2(relu(self.fc1(x.mean(axis=(1, 2), keepdims=True)))))


def resnet20(rngs: nnx.Rngs, classes: int = 10) -> Chain:
    """The CIFAR-10 network of He et al. (2016), whose shortcuts have no weights."""
    stem = {"conv_1_3x3": plain_conv(3, 16, 3, rngs=rngs), "bn_1": batch_norm(16, rngs=rngs)}
    stages = _stages(_PaddingBlock, 16, (16, 32, 64), (3, 3, 3), 1, rngs).layers
    numbered = {f"stage_{number}": stage for number, stage in enumerate(stages, 1)}
    head = nnx.Linear(64, classes, rngs=rngs)
    return Chain(**stem, relu=relu, **numbered, average=average, classifier=head)


class _PaddingBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv_a, self.bn_a, self.conv_b, self.bn_b = _two_convs(inputs, outputs, stride, rngs)
        self.new_channels = outputs - inputs

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = self.bn_b(self.conv_b(relu(self.bn_a(self.conv_a(x)))))
        if self.new_channels:
            x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, 2, 2, 1))
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, self.new_channels)))
        return relu(x + residual)


def resnet3b2(rngs: nnx.Rngs, classes: int = 10) -> nnx.Sequential:
    """A strided stem, three blocks that each halve the image, and two dense layers."""
    stem = plain_conv(3, 16, 3, 2, rngs=rngs), batch_norm(16, rngs=rngs), relu
    blocks = (nnx.Sequential(_ProjectionBlock(width, 2 * width, rngs), relu) for width in (16, 32, 64))
    head = flatten, nnx.Linear(512, 100, rngs=rngs), relu, nnx.Linear(100, classes, rngs=rngs)
    return nnx.Sequential(*stem, *blocks, *head)


class _ProjectionBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        projection = plain_conv(inputs, outputs, 1, 2, rngs=rngs), batch_norm(outputs, rngs=rngs)
        self.path_a = nnx.Sequential(identity, *projection)  # The checkpoint numbers these layers from 1.
        conv1, bn1, conv2, bn2 = _two_convs(inputs, outputs, 2, rngs)
        self.path_b = nnx.Sequential(conv1, bn1, relu, conv2, bn2)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.path_a(x) + self.path_b(x)


@dataclasses.dataclass(frozen=True)
class BlockStyle:
    """How the blocks of a pre-activation network are made."""

    activation: Layer | None = relu  # None for a learned one
    pad_end: bool = False  # A strided 3x3 convolution pads only the bottom and the right, as Haiku's does.
    raw_shortcut: bool = False  # A projection takes the block's input, and not its activation.
    shortcut_size: int = 1
    squeeze: bool = False  # whether it has squeeze and excitation
    # As in Diffenderfer et al. (2021): batch norms have no scale or bias, one follows each projection,
    # and even an identity shortcut takes the activation.
    binary: bool = False


class PreActResNet(nnx.Module):
    """A pre-activation network, which may be a wide one."""

    def __init__(
        self,
        rngs: nnx.Rngs,
        classes: int,
        *,
        stem: int,
        widths: Sequence[int],
        depths: Sequence[int],
        style: BlockStyle = BlockStyle(),
        last_norm: bool = True,
        head: Callable[..., Layer] = nnx.Linear,
    ) -> None:
        self.activation = style.activation or _ShiftedSiLU()
        self.conv1 = plain_conv(3, stem, 3, rngs=rngs)
        self.stages = _stages(partial(_PreActBlock, style), stem, widths, depths, 1, rngs)
        self.bn1 = batch_norm(widths[-1], affine=not style.binary, rngs=rngs) if last_norm else None
        self.fc = head(widths[-1], classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv1(x)
        for stage in self.stages.layers:
            for block in cast(nnx.Sequential, stage).layers:
                x = block(x, self.activation)
        if self.bn1 is not None:
            x = self.activation(self.bn1(x))
        return self.fc(average(x))


class _PreActBlock(nnx.Module):
    def __init__(self, style: BlockStyle, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        def entering(size: int) -> nnx.Conv:
            padding = "SAME" if style.pad_end else size // 2
            return conv(inputs, outputs, size, stride, padding, use_bias=False, rngs=rngs)

        norm = partial(batch_norm, affine=not style.binary, rngs=rngs)
        projects = inputs != outputs or stride != 1
        self.bn1, self.conv1 = norm(inputs), entering(3)
        self.bn2, self.conv2 = norm(outputs), plain_conv(outputs, outputs, 3, rngs=rngs)
        self.se = _SqueezeExcitation(outputs, outputs // 4, rngs) if style.squeeze else identity
        self.shortcut = entering(style.shortcut_size) if projects else identity
        self.shortcut_norm = norm(outputs) if projects and style.binary else identity
        self.activated_shortcut = style.binary or (projects and not style.raw_shortcut)

    def __call__(self, x: jax.Array, activation: Layer) -> jax.Array:
        activated = activation(self.bn1(x))
        residual = self.se(self.conv2(activation(self.bn2(self.conv1(activated)))))
        return residual + self.shortcut_norm(self.shortcut(activated if self.activated_shortcut else x))


class _ShiftedSiLU(nnx.Module):
    """The activation of Dai et al. (2021), with one pair of parameters for the whole network."""

    def __init__(self) -> None:
        self.alpha = nnx.Param(jnp.ones(1))
        self.beta = nnx.Param(jnp.zeros(1))

    def __call__(self, x: jax.Array) -> jax.Array:
        alpha, beta = jnp.abs(self.alpha[...]), jnp.abs(self.beta[...])
        return x * (jax.nn.sigmoid(alpha * x) - beta) / (1 - beta)
