"""What counts as a break: any wrong class, or only a chosen one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.pytrees import traced_fields

# Stands in for infinite logits. Differences of it still fit in float32.
HUGE = 1e30


@traced_fields
class Goal:
    """The goal for one image on the device, or for each image of a batch.

    Attributes:
        target: The only class that counts. With None, every class but the label does.
        given: What a user's loss function gets in place of the label, if that is not a class number.
    """

    label: Any
    target: Any = None
    given: Any = None

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Any) -> "Goal":
        return jax.tree.map(lambda array: array[rows], self)

    def is_met(self, predictions: Any) -> Any:
        """A prediction of -1 stands for NaN logits, which are wrong but are no class."""
        return predictions != self.label if self.target is None else predictions == self.target

    def margin(self, logits: jax.Array) -> jax.Array:
        """For one image: how far the goal is met. It is the best wrong logit less the true one, or the
        target's logit less the best other one."""
        if self.target is None:
            return _lead_over(logits, self.label)
        return -_lead_over(logits, self.target)

    def judge(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For one image's logits, which need not be finite: the margin, and whether the goal is met."""
        undefined, logits = jnp.isnan(logits).any(), jnp.nan_to_num(logits, posinf=HUGE, neginf=-HUGE)
        met = self.is_met(jnp.where(undefined, -1, jnp.argmax(logits)))
        return jnp.where(undefined, jnp.where(met, jnp.inf, -jnp.inf), self.margin(logits)), met

    def gaps(self, logits: jax.Array) -> jax.Array:
        """For one image: how near each class is to meeting the goal."""
        if self.target is None:
            return logits - logits[self.label]
        return jnp.where(jnp.arange(logits.size) == self.target, self.margin(logits), -jnp.inf)

    def rivals(self, logits: Any, depth: int | None = None) -> Any:
        """For a batch of NumPy or JAX logits: each image's wrong classes, the likeliest first, or its target.

        With a `depth`, a NumPy batch may have only so many ranks in order.
        """
        library, classes = logits.__array_namespace__(), logits.shape[1]
        if self.target is not None:
            return library.repeat(self.target[:, None], classes - 1, axis=1)
        keys = library.where(library.arange(classes) == self.label[:, None], np.inf, -logits)
        if depth is None or classes <= 2 * depth:
            return library.argsort(keys, axis=1, stable=True)[:, :-1].astype(np.int32)
        order = np.argpartition(keys, (depth, classes - 1), axis=1)
        top = np.sort(order[:, :depth])
        order[:, :depth] = np.take_along_axis(top, np.take_along_axis(keys, top, 1).argsort(stable=True), 1)
        return order[:, :-1].astype(np.int32)

    def batch_gaps(self, logits: np.ndarray) -> np.ndarray:
        """`gaps` for a batch on the host, with -inf for the classes that can't meet the goal."""
        rows, logits = np.arange(len(self)), np.nan_to_num(logits, posinf=HUGE, neginf=-HUGE)
        own = self.label if self.target is None else self.target
        gaps = logits - logits[rows, own][:, None]
        gaps[rows, own] = -np.inf
        if self.target is not None:
            margins, gaps[:] = -gaps.max(axis=1), -np.inf
            gaps[rows, own] = margins
        return gaps


def _lead_over(logits: jax.Array, own: jax.Array) -> jax.Array:
    rival = jnp.argmax(jnp.where(jnp.arange(logits.size) == own, -jnp.inf, logits))
    return logits[rival] - logits[own]
