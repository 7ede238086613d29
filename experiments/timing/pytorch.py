"""PyTorch's side: bare gradients, PGD as people write it, and pyautoattack."""

import itertools
import time
from typing import Any

import torch
from torch import nn

from experiments import reference
from experiments.launch import Row
from experiments.reference import Setting

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BATCH_SIZES = {"cpu": (8, 16, 32, 64, 128, 250), "cuda": (128, 250, 500, 1000)}[DEVICE]
# A larger batch is not tried once one step takes this many seconds.
_LONGEST_STEP = 3.0


def hardware() -> Row:
    """Describes PyTorch's device, with the platform named as JAX would name it."""
    return {"platform": "gpu" if DEVICE == "cuda" else "cpu", "description": f"PyTorch {torch.__version__}"}


def _inputs(setting: Setting, channels_last: bool) -> tuple[Any, Any, Any, Any]:
    """The module, the images and the labels on the device, and the memory format that the module takes."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = setting.module().requires_grad_(False).to(DEVICE, memory_format=layout)
    images, labels = reference.as_tensors(*setting.data())
    return module, images.to(DEVICE), labels.to(DEVICE), layout


def gradients(setting: Setting, seconds: float, batch_size: int, channels_last: bool = False) -> Row:
    """Bare input gradients per second, with no attack around them."""
    module, images, _, layout = _inputs(setting, channels_last)
    batch = images[torch.arange(batch_size) % len(images)].contiguous(memory_format=layout).requires_grad_()

    def step() -> None:
        (gradient,) = torch.autograd.grad(module(batch)[:, 0].sum(), batch)
        gradient[0, 0, 0, 0].item()  # waits for a GPU

    step()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds or not steps:
        step()
        steps += 1
    return {"PyTorch's gradients/s": round(steps * batch_size / elapsed, 1)}


def best_tuning(setting: Setting, seconds: float) -> tuple[int, bool]:
    """The fastest batch size, and whether channels come last. Each pair is tried for so many seconds."""
    rates: dict[tuple[int, bool], float] = {}
    for size, channels_last in itertools.product(_BATCH_SIZES, (False, True)):
        if not rates or size / max(rates.values()) < _LONGEST_STEP:
            (rates[size, channels_last],) = gradients(setting, seconds, size, channels_last).values()
    return max(rates, key=rates.__getitem__)


def autoattack(setting: Setting, steps: int | None, batch_size: int, channels_last: bool = False) -> Row:
    """pyautoattack's standard version. `steps` cuts each of its attacks to so many steps or queries."""
    import pyautoattack

    module, images, labels, layout = _inputs(setting, channels_last)

    def model(points: torch.Tensor) -> torch.Tensor:
        # pyautoattack takes views of its points and gradients, so outside the network both stay NCHW.
        points = points.clone(memory_format=layout)
        if points.requires_grad:
            points.register_hook(torch.Tensor.contiguous)
        return module(points)

    started = time.perf_counter()
    attack = pyautoattack.AutoAttack(
        model, norm=setting.norm, eps=setting.radius, seed=0, version="standard", device=DEVICE
    )
    if steps:
        attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = attack.square.n_queries = steps
    points, _ = attack.run_standard_evaluation(images, labels, batch_size=batch_size)
    seconds = round(time.perf_counter() - started, 2)
    return {"pyautoattack's seconds": seconds, "Its robust": int((model(points).argmax(1) == labels).sum())}


def plain_pgd(
    module: nn.Module, x: Any, y: Any, eps: float, steps: int, step_size: float, start: Any = None
) -> torch.Tensor:
    """Linf PGD on the module's own gradient. If it has none, the images stay as they are."""
    point = x if start is None else start
    for _ in range(steps):
        point = point.detach().requires_grad_()
        loss = nn.functional.cross_entropy(module(point), y)
        gradient = torch.autograd.grad(loss, point, allow_unused=True)[0] if loss.requires_grad else None
        if gradient is None:
            return x
        point = (point.detach() + step_size * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return point
