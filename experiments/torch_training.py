"""`a3jax.pgd` against PGD-10 written by hand, in a PyTorch training loop: time, memory and robustness."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import a3jax
from a3jax import demo
from experiments import launch, reference, torch_networks
from experiments.timing.pytorch import plain_pgd
from experiments.timing.workers import peak_megabytes

EPS, STEPS, BATCH, HELD_OUT = 0.1, 10, 64, 100
# Each network's width, its further layers and its steps of training. Only the first learns anything.
RUNS = ((8, 0, 200), (32, 0, 20), (64, 8, 4))


def by_hand(module: nn.Module, x: torch.Tensor, y: torch.Tensor, _: int) -> torch.Tensor:
    start = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    return plain_pgd(module.eval(), x, y, EPS, STEPS, EPS / 4, start)


def ours(module: nn.Module, x: torch.Tensor, y: torch.Tensor, step: int) -> torch.Tensor:
    return a3jax.pgd(module, x, y, step, eps=EPS, steps=STEPS, step_size=EPS / 4)


def train(attack: Callable[..., torch.Tensor], width: int, depth: int, steps: int) -> launch.Row:
    torch.manual_seed(0)
    module = torch_networks.for_digits(width, depth)
    images, labels = reference.as_tensors(*demo.load_digits())
    optimiser, order = torch.optim.Adam(module.parameters(), 3e-3), np.random.default_rng(0)
    seconds, peaks = [], []
    for step in range(steps):
        ids = HELD_OUT + order.choice(len(images) - HELD_OUT, BATCH, replace=False)
        started = time.process_time()
        points = attack(module, images[ids], labels[ids], step)
        seconds.append(time.process_time() - started)
        optimiser.zero_grad()
        nn.functional.cross_entropy(module.train()(points), labels[ids]).backward()
        optimiser.step()
        peaks.append(peak_megabytes())
    row = {
        "Network": f"{depth + 2} convolutions, {width} and {2 * width} channels",
        "Attack": attack.__name__,
        "Median CPU ms": round(1000 * np.median(seconds[1:])),
        "Growth after the first tenth, MB": peaks[-1] - peaks[steps // 10],
        "Robust": "",
    }
    if steps >= 100:
        test = images[:HELD_OUT], labels[:HELD_OUT]
        row["Robust"] = a3jax.evaluate(module, *test, eps=EPS, budget="quick", progress=False).robust_count
    return row


if __name__ == "__main__":
    launch.tabulate(lambda: (train(attack, *run) for run in RUNS for attack in (ours, by_hand)))
