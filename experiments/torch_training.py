"""`a3jax.pgd` against PGD-10 written by hand, in a PyTorch training loop: time, memory and robustness."""

import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from absl import flags
from torch import nn

import a3jax
from a3jax import demo
from experiments import launch, reference

FLAGS = flags.FLAGS
EPS, STEPS = 0.1, 10
Attack = Callable[[nn.Module, torch.Tensor, torch.Tensor, int], torch.Tensor]


def network(width: int, depth: int) -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    torch.manual_seed(0)
    middle = [part for _ in range(depth) for part in layer(width, width, 1)]
    ends = [*layer(width, 2 * width, 2), nn.Flatten(), nn.Linear(2 * width * 7 * 7, 10)]
    return nn.Sequential(*layer(1, width, 2), *middle, *ends)


NETWORKS = {"tiny": (8, 0), "small": (32, 0), "large": (64, 8)}  # the width, and the further layers


def by_hand(module: nn.Module, x: torch.Tensor, y: torch.Tensor, _: int) -> torch.Tensor:
    module.eval()
    point = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1)
    for _ in range(STEPS):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(module(point), y), point)
        point = (point.detach() + EPS / 4 * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
    module.train()
    return point


def ours(module: nn.Module, x: torch.Tensor, y: torch.Tensor, step: int) -> torch.Tensor:
    return a3jax.pgd(module, x, y, step, eps=EPS, steps=STEPS, step_size=EPS / 4)


def trained(
    name: str, attack: Attack, steps: int, images: torch.Tensor, labels: torch.Tensor
) -> dict[str, Any]:
    module, held_out = network(*NETWORKS[name]), len(images) // 5
    optimiser, order, seconds, peaks = (
        torch.optim.Adam(module.parameters(), 3e-3),
        np.random.default_rng(0),
        [],
        [],
    )
    for step in range(steps):
        ids = held_out + order.choice(len(images) - held_out, FLAGS.batch_size, replace=False)
        started = time.process_time()
        points = attack(module, images[ids], labels[ids], step)
        seconds.append(time.process_time() - started)
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(points), labels[ids]).backward()
        optimiser.step()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    row = {
        "Network": name,
        "Attack": attack.__name__,
        "First call, CPU s": f"{seconds[0]:.2f}",
        "Median call, CPU ms": f"{1000 * np.median(seconds[1:]):.0f}",
        "Growth after the first tenth, MB": f"{peaks[-1] - peaks[steps // 10]:.0f}",
        "Robust": "",
    }
    if steps >= 100:
        test = images[:held_out], labels[:held_out]
        report = a3jax.evaluate(module, *test, eps=EPS, budget="quick", progress=False)
        row["Robust"] = f"{report.robust_count} of {held_out}"
    return row


def main(_: list[str]) -> None:
    pixels, digits = demo.load_digits()
    images, labels = torch.tensor(pixels).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(digits).long()
    jobs = [("tiny", FLAGS.steps), ("small", FLAGS.timed_steps), ("large", FLAGS.timed_steps // 5)]
    rows = (
        trained(name, attack, steps, images, labels)
        for name, steps in jobs
        if steps
        for attack in (ours, by_hand)
    )
    reference.tabulate(rows, FLAGS.out)


if __name__ == "__main__":
    flags.DEFINE_integer("steps", 200, "Training steps of the tiny network.")
    flags.DEFINE_integer(
        "timed_steps", 20, "Those of the small one, which is only timed. The large takes a fifth."
    )
    flags.DEFINE_integer("batch_size", 64, "Images in a step.")
    flags.DEFINE_string("out", None, "A CSV file for the table.")
    launch.run(main)
