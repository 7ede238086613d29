"""How robust is your image classifier? Start with `evaluate`."""

from a3jax import attacks, hub, kernels
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.goal import top_k
from a3jax.core.threat import Threat
from a3jax.evaluation.dry_run import check
from a3jax.evaluation.evaluate import evaluate, minimal_distances
from a3jax.evaluation.identity.description import Description
from a3jax.evaluation.reports.report import Distances, Finding, Report
from a3jax.evaluation.reports.storage import load_report
from a3jax.evaluation.running.progress import Update
from a3jax.evaluation.verify import verify
from a3jax.pure import Perturbation, perturb, pgd
from a3jax.pytorch import from_torch
from a3jax.robustbench import benchmark
from a3jax.version import __version__
from a3jax.zoo import load_model

__all__ = [
    "Classifier",
    "Description",
    "Distances",
    "Finding",
    "InputError",
    "Perturbation",
    "Report",
    "Threat",
    "Update",
    "__version__",
    "attacks",
    "benchmark",
    "check",
    "evaluate",
    "from_torch",
    "hub",
    "kernels",
    "load_model",
    "load_report",
    "minimal_distances",
    "perturb",
    "pgd",
    "top_k",
    "verify",
]
