"""PyTorch layers with their options, and a module that runs many of them side by side.

Each case takes a batch shaped (N, 4, 6, 7) with values in [-2, 2].
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

CHANNELS, HEIGHT, WIDTH = 4, 6, 7
IS_OLD = torch.__version__ < "2.8"
_TIE_BREAKER = 0.01 * torch.arange(CHANNELS).view(-1, 1, 1)


class Call(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class SideBySide(nn.Module):
    """Gives each case its own rows of the image, so that one gradient holds every case's."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleList(case if isinstance(case, nn.Module) else Call(case) for case in cases)

    def each(self, x):
        parts = (4 * x - 2).split(HEIGHT, 2)
        return [case(part).flatten(1) for case, part in zip(self.cases, parts, strict=True)]

    def forward(self, x):
        return torch.cat(self.each(x), 1)


def randomised(module):
    """Fresh norm layers are nearly the identity, which would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))
    return module.eval()


def line(layer):
    return Call(lambda x, layer: layer(x.flatten(2)), layer)


def volume(layer):
    return Call(lambda x, layer: layer(x.unflatten(2, (2, 3))), layer)


def tokens(function, *layers):
    """42 tokens of 4 features."""
    return Call(lambda x, *layers: function(x.flatten(2).transpose(1, 2), *layers), *layers)


def convolutions():
    return {
        "strided": nn.Conv2d(4, 3, (3, 2), (2, 1), (1, 2)),
        "grouped, dilated": nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2, bias=False),
        "same, even kernel": nn.Conv2d(4, 2, (2, 4), padding="same"),
        "reflect": nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=4),
        "1d, circular": line(nn.Conv1d(4, 2, 3, 2, 2, padding_mode="circular")),
        "3d, replicate": volume(nn.Conv3d(4, 2, 2, padding=1, padding_mode="replicate")),
        "transposed": nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 2), (1, 0), groups=2, dilation=(1, 2)),
        "transposed 1d": line(nn.ConvTranspose1d(4, 2, 3, 3, 1, 2)),
        "weight and spectral norm": parametrizations.spectral_norm(
            parametrizations.weight_norm(nn.Linear(7, 2))
        ),
        "cropping pad": nn.ConstantPad2d((1, -2, 0, 3), 0.5),
        "cropping reflection": nn.ReflectionPad2d((-1, 3, 2, -2)),
        "unfold and fold": nn.Sequential(nn.Unfold(3, 1, 1, 2), nn.Fold((6, 7), 3, 1, 1, 2)),
    }


def pooling():
    return {
        "max, ceil": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "max, dropped window": nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        "max, dilated": nn.MaxPool2d(2, 1, 1, dilation=2),
        "max 1d": line(nn.MaxPool1d(4)),
        "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7)),
        "average, tiled": nn.AvgPool2d((2, 7)),
        "average, ceil": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "average, no padding counted": nn.AvgPool2d(3, 2, 1, True, count_include_pad=False),
        "average 3d, divisor": volume(nn.AvgPool3d(2, divisor_override=3)),
        "adaptive average": nn.AdaptiveAvgPool2d((4, 9)),
        "adaptive max": nn.AdaptiveMaxPool2d((4, None)),
        "power": nn.LPPool2d(2, 2),
    }


def resizing():
    return {
        "nearest": nn.Upsample(scale_factor=1.7),
        "nearest-exact": nn.Upsample((4, 9), mode="nearest-exact"),
        "bilinear": nn.Upsample(scale_factor=(0.7, 1.5), mode="bilinear"),
        "bicubic, corners": nn.Upsample((9, 5), mode="bicubic", align_corners=True),
        "antialiased": lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True),
        "trilinear": volume(nn.Upsample((3, 2, 4), mode="trilinear")),
        "shuffles": nn.Sequential(nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(1)),
    }


def normalisation():
    return {
        "batch": nn.BatchNorm2d(4, eps=0.1),
        "batch 1d, plain": line(nn.BatchNorm1d(4, affine=False)),
        "instance": nn.InstanceNorm2d(4, affine=True),
        # PyTorch 2.7 writes these statistics even in eval() mode, which a report rightly notes.
        "instance, running": nn.InstanceNorm2d(4, track_running_stats=not IS_OLD),
        "group": nn.GroupNorm(2, 4),
        "layer": nn.LayerNorm((6, 7), bias=False),
        "rms": nn.RMSNorm(7),
        "local response": nn.LocalResponseNorm(2, alpha=1),
        "unit length at zero": lambda x: F.normalize(x.relu()) + x.relu().norm(dim=1, keepdim=True),
        "deviation": lambda x: x.std((1, 3)) + x.var((1, 3), unbiased=False),
    }


def activations():
    layers = [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.RReLU(), nn.Threshold(0.3, -1)),
        *(nn.ELU(0.7), nn.CELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.GLU(1)),
        *(nn.Hardtanh(-2, 1), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardshrink(), nn.Softshrink()),
        *(nn.Softplus(2, 1), nn.Softsign(), nn.Tanhshrink(), nn.Sigmoid(), nn.LogSigmoid()),
        *(nn.Softmax2d(), nn.Softmin(2), nn.LogSoftmax(-1), nn.Dropout2d(), nn.AlphaDropout()),
    ]
    return {repr(layer): layer for layer in layers} | {
        "far from zero": lambda x: (F.elu(100 * x) + F.softplus(100 * x) + F.mish(100 * x)) / 100,
        "clamp, and abs at zero": lambda x: x.clamp(-1, 1) + (x + 2).abs(),
    }


def attention():
    blind = torch.ones(6, 6, dtype=torch.bool).tril(-1)
    return {
        "multi-head": tokens(
            lambda x, layer: layer(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1),
            nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True),
        ),
        "encoder": tokens(lambda x, layer: layer(x), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        "masked": lambda x: F.scaled_dot_product_attention(x, x, x, blind, scale=0.3),
        "causal, grouped": lambda x: F.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True
        ),
        "einsum": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    }


def _in_place(x):
    x = x * 1
    view = x[:, 1:3]
    x[:, 0, ::2] += 1
    x[x < -1] = 0
    view.relu_()
    return x


def tensor_methods():
    return {
        "in place, through a view": _in_place,
        "windows": lambda x: x.roll((1, -2), (2, 3)).flip(1).unfold(3, 3, 2).permute(0, 4, 2, 1, 3)[:, -1],
        "picked": lambda x: (
            x[:, [2, 0]].max(1).values + (x + _TIE_BREAKER).topk(2, 1).values.mean(1) + x.amin(1)
        ),
        "joined": lambda x: torch.stack(x.chunk(2, 1), -1).repeat(1, 2, 1, 1, 1).mT,
    }


def _spectral_filter(x):
    gains = torch.complex(torch.linspace(-1, 1, 24), torch.linspace(2, 0, 24)).view(6, 4)
    return torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * gains, s=(6, 7), norm="ortho")


def spectra():
    fft = torch.fft
    return {
        "filter": _spectral_filter,
        "shifted": lambda x: fft.ifft2(fft.fftshift(fft.fft2(x), (2, 3)) * torch.arange(7)).real,
        "amplitude and phase": lambda x: (
            fft.ifft(torch.polar(fft.fft(x).abs().sqrt(), fft.fft(x).angle())).real
        ),
        "conjugates": lambda x: fft.hfft(fft.ihfft(x, dim=2) ** 2, 6, 2) + fft.fft(x, dim=1).conj().imag,
        "padded, scaled": lambda x: fft.irfftn(fft.rfftn(x, (5, 8), (3, 1), "forward"), dim=(3, 1)),
        "pairs": lambda x: torch.view_as_real(
            fft.fft(torch.view_as_complex(torch.stack([x, x.sin()], -1)) * torch.complex(x, x.flip(2)))
        ),
    }


def quantisers():
    scales, zeros = torch.tensor([0.1, 0.21, 0.3, 0.07]), torch.tensor([3, 5, 0, 9], dtype=torch.int32)
    return {
        "per tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.17, 6, 0, 15),
        "tensor options": lambda x: torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], -2, 12),
        "per channel": lambda x: torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 15),
    }


def common_cases():
    groups = (convolutions, pooling, resizing, normalisation, activations, attention, tensor_methods)
    groups += (spectra, quantisers)
    return {f"{group.__name__}: {name}": case for group in groups for name, case in group().items()}


def _aliased(x):
    x = x * 1
    flat, copy = x.flatten(2), x.permute(0, 2, 3, 1).contiguous()
    flat.mul_(2)
    copy.relu_()
    x.permute(0, 2, 3, 1)[..., 0] = 1
    x.contiguous().add_(1)
    filled = torch.zeros(len(x), CHANNELS, HEIGHT, WIDTH)
    filled[:, :2] = x[:, 2:]
    return filled + flat.view_as(x) + copy.permute(0, 3, 1, 2)


def _masked_attention(x, layer):
    band = torch.ones(42, 42, dtype=torch.bool).triu(9).tril(12)
    masks = {"key_padding_mask": x[..., 0] > 1, "attn_mask": band}
    return layer(x, x[..., :3], x[..., :2], **masks, average_attn_weights=False)[1]


def further_cases():
    """Other ranks and rarer options of the same operators."""
    kinds = ("Reflection", "Replication", "Circular", "Zero")
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    over_lines = [
        *(getattr(nn, f"{kind}Pad1d")((2, 1)) for kind in kinds),
        nn.Conv1d(4, 8, 4, padding="same", groups=4, dilation=3),
        *(nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True), nn.AvgPool1d(4, 3, 2, True, False)),
        *(nn.AdaptiveAvgPool1d(5), nn.AdaptiveMaxPool1d(5), nn.LPPool1d(2, 3, 2, True)),
        *(nn.Upsample(50), nn.Upsample(scale_factor=1.3, mode="linear")),
        *(nn.InstanceNorm1d(4), nn.LocalResponseNorm(3, 1, 0.5, 2)),
    ]
    over_volumes = [
        *(getattr(nn, f"{kind}Pad3d")((2, 1, 0, 1, 1, 0)) for kind in kinds),
        *(nn.ConvTranspose3d(4, 2, 2, 2, 1, 1, groups=2), nn.Conv3d(4, 4, 2, padding="same", groups=4)),
        *(nn.MaxPool3d(2, 2, 1, ceil_mode=True), nn.MaxPool3d((1, 2, 2), 1, dilation=2), nn.LPPool3d(4, 2)),
        *(nn.AdaptiveAvgPool3d((1, 2, None)), nn.AdaptiveMaxPool3d(2)),
        *(nn.Upsample(scale_factor=1.5, mode=mode) for mode in modes[:2]),
        *(nn.BatchNorm3d(4), nn.InstanceNorm3d(4, affine=True, track_running_stats=True)),
    ]
    over_images = [
        nn.ConvTranspose2d(4, 2, 3, 1, 4, 2, dilation=3),
        nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="circular", dilation=(1, 2)),
        *(nn.CircularPad2d((-1, 2, 1, -2)), nn.ReplicationPad2d((-1, 2, 1, -2))),
        *(nn.AvgPool2d(3, 2, 1, True, divisor_override=2), nn.AvgPool2d(4), nn.AvgPool2d(7, ceil_mode=True)),
        *(nn.Sequential(nn.ReLU(), pool) for pool in (nn.MaxPool2d(3, 2, 1), nn.LPPool2d(2, 2))),
        *(nn.Upsample(scale_factor=(1.1, 2.12), mode=mode) for mode in modes),
        nn.Upsample(scale_factor=1.3, mode="bilinear", recompute_scale_factor=True),
        nn.Upsample((4, 5), mode="area"),
        *(nn.SyncBatchNorm(4), nn.GroupNorm(4, 4, affine=False), nn.RMSNorm((6, 7), 1e-2, False)),
        *(nn.PReLU(), nn.Tanh(), nn.CELU(-0.5)),
    ]
    return {
        **{f"1d {layer}": line(layer) for layer in over_lines},
        **{f"3d {layer}": volume(layer) for layer in over_volumes},
        **{str(layer): layer for layer in over_images},
        "output_size": Call(lambda x, layer: layer(x, (12, 14)), nn.ConvTranspose2d(4, 2, 3, 2, 1)),
        "kernel from the image": lambda x: torch.stack([F.conv2d(i, i[None, :, :2, :2]) for i in x]),
        "unpool 1d": lambda x: F.max_unpool1d(*F.max_pool1d(x.flatten(2), 2, return_indices=True), 2),
        "adaptive max, places": lambda x: sum(F.adaptive_max_pool2d(x, (4, 9), True)),
        # PyTorch 2.7 gives hardswish other slopes exactly at its kinks, so there the inputs miss them.
        "hard kinks": lambda x: (
            F.hardswish((1.6 if IS_OLD else 1.5) * x) + F.hardsigmoid(1.5 * x) + F.relu6(3 * x)
        ),
        "in place": lambda x: sum(f(x * 1, inplace=True) for f in (F.silu, F.elu, F.mish, F.selu, F.rrelu)),
        "aliased": _aliased,
        "masks": tokens(_masked_attention, nn.MultiheadAttention(4, 2, kdim=3, vdim=2, batch_first=True)),
        "transformer": tokens(
            lambda x, layer: layer(x, x[:, :5]),
            nn.Transformer(4, 2, 1, 1, 8, activation="gelu", batch_first=True),
        ),
        "learnt mask": lambda x: F.scaled_dot_product_attention(x, x[:, :, :4], x[:, :, 2:], x[..., :4]),
        "bilinear": Call(lambda x, layer: layer(x, x), nn.Bilinear(7, 7, 2)),
        "distances": lambda x: torch.cdist(x, torch.eye(7))[:, 0] + F.cosine_similarity(x, x.flip(2)),
        "lstm": tokens(lambda x, layer: layer(x[:, :3])[0], nn.LSTM(4, 3, batch_first=True)),
        "spatial transformer": lambda x: F.grid_sample(
            x, F.affine_grid(x[:, 0, :2, :3] / 2.1, x.shape, False), align_corners=False
        ),
    }
