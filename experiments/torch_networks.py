"""PyTorch twins of `a3jax.models.ARCHITECTURES`, and the networks that are timed.

Each takes NCHW images in [0, 1]. A reference model's state dict has the names of its published checkpoint.
"""

import importlib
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


class _Sum(nn.Module):
    """A residual block: `path_b` has the layers, and `path_a` is the shortcut."""

    def __init__(self, path_b: nn.Module, path_a: nn.Module) -> None:
        super().__init__()
        self.path_b, self.path_a = path_b, path_a

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path_a(x) + self.path_b(x)


class _PaddingBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride = outputs // inputs
        self.conv_a, self.bn_a = _conv(inputs, outputs, 3, self.stride), nn.BatchNorm2d(outputs)
        self.conv_b, self.bn_b = _conv(outputs, outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn_b(self.conv_b(self.bn_a(self.conv_a(x)).relu()))
        if self.stride == 2:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))
        return (x + residual).relu()


class _ViT(nn.Module):
    def __init__(self, side: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, (side // 16) ** 2 + 1, width))
        self.patches = nn.Conv2d(3, width, 16, 16)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], dim=1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def _norm_and_relu(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def _post_activated(layers: list[nn.Module], inputs: int, outputs: int, stride: int) -> nn.Module:
    shortcut = [nn.Identity()]
    if inputs != outputs:
        shortcut += [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
    residual = nn.Sequential(*layers, nn.BatchNorm2d(outputs))
    return nn.Sequential(_Sum(residual, nn.Sequential(*shortcut)), nn.ReLU(inplace=True))


def _two_layers(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [_conv(inputs, outputs, 3, stride), *_norm_and_relu(outputs), _conv(outputs, outputs)]


def _basic_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return _post_activated(_two_layers(inputs, outputs, stride), inputs, outputs, stride)


def _bottleneck(inputs: int, outputs: int, stride: int) -> nn.Module:
    inner = outputs // 4
    layers = [_conv(inputs, inner, 1), *_norm_and_relu(inner), _conv(inner, inner, 3, stride)]
    layers += [*_norm_and_relu(inner), _conv(inner, outputs, 1)]
    return _post_activated(layers, inputs, outputs, stride)


def _wide_block(inputs: int, outputs: int, stride: int) -> nn.Module:
    before, layers = _norm_and_relu(inputs), _two_layers(inputs, outputs, stride)
    if inputs == outputs:
        return _Sum(nn.Sequential(*before, *layers), nn.Identity())
    return nn.Sequential(*before, _Sum(nn.Sequential(*layers), _conv(inputs, outputs, 1, stride)))


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _dense_head(inputs: int, hidden: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10)]


def _two_convs(inputs: int, width: int, kernel: int, padding: int) -> list[nn.Module]:
    first = nn.Conv2d(inputs, width, kernel, 2, padding)
    return [first, nn.ReLU(), nn.Conv2d(width, 2 * width, kernel, 2, padding), nn.ReLU()]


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
    stem = [_conv(3, 16, stride=2), *_norm_and_relu(16)]
    blocks = [_basic_block(width, 2 * width, 2) for width in (16, 32, 64)]
    return _Normalised((0.4914, 0.4822, 0.4465), stem + blocks + _dense_head(512, 100))


def _resnet20() -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(*(_PaddingBlock(each, width) for each in (inputs, width, width)))

    return _named(
        conv_1_3x3=_conv(3, 16),
        bn_1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        stage_1=stage(16, 16),
        stage_2=stage(16, 32),
        stage_3=stage(32, 64),
        pool=nn.AvgPool2d(8),
        flatten=nn.Flatten(),
        classifier=nn.Linear(64, 10),
    )


def _stages(block: Callable[..., nn.Module], inputs: int, depths: dict[int, int]) -> list[nn.Module]:
    """`depths` has the number of blocks of each width. Each stage after the first halves the side."""
    blocks = []
    for stage, (width, depth) in enumerate(depths.items()):
        blocks.append(block(inputs, width, 2 if stage else 1))
        blocks += [block(width, width, 1) for _ in range(depth - 1)]
        inputs = width
    return blocks


def _pooled_head(width: int, classes: int = 10) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


def _wide_resnet(depths: dict[int, int]) -> nn.Module:
    stages = _stages(_wide_block, 16, depths)
    return nn.Sequential(_conv(3, 16), *stages, *_norm_and_relu(max(depths)), *_pooled_head(max(depths)))


def _cifar_resnet18() -> nn.Module:
    stages = _stages(_basic_block, 64, {64: 2, 128: 2, 256: 2, 512: 2})
    return nn.Sequential(_conv(3, 64), *_norm_and_relu(64), *stages, *_pooled_head(512))


def _bottleneck_resnet(depths: dict[int, int], classes: int) -> nn.Module:
    stem = [_conv(3, 64, 7, 2), *_norm_and_relu(64), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *_stages(_bottleneck, 64, depths), *_pooled_head(max(depths), classes))


def for_digits(width: int, depth: int) -> nn.Module:
    """Two convolutions of stride 2, with `depth` more between them."""

    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    middle = [part for _ in range(depth) for part in layer(width, width, 1)]
    ends = [*layer(width, 2 * width, 2), nn.Flatten(), nn.Linear(2 * width * 7 * 7, 10)]
    return nn.Sequential(*layer(1, width, 2), *middle, *ends)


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
    "wrn-28-10": lambda: _wide_resnet({160: 4, 320: 4, 640: 4}),
    "wrn-28-10, cut down": lambda: _wide_resnet({8: 1}),
    "cifar-resnet18": _cifar_resnet18,
    "resnet50": lambda: _bottleneck_resnet({256: 3, 512: 4, 1024: 6, 2048: 3}, classes=1000),
    "resnet50, cut down": lambda: _bottleneck_resnet({16: 1}, classes=10),
    "vit-s": lambda: _ViT(side=224, width=384, depth=12, classes=1000),
    "vit-s, cut down": lambda: _ViT(side=32, width=64, depth=1, classes=10),
    "vit-b": lambda: importlib.import_module("timm").create_model("vit_base_patch16_224"),
    "convnext-t": lambda: importlib.import_module("timm").create_model("convnext_tiny"),
}


def build(architecture: str) -> nn.Module:
    """The network with fresh random weights, in inference mode."""
    return _BUILDERS[architecture]().eval()
