"""The networks that a3jax knows by name.

`ARCHITECTURES` has the small reference networks, each with the normalisation that it was trained with.
`FAMILIES` has the zoo's networks, which take the number of classes from the checkpoint.
"""

import dataclasses
import difflib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from a3jax.core.errors import InputError
from a3jax.models import convnets, layouts, resnets, vit
from a3jax.models.layers import ConvHead, CosineHead, Layer, identity
from a3jax.models.normalisation import NORMALISATIONS, Normalisation, parse_normalisation
from a3jax.models.resnets import BlockStyle, basic_block, bottleneck

_NAME = re.compile(r"([^+@]*)(?:\+([^@]*))?(?:@([^+]*))?")
_DEPTH_AND_WIDTH = re.compile(r"(?<=wrn-)([0-9]{1,9})-([0-9]{1,9})")
_MAX_DEPTH, _MAX_WIDTH, _MAX_SIDE = 1000, 100, 4096


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights.

    Attributes:
        build: Makes the network from `nnx.Rngs` and the number of classes.
        input_shape: One image's (H, W, C).
        normalisation: What is applied to the images first. None means the checkpoint's constants.
        usual: The name of the normalisation to assume if the checkpoint has no constants.
        layout: How checkpoints name the network's tensors.
        any_size: Whether the network also takes images of another side.
    """

    build: Callable[..., nnx.Module]
    input_shape: tuple[int, int, int]
    normalisation: Layer | None = identity
    usual: str | None = None
    layout: layouts.Layout = layouts.AS_NAMED
    any_size: bool = False


_MNIST, _CIFAR = (28, 28, 1), (32, 32, 3)
_WONG_KOLTER = partial(convnets.two_conv_net, channels=(1, 16, 32), kernel=4, dense=(1568, 100))
_MADRY = partial(convnets.two_conv_net, channels=(1, 4, 8), kernel=5, dense=(392, 128))
_CNN_A = partial(convnets.two_conv_net, channels=(3, 16, 32), kernel=4, dense=(2048, 100))
_CNN_A_CONSTANTS = Normalisation((0.4914, 0.4824, 0.4467), (0.2471, 0.2435, 0.2616))
ARCHITECTURES = {
    "trades_small_cnn": Architecture(convnets.trades_small_cnn, _MNIST),
    "mnist_wk17a": Architecture(_WONG_KOLTER, _MNIST),
    "mnist_madry_tiny": Architecture(_MADRY, _MNIST),
    "cifar10_cnn_a_adv": Architecture(_CNN_A, _CIFAR, _CNN_A_CONSTANTS),
    "cifar10_resnet3b2_bn": Architecture(resnets.resnet3b2, _CIFAR, NORMALISATIONS["cifar10"]),
    "cifar10_resnet20_pgd_at": Architecture(resnets.resnet20, _CIFAR),
    "mnist_trades": Architecture(convnets.trades_small_cnn, _MNIST),
}


def _family(
    network: Callable[..., nnx.Module], layout: layouts.Layout, side: int, usual: str, **settings: Any
) -> Architecture:
    """An architecture for square RGB images, which takes its normalisation from the checkpoint."""
    any_size = network not in (convnets.alexnet, vit.swin, vit.ViT)
    return Architecture(partial(network, **settings), (side, side, 3), None, usual, layout, any_size)


def _resnet(layout: layouts.Layout, side: int, usual: str, depth: int, **changes: Any) -> Architecture:
    """The ResNet of this depth, with any changes to its settings."""
    block, widths = (basic_block, _NARROW) if depth < 50 else (bottleneck, _BROAD)
    settings = {"block": block, "widths": widths, "depths": _DEPTHS[depth], "large": side == 224}
    return _family(resnets.resnet, layout, side, usual, **settings | changes)


def _preact(layout: layouts.Layout, usual: str = "none", **changes: Any) -> Architecture:
    """PreActResNet-18, with any changes to its settings."""
    settings = {"stem": 64, "widths": _NARROW, "depths": _DEPTHS[18]}
    return _family(resnets.PreActResNet, layout, 32, usual, **settings | changes)


_NARROW, _BROAD = (64, 128, 256, 512), (256, 512, 1024, 2048)
_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_SILU, _DEEPMIND = BlockStyle(jax.nn.silu), BlockStyle(jax.nn.silu, pad_end=True)
_DEEPMIND_PREACT = dataclasses.replace(_DEEPMIND, raw_shortcut=True, shortcut_size=3)
_ROBUST_ARCH = dataclasses.replace(_DEEPMIND, squeeze=True)
_RESNEXT = {"block": partial(bottleneck, narrowing=2, groups=4), "widths": _BROAD[:3], "depths": (3, 3, 3)}
_RA_RESNET = {"block": partial(bottleneck, groups=2, robust=True), "widths": (512, 1024, 2016, 4032)}
# For each size: the width, then the third stage's depth and the convolutional stem, or the heads.
_CONVNEXTS = {"t": (96, 9, (48, 96)), "s": (96, 27, (48, 96)), "b": (128, 27, (64, 96, 128))}
_CONVNEXTS["l"] = (192, 27, (96, 144, 192))
_XCITS = {"s12": (384, 8), "m12": (512, 8), "l12": (768, 16)}
_VITS = {"s": 384, "b": 768}

_torchvision = partial(_resnet, layouts.TORCHVISION, 224, "imagenet", pool=True)
_cifar_resnet = partial(_resnet, layouts.CIFAR_RESNET, 32, "none")
_swin = partial(_family, vit.swin, layouts.SWIN, 224, depths=(2, 2, 18, 2))

FAMILIES: dict[str, Architecture] = {
    "wrn-34-r": _preact(layouts.WRN_R, stem=16, widths=(320, 640, 512), depths=(5, 5, 5)),
    "wrn-a4": _preact(
        layouts.WRN_A4, "cifar10", stem=16, widths=(160, 448, 384), depths=(27, 28, 13), style=_SILU
    ),
    "ra-wrn-70-16": _preact(
        layouts.DM_WRN, "cifar10", stem=96, widths=(216, 432, 864), depths=(30, 31, 10), style=_ROBUST_ARCH
    ),
    "preact-resnet18": _preact(layouts.PREACT),
    "preact-resnet18-raw-nobn": _preact(layouts.PREACT, style=BlockStyle(raw_shortcut=True), last_norm=False),
    "dm-preact-resnet18": _preact(layouts.DM_PREACT, "cifar10", style=_DEEPMIND_PREACT),
    "card-binary": _preact(
        layouts.CARD_BINARY, widths=(64, 192, 384, 768), style=BlockStyle(binary=True), head=ConvHead
    ),
    "card-lrr": _resnet(layouts.CARD_LRR, 32, "none", 18, stem=128, widths=(128, 256, 512, 1024)),
    **{f"cifar-resnet{depth}": _cifar_resnet(depth) for depth in _DEPTHS},
    "cifar-preact-resnet50": _cifar_resnet(50, block=resnets.PreActBottleneck),
    "resnext29": _resnet(layouts.RESNEXT, 32, "half", 50, **_RESNEXT),
    **{f"resnet{depth}": _torchvision(depth) for depth in _DEPTHS},
    "wide-resnet50-2": _torchvision(50, block=partial(bottleneck, narrowing=2)),
    "ra-resnet101": _resnet(
        layouts.ROBUST_ARCH, 224, "imagenet", 101, stem=96, depths=(7, 11, 18, 1), **_RA_RESNET
    ),
    "alexnet": _family(convnets.alexnet, layouts.ALEXNET, 224, "imagenet"),
    "swin-b": _swin("imagenet", width=128),
    "swin-l": _swin("imagenet", width=192),
    "mimir-swin-b": _swin("none", width=128, epsilon=1e-6),
    "mimir-swin-l": _swin("none", width=192, epsilon=1e-6, window=14),
}
for _size, (_width, _depth, _stem) in _CONVNEXTS.items():
    _convnext = partial(_family, convnets.convnext, side=224, width=_width, depths=(3, 3, _depth, 3))
    FAMILIES[f"convnext-{_size}"] = _convnext(layouts.CONVNEXT, usual="imagenet")
    FAMILIES[f"convnext-{_size}-convstem"] = _convnext(layouts.CONVNEXT_CONVSTEM, usual="none", stem=_stem)
for _size, _width in _VITS.items():
    _vit = partial(_family, vit.ViT, side=224, usual="imagenet", width=_width, depths=(12,))
    FAMILIES[f"vit-{_size}"] = _vit(layouts.VIT)
    FAMILIES[f"vit-{_size}-convstem"] = _vit(layouts.VIT_CONVSTEM, stem=(48, 96, 192, 384))
for _size, (_width, _heads) in _XCITS.items():
    _xcit = partial(_family, vit.XCiT, layouts.XCIT, width=_width, heads=_heads, depths=(12,))
    FAMILIES[f"xcit-{_size}"] = _xcit(224, "none", stride=2)
    FAMILIES[f"xcit-{_size}-cifar"] = _xcit(32, "cifar10", stride=1)

# These take any depth D and width W.
_WIDE_FAMILIES: dict[str, dict[str, Any]] = {
    "wrn-D-W": {"layout": layouts.TRADES},
    "wrn-D-W-cosine": {"layout": layouts.TRADES, "head": CosineHead},
    "wrn-D-W-pssilu": {"layout": layouts.TRADES, "style": BlockStyle(activation=None)},
    "dm-wrn-D-W": {"layout": layouts.DM_WRN, "style": _DEEPMIND, "usual": "cifar10"},
}


def find_architecture(name: str) -> Architecture:
    """Looks up `NETWORK[+NORMALISATION][@SIDE]`, as in "wrn-28-10" or "resnet50+imagenet@288".

    Besides the usual normalisations there are "cifar10-rounded", "cifar10-exact", "cifar100-alt" and
    "cifar100-exact", which some zoo entries use. At another side than its usual one, a network averages
    its features over the whole image.
    """
    if not (parts := _NAME.fullmatch(str(name))):
        raise InputError(f"Write the architecture {name!r} as NETWORK+NORMALISATION@SIDE, in that order.")
    network, normalisation, side = parts.groups()
    found = _find_network(network)
    if normalisation is not None:
        parsed = parse_normalisation(normalisation, found.input_shape[2])
        found = dataclasses.replace(found, normalisation=parsed, usual=None)
    usual_side = str(found.input_shape[0])
    if side not in (None, usual_side):
        if not found.any_size:
            raise InputError(f"{network} takes only images of side {usual_side}. Leave @{side} out.")
        if not (re.fullmatch("[0-9]{1,4}", side) and 32 <= int(side) <= _MAX_SIDE):
            raise InputError(f"In {name!r}, @ must be followed by an image's side, from 32 to {_MAX_SIDE}.")
        found = dataclasses.replace(found, input_shape=(int(side), int(side), 3))
    return found


def _find_network(name: str) -> Architecture:
    named = ARCHITECTURES | FAMILIES
    if name in named:
        return named[name]
    size, family = _DEPTH_AND_WIDTH.search(name), _DEPTH_AND_WIDTH.sub("D-W", name)
    if size and family in _WIDE_FAMILIES:
        depth, width = map(int, size.groups())
        if depth not in range(10, _MAX_DEPTH + 1, 6) or not 1 <= width <= _MAX_WIDTH:
            raise InputError(
                f"There is no {name}. The depth is one of 10, 16, 22, ... {_MAX_DEPTH}, and the width is "
                f"from 1 to {_MAX_WIDTH}."
            )
        widths, depths = (16 * width, 32 * width, 64 * width), ((depth - 4) // 6,) * 3
        return _preact(stem=16, widths=widths, depths=depths, **_WIDE_FAMILIES[family])
    examples = [family.replace("D-W", "28-10") for family in _WIDE_FAMILIES]
    nearest = difflib.get_close_matches(name.lower(), [*named, *examples], n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(
        f"Unknown architecture {name!r}.{hint} Choose from these, with a depth for D and a width for W: "
        f"{', '.join([*_WIDE_FAMILIES, *named])}."
    )
