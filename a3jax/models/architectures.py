"""The table of architectures."""

import dataclasses
import difflib
from collections.abc import Callable
from functools import partial

from flax import nnx

from a3jax.errors import InputError
from a3jax.models.convnets import TradesSmallCNN, two_conv_net
from a3jax.models.resnets import ResNet20, resnet3b2


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """Per-channel constants that a network was trained with and that its checkpoint doesn't hold."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights. `input_shape` is one image's (H, W, C)."""

    build: Callable[[nnx.Rngs], nnx.Module]
    input_shape: tuple[int, int, int]
    normalisation: Normalisation | None = None


_MNIST = (28, 28, 1)
_CIFAR = (32, 32, 3)
_CIFAR_STD = (0.2471, 0.2435, 0.2616)

ARCHITECTURES = {
    "trades_small_cnn": Architecture(TradesSmallCNN, _MNIST),
    "mnist_wk17a": Architecture(
        partial(two_conv_net, channels=(1, 16, 32), kernel=4, padding=1, dense=(1568, 100)), _MNIST
    ),
    "mnist_madry_tiny": Architecture(
        partial(two_conv_net, channels=(1, 4, 8), kernel=5, padding=2, dense=(392, 128)), _MNIST
    ),
    "cifar10_cnn_a_adv": Architecture(
        partial(two_conv_net, channels=(3, 16, 32), kernel=4, padding=1, dense=(2048, 100)),
        _CIFAR,
        Normalisation((0.4914, 0.4824, 0.4467), _CIFAR_STD),
    ),
    "cifar10_resnet3b2_bn": Architecture(
        resnet3b2, _CIFAR, Normalisation((0.4914, 0.4822, 0.4465), _CIFAR_STD)
    ),
    "cifar10_resnet20_pgd_at": Architecture(ResNet20, _CIFAR),
}
ARCHITECTURES["mnist_trades"] = ARCHITECTURES["trades_small_cnn"]


def find_architecture(name: str) -> Architecture:
    if isinstance(name, str) and name in ARCHITECTURES:
        return ARCHITECTURES[name]
    nearest = difflib.get_close_matches(str(name).lower(), ARCHITECTURES, n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"Unknown architecture {name!r}.{hint} Choose from: {', '.join(ARCHITECTURES)}.")
