"""Median minimal distances, beside those of Foolbox's FMN and DDN. It needs the benchmark extra."""

from collections.abc import Iterator

import foolbox
import numpy as np

import a3jax
from experiments import launch, reference

MODELS, IMAGES = ("mnist_madry_tiny", "mnist_wk17a", "cifar10_cnn_a_adv"), 200
FOOLBOX_STEPS = 1000
FOOLBOX_ATTACKS = {
    "Linf": {"FMN": foolbox.attacks.LInfFMNAttack},
    "L2": {"FMN": foolbox.attacks.L2FMNAttack, "DDN": foolbox.attacks.DDNAttack},
}


def foolbox_distances(setting: reference.Setting, attack: foolbox.Attack) -> np.ndarray:
    """Each image's distance, in PyTorch, or infinity where the attack failed."""
    images, labels = reference.as_tensors(*setting.data())
    model = foolbox.PyTorchModel(setting.module().requires_grad_(False), bounds=(0, 1))
    points, _, broken = attack(model, images, labels, epsilons=None)
    return np.where(broken, (points - images).flatten(1).norm(float(setting.norm[1:]), dim=1), np.inf)


def measure(setting: reference.Setting) -> launch.Row:
    found = a3jax.minimal_distances(setting.load(), *setting.data(), setting.norm, progress=False)
    correct = found.distances > 0
    theirs = {
        name: foolbox_distances(setting, attack(steps=FOOLBOX_STEPS))[correct]
        for name, attack in FOOLBOX_ATTACKS[setting.norm].items()
    }
    return {
        "Model": setting.model,
        "Norm": setting.norm,
        "Ours": f"{found.median:.4g}",
        **{name: f"{np.median(theirs[name]):.4g}" if name in theirs else "" for name in ("FMN", "DDN")},
        "Ours is nearer": f"{np.mean(found.distances[correct] < np.min([*theirs.values()], axis=0)):.0%}",
    }


def rows() -> Iterator[launch.Row]:
    return (measure(reference.Setting(model, norm, n=IMAGES)) for model in MODELS for norm in FOOLBOX_ATTACKS)


if __name__ == "__main__":
    launch.tabulate(rows)
