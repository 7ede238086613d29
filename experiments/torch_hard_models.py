"""Evaluates the reference folder's harder PyTorch models as they are, and has PyTorch confirm the witnesses.

python -m experiments.torch_hard_models    # needs onnx
"""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from absl import app, flags

import a3jax
from experiments import reference

THREATS = {
    "mnist_wong_fgsm": ("Linf", "0.3"),
    "mnist_cnn_a_adv": ("Linf", "0.3"),
    "mnist_ddn_l2": ("L2", "2.0"),
    "mnist_bnn": ("Linf", "0.1"),
    "cifar10_vit": ("Linf", "2/255"),
    "cifar10_lwta": ("Linf", "8/255"),
    "cifar10_pni": ("Linf", "8/255"),
}
_PASSES_PER_GRADIENT = 20  # of a randomised model, each of which counts against the budget
_DRAWS = 100
# Two shares of 100 draws each differ by less than this, at four standard deviations.
_SAMPLING = 4 * (0.5 / _DRAWS) ** 0.5


def evaluated(name: str, folder: Path, count: int, budget: int) -> dict[str, Any]:
    setting = reference.Setting(name, *THREATS[name], count)
    module = runpy.run_path(str(folder / "hard_models.py"))["load"](name)
    pixels, labels = setting.data(folder)
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    model = a3jax.from_torch(module, images.shape[1:], channels_first=True)
    passes = budget * (_PASSES_PER_GRADIENT if model.stochastic else 1)
    report = a3jax.evaluate(
        module, images, labels, setting.norm, setting.radius, budget=passes, progress=False
    )

    points, broken = torch.tensor(np.array(report.adversarial)), report.status == "broken"
    torch.manual_seed(0)
    draws = [module(points).argmax(1).numpy() == labels for _ in range(_DRAWS if report.stochastic else 1)]
    right, slack = np.mean(draws, axis=0), _SAMPLING * report.stochastic
    distances = (points - images).flatten(1).norm(np.inf if setting.norm == "Linf" else 2, 1).numpy()
    is_inside = (distances <= setting.radius + 1e-6) & (points == points.clip(0, 1)).flatten(1).all(1).numpy()
    confirmed = broken & is_inside & (right <= 0.5 + slack)
    same_accuracy = abs(right.mean() - report.robust_accuracy) <= slack / count**0.5 + 1e-9
    return {
        "model": name,
        "runs in": "JAX" if model.original and model.original.is_translated else "PyTorch",
        "random": "yes" if report.stochastic else "no",
        "clean": f"{report.clean_accuracy:.1%}",
        "robust": f"{report.robust_accuracy:.1%}",
        "robust in PyTorch": f"{right.mean():.1%}",
        "witnesses confirmed": f"{confirmed.sum()} of {broken.sum()}",
        "agrees": "yes" if same_accuracy and (confirmed == broken).all() else "NO",
    }


def main(_: list[str]) -> None:
    options = flags.FLAGS
    folder, names = Path(options.reference_dir), options.models or THREATS
    reference.tabulate((evaluated(name, folder, options.n, options.steps) for name in names), options.out)


if __name__ == "__main__":
    reference.define_flags()
    flags.DEFINE_integer("n", 16, "How many test images to take.")
    flags.DEFINE_integer("steps", 20, "The most gradients for each image.")
    app.run(main)
