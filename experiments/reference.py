"""The folder of real checkpoints, test sets and peers' results that docs/development.md describes."""

import dataclasses
import fractions
import os
import runpy
from pathlib import Path
from typing import Any, Self

import numpy as np

import a3jax
from a3jax import convert, data, models

VARIABLE = "A3JAX_REFERENCE_DIR"
# The Linf radius that each was trained for.
MODELS = {
    "mnist_trades": "0.3",
    "mnist_wk17a": "0.1",
    "mnist_madry_tiny": "0.3",
    "cifar10_cnn_a_adv": "2/255",
    "cifar10_resnet3b2_bn": "4/255",
    "cifar10_resnet20_pgd_at": "8/255",
}


def default_folder() -> str:
    return os.environ.get(VARIABLE, "")


def find(pattern: str) -> Path:
    """The file of that name in the reference folder."""
    folder = default_folder()
    if not folder or not (found := sorted(Path(folder).expanduser().absolute().glob(pattern))):
        raise a3jax.InputError(f"Give a --reference_dir, or set {VARIABLE} to one, that holds {pattern}.")
    return found[0]


def dataset_of(model: str) -> str:
    return model.partition("_")[0]


def cost(report: a3jax.Report) -> int:
    """Forward and backward passes, divided by two."""
    return (report.forward_passes + report.backward_passes) // 2


@dataclasses.dataclass(frozen=True)
class Setting:
    """A reference model, a threat model and the first n images of its test set."""

    model: str
    norm: str = "Linf"
    eps: str = "0"
    n: int = 10_000

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses "model:norm:eps:n"."""
        try:
            model, norm, eps, n = text.split(":")
            return cls(model, norm, eps, int(n))
        except ValueError as error:
            raise a3jax.InputError(f"Write {text!r} as model:norm:eps:n.") from error

    @property
    def radius(self) -> float:
        return float(fractions.Fraction(self.eps))

    @property
    def checkpoint(self) -> Path:
        return find(f"models/{self.model}.*")

    @property
    def data_file(self) -> Path:
        return find(f"data/{dataset_of(self.model)}_test.npz")

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """The images as uint8 NHWC, and their labels."""
        return data.load_npz(self.data_file, self.n)

    def load(self) -> Any:
        """The model for JAX."""
        if self.model in models.ARCHITECTURES:
            return models.load_checkpoint(self.model, self.checkpoint)
        return a3jax.from_torch(self.module(), self.data()[0].shape[1:])

    def evaluate(self, **options: Any) -> a3jax.Report:
        defaults: dict[str, Any] = {"norm": self.norm, "eps": self.radius, "progress": False}
        return a3jax.evaluate(self.load(), *self.data(), **defaults | options)

    def module(self) -> Any:
        """The model for PyTorch. The harder ones exist only in that form, in the reference folder."""
        import torch

        from experiments import torch_networks

        if self.model not in models.ARCHITECTURES:
            return runpy.run_path(str(find("hard_models.py")))["load"](self.model)
        module, weights = torch_networks.build(self.model), convert.read_checkpoint(self.checkpoint)
        module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return module


def as_tensors(images: np.ndarray, labels: np.ndarray) -> tuple[Any, Any]:
    """uint8 NHWC images and their labels, as PyTorch takes them."""
    import torch

    return torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels).long()
