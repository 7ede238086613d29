"""`reject_class` against what one would do without it: a targeted run for each class, and an adaptive PGD.

The demo model rejects an image unless some class has a given probability. Three reject logits say so.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import a3jax
from a3jax import demo
from a3jax.output import tables

IMAGES = flags.DEFINE_integer("n", 500, "How many of the demo's digits.")
EPS = flags.DEFINE_float("eps", 0.15, "The Linf radius.")
CONFIDENCE = flags.DEFINE_float("confidence", 0.9, "The least probability that is accepted.")
REJECT, PGD_STEPS = 10, 100


def _shortfall(logits: jax.Array) -> jax.Array:
    return CONFIDENCE.value - jax.nn.softmax(logits).max(axis=1)


REJECT_LOGITS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "log-sum-exp": lambda z: jax.nn.logsumexp(z, axis=1) + np.log(CONFIDENCE.value),
    "steep": lambda z: z.max(axis=1) + 100 * _shortfall(z),
    "step": lambda z: jnp.where(_shortfall(z) > 0, 1e4, -1e4),
}


def rejecting(reject_logit: Callable[[jax.Array], jax.Array]) -> Any:
    model = demo.load_model()
    return lambda x: jnp.column_stack([logits := model(x), reject_logit(logits)])


def by_hand(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The images that the targeted runs and the PGD break, and the gradients that both take."""
    model, defended = demo.load_model(), rejecting(REJECT_LOGITS["log-sum-exp"])
    targets = [(labels + shift) % 10 for shift in range(1, 10)]
    runs = [
        a3jax.evaluate(defended, images, labels, eps=EPS.value, targets=t, progress=False) for t in targets
    ]

    @jax.jit
    def is_broken(target: jax.Array) -> jax.Array:
        """By raising the target's probability, which is what the defence looks at."""
        points = a3jax.pgd(
            model, images, labels, jax.random.key(0), eps=EPS.value, steps=PGD_STEPS, targets=target
        )
        return defended(points).argmax(axis=1) == target

    targeted = np.any([run.status == "broken" for run in runs], axis=0)
    adaptive = np.any(list(map(is_broken, targets)), axis=0) & (runs[0].status != "misclassified")
    return targeted, adaptive, sum(run.backward_passes for run in runs) + 9 * PGD_STEPS * len(images)


def main(_: list[str]) -> None:
    images, labels = (array[: IMAGES.value] for array in demo.load_digits())
    targeted, adaptive, gradients = by_hand(images, labels)
    known = targeted | adaptive
    rows = [
        ("nine targeted runs", targeted.sum(), "", ""),
        ("adaptive PGD", adaptive.sum(), "", ""),
        ("both", known.sum(), "", gradients),
    ]
    for name, reject_logit in REJECT_LOGITS.items():
        report = a3jax.evaluate(
            rejecting(reject_logit), images, labels, eps=EPS.value, reject_class=REJECT, progress=False
        )
        broken = report.status == "broken"
        rows.append((f"reject_class, {name}", broken.sum(), (known & ~broken).sum(), report.backward_passes))
    columns = "Attack", "Wrong and accepted", "Missed of both", "Gradients"
    print(tables.markdown(dict(zip(columns, row, strict=True)) for row in rows))


if __name__ == "__main__":
    app.run(main)
