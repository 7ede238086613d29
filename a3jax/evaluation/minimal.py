"""`minimal_distances`: each image's smallest perturbation that is found to break it."""

from collections.abc import Mapping
from typing import Any, cast

from a3jax.attacks.minimal import Minimal
from a3jax.core.classifier import Model
from a3jax.core.goal import GoalChoice
from a3jax.evaluation.inputs.request import Arguments
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.running.conduct import conduct
from a3jax.evaluation.running.progress import ProgressChoice
from a3jax.output.folders import StrPath


def minimal_distances(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: str = "L2",
    *,
    budget: float = Minimal.budget,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: StrPath | None = None,
    progress: ProgressChoice = True,
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
    source: Mapping[str, Any] | None = None,
    all_hosts: bool = True,
) -> Distances:
    """Finds each image's nearest misclassified point, and so the robust accuracy at every radius.

    It takes models and data, resumes and uses devices and hosts as `evaluate` does, and the arguments
    that are not listed here mean the same. The search runs in float32.

    Args:
        norm: "Linf", "L2", "L1", "L0", "L0-entries" or "patch".
        budget: The most gradients for each image.

    Raises:
        InputError: An argument can't be used, or the model is randomised or has no gradient.
    """
    arguments = Arguments.among(locals(), attack=Minimal(budget), budget=None, precision="float32")
    return cast(Distances, conduct(arguments, out_dir, progress, source, all_hosts))
