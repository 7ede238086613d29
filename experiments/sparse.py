"""Robust counts under the sparse threats, and under a patch those of masked PGD at every second position."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from absl import flags

import a3jax
from a3jax import attacks, kernels
from experiments import launch, reference

_L0_MODELS = {"mnist_trades": "L0", "mnist_madry_tiny": "L0", "cifar10_resnet3b2_bn": "L0-entries"}
_RADII, _IMAGES, _BUDGET = (4, 5, 8, 12), 200, 300
_PATCH = reference.Setting("cifar10_resnet3b2_bn", "patch", "5", _IMAGES)


@kernels.traced_fields
class MaskedPgd(kernels.Kernel):
    """PGD on the margin within one window of an (H, W, C) image, with a step that falls along a cosine."""

    top: int = 0
    left: int = 0
    steps: int = 20

    norms = ("patch",)
    projects = True

    def passes(self, classes: int) -> Sequence[bool]:
        return [True] * self.steps + [False]

    def init(self, threat: Any, task: Any, start: Any, key: Any) -> tuple[kernels.Query, None]:
        return kernels.Query(start, task.aim()), None

    def step(self, threat: Any, task: Any, query: Any, state: None, reply: Any, index: Any) -> Any:
        rows = jnp.arange(task.clean.shape[0])[:, None, None] - self.top
        columns = jnp.arange(task.clean.shape[1])[:, None] - self.left
        window = (rows >= 0) & (rows < threat.eps) & (columns >= 0) & (columns < threat.eps)
        size = (1 + jnp.cos(jnp.pi * index / self.steps)) / 2
        return query._replace(point=threat.clip(query.point + size * window * jnp.sign(reply.gradient))), None


@dataclasses.dataclass(frozen=True)
class EveryPosition(attacks.Attack):
    size: int = 32
    name: str = "masked-pgd"

    def rounds(self, ledger: attacks.Ledger) -> Iterator[attacks.Round]:
        places = range(0, self.size - int(ledger.threat.eps) + 1, 2)
        for number, corner in enumerate(itertools.product(places, places)):
            tries = attacks.Tries(ledger.survivors, (MaskedPgd(*corner),))
            yield attacks.Round(self.name, number, "", (tries,))


def l0_rows() -> Iterator[launch.Row]:
    for model, norm in _L0_MODELS.items():
        setting = reference.Setting(model, norm, n=_IMAGES)
        reports = [setting.evaluate(eps=eps, budget=_BUDGET) for eps in _RADII]
        found = a3jax.minimal_distances(setting.load(), *setting.data(), norm, budget=_BUDGET, progress=False)
        yield {
            "Model": model,
            "Radii": ", ".join(map(str, _RADII)),
            "evaluate": ", ".join(str(report.robust_count) for report in reports),
            "minimal_distances": ", ".join(str(found.robust_at(eps).sum()) for eps in _RADII),
        }


def patch_rows() -> Iterator[launch.Row]:
    for attack in ("a3-plus", EveryPosition()):
        report = _PATCH.evaluate(attack=attack)
        yield {"Attack": report.attack, "Robust": report.robust_count, "Cost": reference.cost(report)}


if __name__ == "__main__":
    threat = flags.DEFINE_enum("threat", "L0", ["L0", "patch"], "Which table to make.")
    launch.tabulate(lambda: l0_rows() if threat.value == "L0" else patch_rows())
