"""Ten kinds of defence, written with the habits of their published code, each around the same network.

PyTorch confirms the clean count and the witnesses. PGD on the module's own gradient is the count to beat.
"""

import argparse
import copy
import io
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import a3jax
from experiments import launch, reference
from experiments.timing.pytorch import plain_pgd

args = argparse.Namespace(bits=4, levels=8, sparsity=0.3, log_offset=1e-20)
_SETTING = reference.Setting("mnist_wk17a", "Linf", "0.16", 24)
_DRAWS, _PGD_STEPS = 100, 50


class Defence(nn.Module):
    """`network` is a `Sequential` that ends in a linear layer."""

    def __init__(self, network: nn.Sequential) -> None:
        super().__init__()
        self.features, self.classifier = network[:-1], network[-1]

    def network(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(x))


class FeatureSqueezing(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top = 2**args.bits - 1
        x = (x * top + 0.5).to(torch.uint8).float() / top
        windows = F.pad(x, (1, 1, 1, 1), "reflect").unfold(2, 3, 1).unfold(3, 3, 1)
        return self.network(windows.contiguous().view(*x.shape, -1).median(-1)[0])


class WinnersTakeAll(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.features(x)
        least = hidden.topk(int(args.sparsity * hidden.shape[1]), dim=1)[0][:, -1]
        return self.classifier(hidden * (hidden >= least.expand(hidden.shape[1], len(x)).permute(1, 0)).to(x))


class Thermometer(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not hasattr(self, "thresholds"):
            self.thresholds = (torch.arange(args.levels, device=x.device) + 0.5) / args.levels
        return self.network((x.unsqueeze(-1) > self.thresholds).type_as(x).mean(-1))


class RandomPadding(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        room = np.random.randint(0, 3)  # noqa: NPY002
        left, top = random.randint(0, room), random.randint(0, room)
        x = F.interpolate(x, (x.shape[2] - room, x.shape[3] - room), mode="bilinear")
        return self.network(F.pad(x, (left, room - left, top, room - top)))


class _Jpeg(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: torch.Tensor) -> torch.Tensor:
        planes = []
        for plane in (x * 255).round().byte().cpu().flatten(0, 1).numpy():
            Image.fromarray(plane).save(buffer := io.BytesIO(), "JPEG", quality=75)
            planes.append(np.array(Image.open(buffer)))
        return torch.from_numpy(np.stack(planes)).view_as(x).to(x) / 255

    @staticmethod
    def backward(_: Any, slopes: torch.Tensor) -> torch.Tensor:
        return slopes


class Jpeg(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.network(_Jpeg.apply(x))


class AntiAdversary(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        guesses = self.network(x).max(1)[1].detach()
        delta = torch.zeros_like(x, requires_grad=True)
        with torch.enable_grad():
            for _ in range(2):
                F.cross_entropy(self.network(x.detach() + delta), guesses).backward()
                assert delta.grad is not None
                delta.data -= 0.02 * delta.grad.sign()
                delta.grad.zero_()
        self.zero_grad()
        return self.network(x + delta.detach())


class Ensemble(nn.Module):
    def __init__(self, network: nn.Sequential) -> None:
        super().__init__()
        self.models = {scale: nn.DataParallel(copy.deepcopy(network)).eval() for scale in (0.9, 1.0, 1.1)}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        total: Any = 0
        for scale, model in self.models.items():
            total += F.softmax(model(scale * x), dim=-1)
        return torch.log(total / len(self.models) + args.log_offset)


class _MixBatchNorm(nn.BatchNorm1d):
    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.auxiliary, self.batch_type = nn.BatchNorm1d(features, eps=0.5), "clean"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        assert self.batch_type in ("clean", "adversarial")
        return self.auxiliary(x) if self.batch_type == "adversarial" else super().forward(x)


class DualBatchNorm(Defence):
    def __init__(self, network: nn.Sequential) -> None:
        super().__init__(network)
        self.features.append(_MixBatchNorm(self.classifier.in_features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.apply(lambda layer: setattr(layer, "batch_type", "adversarial"))
        return self.network(x)


class NearestCentre(Defence):
    def __init__(self, network: nn.Sequential) -> None:
        super().__init__(network)
        self.centres = self.classifier.weight.numpy(force=True).astype(np.float64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept = []
        handle = self.features.register_forward_hook(lambda _, __, output: kept.append(output))
        self.network(x)
        handle.remove()
        centres = F.normalize(torch.from_numpy(self.centres).float().to(x.device), dim=1)
        return -(torch.cdist(F.normalize(kept[0], dim=1), centres) ** 2)


class ActivationPruning(Defence):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.features(x)
        chances = hidden.detach().abs() + 1e-6
        chances = 1 - (1 - chances / chances.sum(1, keepdim=True)) ** hidden.shape[1]
        return self.classifier(hidden * torch.distributions.Bernoulli(chances).sample() / (chances + 1e-6))


DEFENCES: list[Any] = [
    *(FeatureSqueezing, WinnersTakeAll, Thermometer, RandomPadding, Jpeg),
    *(AntiAdversary, Ensemble, DualBatchNorm, NearestCentre, ActivationPruning),
]


def measure(module: nn.Module) -> launch.Row:
    (x, y), eps = reference.as_tensors(*_SETTING.data()), _SETTING.radius
    model = a3jax.from_torch(module, x.shape[1:], channels_first=True)
    report = a3jax.evaluate(model, x, y, eps=eps, budget=400 if model.stochastic else 100, progress=False)

    def right(points: torch.Tensor) -> np.ndarray:
        torch.manual_seed(0)
        draws = range(_DRAWS if report.stochastic else 1)
        return np.mean([(module(points).argmax(1) == y).numpy() for _ in draws], axis=0)

    after_pgd = np.minimum(right(x), right(plain_pgd(module, x, y, eps, _PGD_STEPS, eps / 10)))
    return {
        "Defence": type(module).__name__,
        "Runs in": "JAX" if model.original and model.original.is_translated else "PyTorch",
        "Clean": f"{report.clean_accuracy * len(x):.1f}",
        "In PyTorch": f"{right(x).sum():.1f}",
        "Robust": f"{report.robust_accuracy * len(x):.1f}",
        "In PyTorch, on our points": f"{right(torch.tensor(np.array(report.adversarial))).sum():.1f}",
        "After PGD": f"{after_pgd.sum():.1f}",
        "Verified": "yes" if a3jax.verify(report, module) else "NO",
    }


if __name__ == "__main__":
    launch.tabulate(lambda: (measure(defence(_SETTING.module()).eval()) for defence in DEFENCES))
