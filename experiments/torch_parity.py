"""Compares `a3jax.from_torch` with PyTorch: predictions, logits and input gradients."""

from typing import Any

import jax
import numpy as np
import torch
from absl import flags
from torch import nn

import a3jax
from a3jax import data, hub
from experiments import launch, reference

_LOGIT_LIMIT, _GRADIENT_LIMIT = 1e-4, 1e-2


def both_passes(model: a3jax.Classifier, network: nn.Module, images: np.ndarray) -> tuple[Any, Any]:
    """Logits and the input gradient of a random mixture of them: ours, then PyTorch's."""
    points = torch.tensor(images, requires_grad=True)
    logits = network(points.permute(0, 3, 1, 2).contiguous())
    slopes = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    (gradient,) = torch.autograd.grad(logits, points, torch.from_numpy(slopes))

    def passes(params: Any, images: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, pull_back = jax.vjp(lambda x: model.apply(params, x), images)
        return logits, pull_back(slopes)[0]

    with jax.default_matmul_precision("highest"):
        ours = jax.device_get(jax.jit(passes)(model.params, images, slopes))
    return ours, (logits.detach().numpy(), gradient.numpy())


def compare(name: str) -> launch.Row:
    if hub.is_name(name):
        published, folder = hub.load_model(name), reference.find("data/imagenet_val")
        options: Any = {"labels": folder.with_suffix(".csv"), "preprocessing": published.preprocessing}
        network, (images, _) = published.module, data.load_files(folder, **options)
    else:
        setting = reference.Setting(name, n=100)
        network, images = setting.module(), setting.data()[0]
    model = a3jax.from_torch(network, images.shape[1:])
    (logits, gradient), (expected, true_gradient) = both_passes(model, network, images[:] / np.float32(255))
    logit_error = np.abs(logits - expected).max() / np.abs(expected).max()
    gradient_error = np.linalg.norm(gradient - true_gradient) / np.linalg.norm(true_gradient)
    same = logits.argmax(1) == expected.argmax(1)
    agrees = same.all() and logit_error < _LOGIT_LIMIT and gradient_error < _GRADIENT_LIMIT
    return {
        "Model": name,
        "Runs in": "PyTorch" if model.notes else "JAX",
        "Same predictions": f"{same.sum()} of {len(same)}",
        "Logit error": f"{logit_error:.0e}",
        "Gradient error": f"{gradient_error:.0e}",
        "Agrees": "yes" if agrees else "NO",
    }


if __name__ == "__main__":
    names = flags.DEFINE_list("models", [*reference.MODELS], "Reference models, timm/NAME or hf/OWNER/NAME.")
    launch.tabulate(lambda: map(compare, names.value))
