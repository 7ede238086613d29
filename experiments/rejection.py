"""`reject_class` against what one would do without it: a targeted run for each class, and an adaptive PGD.

The demo model rejects an image unless some class has a given probability. It is tried with three
ways to compute the reject class's logit.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import a3jax
from a3jax import demo
from experiments import launch

EPS, CONFIDENCE, REJECT, PGD_STEPS = 0.15, 0.9, 10, 100


def _shortfall(logits: jax.Array) -> jax.Array:
    return CONFIDENCE - jax.nn.softmax(logits).max(axis=1)


REJECT_LOGITS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "log-sum-exp": lambda z: jax.nn.logsumexp(z, axis=1) + np.log(CONFIDENCE),
    "steep": lambda z: z.max(axis=1) + 100 * _shortfall(z),
    "step": lambda z: jnp.where(_shortfall(z) > 0, 1e4, -1e4),
}


def rejecting(reject_logit: str) -> Any:
    model = demo.load_model()
    return lambda x: jnp.column_stack([logits := model(x), REJECT_LOGITS[reject_logit](logits)])


def without_reject_class(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """The images that the targeted runs or the PGD break, and the gradients that both take."""
    model, defended, key = demo.load_model(), rejecting("log-sum-exp"), jax.random.key(0)
    targets = [(labels + shift) % 10 for shift in range(1, 10)]
    runs = [a3jax.evaluate(defended, images, labels, eps=EPS, targets=t, progress=False) for t in targets]

    @jax.jit
    def pgd_breaks(target: jax.Array) -> jax.Array:
        """Which images PGD breaks by raising the target's probability, which the defence looks at."""
        points = a3jax.pgd(model, images, labels, key, eps=EPS, steps=PGD_STEPS, targets=target)
        return (defended(points).argmax(axis=1) == target) & (runs[0].status != "misclassified")

    broken = np.any([run.status == "broken" for run in runs] + list(map(pgd_breaks, targets)), axis=0)
    return broken, sum(run.backward_passes + PGD_STEPS * len(images) for run in runs)


def rows() -> Iterator[launch.Row]:
    images, labels = demo.load_digits()
    known, gradients = without_reject_class(images, labels)
    yield {"Attack": "targeted runs and PGD", "Broken": known.sum(), "Missed": "", "Gradients": gradients}
    for name in REJECT_LOGITS:
        report = a3jax.evaluate(rejecting(name), images, labels, eps=EPS, reject_class=REJECT, progress=False)
        broken = report.status == "broken"
        yield {
            "Attack": f"reject_class, {name}",
            "Broken": broken.sum(),
            "Missed": (known & ~broken).sum(),
            "Gradients": report.backward_passes,
        }


if __name__ == "__main__":
    launch.tabulate(rows)
