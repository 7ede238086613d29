"""PyTorch twins of `a3jax.models.ARCHITECTURES`, for tests and for attacks written in PyTorch.

Each takes NCHW images in [0, 1], and its state dict has the names of the published checkpoint.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

_CIFAR_STD = (0.2471, 0.2435, 0.2616)


class _Normalised(nn.Sequential):
    """Normalises first, without adding to the state dict or shifting the layers' numbers."""

    def __init__(self, mean: tuple[float, ...], layers: list[nn.Module]) -> None:
        super().__init__(*layers)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(_CIFAR_STD).view(-1, 1, 1), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward((x - self.mean) / self.std)


class _ProjectionBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.path_b = nn.Sequential(
            _conv3x3(inputs, outputs, 2),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            _conv3x3(outputs, outputs, 1),
            nn.BatchNorm2d(outputs),
        )
        self.path_a = nn.Sequential(
            nn.Identity(), nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path_a(x) + self.path_b(x)


class _PaddingBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.conv_a, self.bn_a = _conv3x3(inputs, outputs, self.stride), nn.BatchNorm2d(outputs)
        self.conv_b, self.bn_b = _conv3x3(outputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn_b(self.conv_b(self.bn_a(self.conv_a(x)).relu()))
        if self.stride == 2:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))
        return (x + residual).relu()


def _conv3x3(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _dense_head(inputs: int, hidden: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10)]


def _two_convs(inputs: int, width: int, kernel: int, padding: int) -> list[nn.Module]:
    first, second = (
        nn.Conv2d(inputs, width, kernel, 2, padding),
        nn.Conv2d(width, 2 * width, kernel, 2, padding),
    )
    return [first, nn.ReLU(), second, nn.ReLU()]


def _trades_small_cnn() -> nn.Module:
    features = _named(
        conv1=nn.Conv2d(1, 32, 3),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 32, 3),
        relu2=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv3=nn.Conv2d(32, 64, 3),
        relu3=nn.ReLU(),
        conv4=nn.Conv2d(64, 64, 3),
        relu4=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
    )
    head = _named(
        fc1=nn.Linear(1024, 200),
        relu1=nn.ReLU(),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(),
        fc3=nn.Linear(200, 10),
    )
    return _named(feature_extractor=features, flatten=nn.Flatten(), classifier=head)


def _resnet3b2() -> nn.Module:
    stem = [_conv3x3(3, 16, 2), nn.BatchNorm2d(16), nn.ReLU()]
    blocks = [nn.Sequential(_ProjectionBlock(width, 2 * width), nn.ReLU()) for width in (16, 32, 64)]
    return _Normalised((0.4914, 0.4822, 0.4465), stem + blocks + _dense_head(512, 100))


def _resnet20() -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(
            _PaddingBlock(inputs, width), _PaddingBlock(width, width), _PaddingBlock(width, width)
        )

    return _named(
        conv_1_3x3=_conv3x3(3, 16, 1),
        bn_1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        stage_1=stage(16, 16),
        stage_2=stage(16, 32),
        stage_3=stage(32, 64),
        pool=nn.AvgPool2d(8),
        flatten=nn.Flatten(),
        classifier=nn.Linear(64, 10),
    )


_BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "trades_small_cnn": _trades_small_cnn,
    "mnist_trades": _trades_small_cnn,
    "mnist_wk17a": lambda: nn.Sequential(*_two_convs(1, 16, 4, 1), *_dense_head(1568, 100)),
    "mnist_madry_tiny": lambda: nn.Sequential(*_two_convs(1, 4, 5, 2), *_dense_head(392, 128)),
    "cifar10_cnn_a_adv": lambda: _Normalised(
        (0.4914, 0.4824, 0.4467), _two_convs(3, 16, 4, 1) + _dense_head(2048, 100)
    ),
    "cifar10_resnet3b2_bn": _resnet3b2,
    "cifar10_resnet20_pgd_at": _resnet20,
}


def build(architecture: str) -> nn.Module:
    """The network with fresh random weights, in inference mode."""
    return _BUILDERS[architecture]().eval()
