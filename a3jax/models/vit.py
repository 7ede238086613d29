"""Vision transformers: ViT, Swin and XCiT, under timm's names for the layers."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from a3jax.models import layers
from a3jax.models.layers import Chain, Layer, batch_norm, conv, gelu, layer_norm, mlp, unit_length

Grid = TypeVar("Grid", jax.Array, np.ndarray)

_VIT_TOKENS, _VIT_HEAD_WIDTH = 14 * 14 + 1, 64
_SWIN_FIRST_SIDE, _SWIN_HEAD_WIDTH = 56, 32
_SWIN_MASKED = -100  # The networks were trained with this, and not with minus infinity.
_XCIT_FREQUENCIES = 16


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, heads: int, bias: jax.Array | float = 0
) -> jax.Array:
    """Multi-head attention on (..., tokens, channels). `bias` is added to (..., heads, tokens, tokens)."""
    q, k, v = (x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads) for x in (query, key, value))
    scores = jnp.einsum("...qhc,...khc->...hqk", q * q.shape[-1] ** -0.5, k) + bias
    return jnp.einsum("...hqk,...khc->...qhc", jax.nn.softmax(scores), v).reshape(query.shape)


def _with_class_token(token: jax.Array, grid: jax.Array) -> jax.Array:
    count, height, width, channels = grid.shape
    tokens = grid.reshape(count, height * width, channels)
    return jnp.concatenate([jnp.broadcast_to(token, (count, 1, channels)), tokens], axis=1)


class _Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.biased(x, 0)

    def biased(self, x: jax.Array, bias: jax.Array | float) -> jax.Array:
        query, key, value = jnp.split(self.qkv(x), 3, axis=-1)
        return self.proj(attend(query, key, value, self.heads, bias))


class _Block(nnx.Module):
    def __init__(self, width: int, attention: Layer, epsilon: float, rngs: nnx.Rngs) -> None:
        self.norm1, self.attn = layer_norm(width, epsilon, rngs=rngs), attention
        self.norm2, self.mlp = layer_norm(width, epsilon, rngs=rngs), mlp(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nnx.Module):
    """ViT (Dosovitskiy et al. 2021). `stem` holds the widths of a convolutional stem, in place of patches."""

    def __init__(
        self, rngs: nnx.Rngs, classes: int, *, width: int, depths: Sequence[int], stem: tuple[int, ...] = ()
    ) -> None:
        (depth,) = depths
        self.stem = (
            nnx.Sequential(*layers.conv_stem(stem, (2, 2, 2, 2), rngs), conv(stem[-1], width, 1, rngs=rngs))
            if stem
            else conv(3, width, 16, stride=16, rngs=rngs)
        )
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.pos_embed = nnx.Param(jnp.zeros((1, _VIT_TOKENS, width)))
        attentions = (_Attention(width, width // _VIT_HEAD_WIDTH, rngs) for _ in range(depth))
        self.blocks = nnx.Sequential(*(_Block(width, each, 1e-6, rngs) for each in attentions))
        self.norm = layer_norm(width, rngs=rngs)
        self.fc = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.blocks(_with_class_token(self.cls_token[...], self.stem(x)) + self.pos_embed[...])
        return self.fc(self.norm(x[:, 0]))


def swin(
    rngs: nnx.Rngs, classes: int, *, width: int, depths: Sequence[int], window: int = 7, epsilon: float = 1e-5
) -> Chain:
    """Swin (Liu et al. 2021). Each stage after the first halves the image and doubles the width."""

    def stage(index: int, depth: int) -> Chain:
        wide, side = width * 2**index, _SWIN_FIRST_SIDE // 2**index
        shift = window // 2 if side > window else 0
        attentions = (_WindowAttention(wide, min(window, side), i % 2 * shift, rngs) for i in range(depth))
        blocks = nnx.Sequential(*(_Block(wide, attention, epsilon, rngs) for attention in attentions))
        if index == 0:
            return Chain(blocks=blocks)
        reduction = nnx.Linear(2 * wide, wide, use_bias=False, rngs=rngs)
        merging = Chain(
            merge=_merge_patches, norm=layer_norm(2 * wide, epsilon, rngs=rngs), reduction=reduction
        )
        return Chain(downsample=merging, blocks=blocks)

    return Chain(
        stem=nnx.Sequential(conv(3, width, 4, stride=4, rngs=rngs), layer_norm(width, epsilon, rngs=rngs)),
        stages=nnx.Sequential(*(stage(index, depth) for index, depth in enumerate(depths))),
        norm=layer_norm(8 * width, epsilon, rngs=rngs),
        average=layers.average,
        fc=nnx.Linear(8 * width, classes, rngs=rngs),
    )


def _merge_patches(x: jax.Array) -> jax.Array:
    """Joins each 2x2 patch into one token, reading it column by column."""
    count, side, _, channels = x.shape
    patches = x.reshape(count, side // 2, 2, side // 2, 2, channels).transpose(0, 1, 3, 4, 2, 5)
    return patches.reshape(count, side // 2, side // 2, 4 * channels)


class _WindowAttention(_Attention):
    def __init__(self, width: int, window: int, shift: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, width // _SWIN_HEAD_WIDTH, rngs)
        self.window, self.shift = window, shift
        self.relative_position_bias_table = nnx.Param(jnp.zeros(((2 * window - 1) ** 2, self.heads)))

    def __call__(self, x: jax.Array) -> jax.Array:
        count, side, _, channels = x.shape
        window, shift, across = self.window, self.shift, side // self.window
        offsets = np.indices((window, window)).reshape(2, -1)
        rows, columns = offsets[:, :, None] - offsets[:, None, :] + window - 1
        bias = self.relative_position_bias_table[...].T[:, rows * (2 * window - 1) + columns]
        if shift:
            # What wraps around the edge must not see its new neighbours.
            wrapped = np.arange(side) >= side - shift
            regions = _windows((2 * wrapped[:, None] + wrapped)[None, :, :, None], window)[0]
            bias += _SWIN_MASKED * (regions != regions.transpose(0, 2, 1))[:, None].astype(bias.dtype)
            x = jnp.roll(x, (-shift, -shift), (1, 2))
        mixed = self.biased(_windows(x, window), bias)
        x = mixed.reshape(count, across, across, window, window, channels).swapaxes(2, 3).reshape(x.shape)
        return jnp.roll(x, (shift, shift), (1, 2)) if shift else x


def _windows(x: Grid, window: int) -> Grid:
    """Cuts a grid shaped (N, side, side, C) into windows, shaped (N, windows, tokens, C)."""
    count, side, _, channels = x.shape
    across = side // window
    tiles = x.reshape(count, across, window, across, window, channels).swapaxes(2, 3)
    return tiles.reshape(count, across**2, window**2, channels)


class XCiT(nnx.Module):
    """The cross-covariance transformer (El-Nouby et al. 2021). `stride` is for its first two convolutions."""

    def __init__(
        self, rngs: nnx.Rngs, classes: int, *, width: int, heads: int, depths: Sequence[int], stride: int
    ) -> None:
        (depth,) = depths
        widths, strides = (3, width // 8, width // 4, width // 2, width), (stride, stride, 2, 2)
        stem: list[Layer] = []
        for inputs, outputs, step in zip(widths, widths[1:], strides, strict=False):
            convolution = layers.plain_conv(inputs, outputs, 3, step, rngs=rngs)
            stem += nnx.Sequential(convolution, batch_norm(outputs, rngs=rngs)), gelu
        self.stem = nnx.Sequential(*stem[:-1])
        self.token_projection = conv(4 * _XCIT_FREQUENCIES, width, 1, rngs=rngs)
        self.blocks = nnx.Sequential(*(_XCiTBlock(width, heads, rngs) for _ in range(depth)))
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        self.cls_attn_blocks = nnx.Sequential(*(_ClassBlock(width, heads, rngs) for _ in range(2)))
        self.norm = layer_norm(width, rngs=rngs)
        self.fc = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.stem(x)
        x = self.blocks(x + self.token_projection(jnp.asarray(_position_code(*x.shape[1:3]), x.dtype)))
        return self.fc(self.norm(self.cls_attn_blocks(_with_class_token(self.cls_token[...], x))[:, 0]))


def _position_code(height: int, width: int) -> np.ndarray:
    """XCiT's positional encoding: alternating sines and cosines of the row, and then of the column."""
    turns = (np.indices((height, width)).transpose(1, 2, 0) + 1) / (np.array([height, width]) + 1e-6)
    angles = 2 * np.pi * turns[..., None] / 10_000 ** (np.arange(_XCIT_FREQUENCIES) / _XCIT_FREQUENCIES)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(1, height, width, -1)


class _XCiTBlock(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2, self.norm3 = (layer_norm(width, rngs=rngs) for _ in range(3))
        self.gamma1, self.gamma2, self.gamma3 = (nnx.Param(jnp.ones(width)) for _ in range(3))
        self.attn = _ChannelAttention(width, heads, rngs)
        depthwise = partial(conv, width, width, 3, padding=1, feature_group_count=width, rngs=rngs)
        self.local_mp = Chain(conv1=depthwise(), act=gelu, bn=batch_norm(width, rngs=rngs), conv2=depthwise())
        self.mlp = mlp(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.gamma1[...] * self.attn(self.norm1(x))
        x = x + self.gamma3[...] * self.local_mp(self.norm3(x))
        return x + self.gamma2[...] * self.mlp(self.norm2(x))


class _ChannelAttention(_Attention):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        super().__init__(width, heads, rngs)
        self.temperature = nnx.Param(jnp.ones((heads, 1, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        count, height, width, channels = x.shape
        shape = (count, height * width, self.heads, channels // self.heads)
        query, key, value = (part.reshape(shape) for part in jnp.split(self.qkv(x), 3, axis=-1))
        cosines = jnp.einsum("nthq,nthk->nhqk", unit_length(query, 1), unit_length(key, 1))
        weights = jax.nn.softmax(cosines * self.temperature[...])
        return self.proj(jnp.einsum("nhqk,nthk->nthq", weights, value).reshape(x.shape))


class _ClassBlock(nnx.Module):
    """A block in which only the class token attends. The others are added to themselves, as in training."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (layer_norm(width, rngs=rngs) for _ in range(2))
        self.gamma1, self.gamma2 = (nnx.Param(jnp.ones(width)) for _ in range(2))
        self.attn = _ClassAttention(width, heads, rngs)
        self.mlp = mlp(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.norm1(x)
        x = self.norm2(x + self.gamma1[...] * jnp.concatenate([self.attn(normed), normed[:, 1:]], axis=1))
        return x + jnp.concatenate([self.gamma2[...] * self.mlp(x[:, :1]), x[:, 1:]], axis=1)


class _ClassAttention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.q, self.k, self.v, self.proj = (nnx.Linear(width, width, rngs=rngs) for _ in range(4))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.proj(attend(self.q(x[:, :1]), self.k(x), self.v(x), self.heads))
