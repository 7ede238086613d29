"""Times the attack's steps on a ResNet-20 that runs in PyTorch, against PyTorch's own gradient rate.

python -m experiments.torch_callback

The rates are per second of CPU time, so pin the process to one core, as `taskset -c 0` does.
"""

import time
from typing import Any

import numpy as np
import torch
from absl import app, flags
from torch import nn

import a3jax
from experiments import reference, torch_networks

# So small that no image falls, and every step has them all.
_HARMLESS = 1e-7
_FEW_STEPS = 2


class _RescalesBytes(nn.Module):
    """A branch on the pixels, which keeps a network from being converted."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / 255 if x.max() > 2 else x


def _pytorchs_rate(network: nn.Module, images: torch.Tensor, steps: int) -> float:
    """The bare input gradient, with no attack around it."""
    points, started = images.clone().requires_grad_(), time.process_time()
    for _ in range(steps):
        torch.autograd.grad(network(points)[:, 0].sum(), points)
    return steps * len(images) / (time.process_time() - started)


def _our_rate(
    model: a3jax.Classifier, images: torch.Tensor, labels: torch.Tensor, size: int, steps: int
) -> float:
    """A long run less a short one, which leaves the steps without the checks and the clean pass."""

    def cost(steps: int) -> np.ndarray:
        started, attack = time.process_time(), a3jax.attacks.apgd_ce(steps)
        report = a3jax.evaluate(model, images, labels, "Linf", _HARMLESS, attack, 0, size, progress=False)
        return np.array([report.backward_passes, time.process_time() - started])

    gradients, seconds = cost(_FEW_STEPS + steps) - cost(_FEW_STEPS)
    return gradients / seconds


def compare(size: int, steps: int, repeats: int) -> dict[str, Any]:
    torch.manual_seed(0)
    network = nn.Sequential(_RescalesBytes(), torch_networks.build("cifar10_resnet20_pgd_at"))
    network.eval().requires_grad_(False)
    images = torch.rand(2 * size, 3, 32, 32)
    model, labels = a3jax.from_torch(network, (3, 32, 32), channels_first=True), network(images).argmax(1)
    assert model.notes, "The network was converted, so this would not time PyTorch's passes."
    # The two sides take turns. The first turn compiles, and is left out.
    rates = [
        (_our_rate(model, images, labels, size, steps), _pytorchs_rate(network, images[:size], 2 * steps))
        for _ in range(1 + repeats)
    ]
    ours, theirs = np.median(rates[1:], axis=0)
    return {
        "batch": size,
        "our steps/s": round(ours),
        "PyTorch's gradients/s": round(theirs),
        "ratio": f"{ours / theirs:.0%}",
    }


def main(_: list[str]) -> None:
    options = flags.FLAGS
    reference.tabulate(
        (compare(int(size), options.steps, options.repeats) for size in options.batch_sizes), None
    )


if __name__ == "__main__":
    flags.DEFINE_list("batch_sizes", ["16", "64"], "The batch sizes to time.")
    flags.DEFINE_integer("steps", 15, "The steps in each timing.")
    flags.DEFINE_integer("repeats", 3, "The number of timings, of which the median is shown.")
    app.run(main)
