"""Runs a kernel on one try, as two pure functions: `start` and `advance`. It keeps the try's best point."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys, losses
from a3jax.core.threat import Threat
from a3jax.kernels import contract
from a3jax.kernels.base import Kernel, Query, Reply, Task, select
from a3jax.kernels.observation import Health, Observation

# A point on the boundary must cross it by this share of the largest logit, so that every device agrees.
_CLEARANCE = 2e-5


class Record(NamedTuple):
    """The best point that a try has found so far."""

    point: jax.Array
    logits: jax.Array
    margin: jax.Array
    misclassified: jax.Array
    clearly_misclassified: jax.Array
    found_at: jax.Array  # the try's pass that found the point
    best_gaps: jax.Array  # for each class, over all passes
    direction: jax.Array  # ODI's, if the try has one
    health: jax.Array

    @classmethod
    def empty(cls, clean: Any, classes: int) -> "Record":
        """For a batch that has not been searched yet."""

        def full(value: Any, *shape: int, dtype: Any = np.float32) -> Any:
            return np.full((clean.shape[0], *shape), value, dtype)

        return cls(
            point=clean,
            logits=full(0, classes),
            margin=full(-np.inf),
            misclassified=full(0),
            clearly_misclassified=full(False, dtype=bool),
            found_at=full(0, dtype=np.int32),
            best_gaps=full(-np.inf, classes),
            direction=full(0, classes),
            health=full(0, len(Health), dtype=np.int32),
        )


class Running(NamedTuple):
    """A kernel's settings and state in each row."""

    kernel: Kernel
    state: Any


class Position(NamedTuple):
    """Where a row is in its try."""

    try_step: Any
    kernel_step: Any
    wants_gradient: Any


def start(kernel: Kernel, threat: Threat, task: Task, point: jax.Array, key: jax.Array) -> tuple[Query, Any]:
    """One row's first query and state, in 32-bit types."""
    threat = threat.around(task.clean, task.mask)
    query, state = contract.first(kernel, threat, task, point, keys.fold(key))
    return jax.tree.map(lambda x: jnp.asarray(x, narrow_type(jnp.result_type(x))), (query, state))


def advance(
    gap_error: jax.Array,
    threat: Threat,
    task: Task,
    record: Record,
    query: Query,
    running: Running,
    seen: Observation,
    at: Position,
) -> tuple[Record, Query, Any]:
    """Records what the model made of one row's query, and takes the kernel's next step."""
    kernel, state = running
    threat = threat.around(task.clean, task.mask)
    counts = threat.holds(query.point, task.clean) if kernel.leaves_ball else jnp.bool_(True)
    margin = seen.margin - gap_error - _CLEARANCE * jnp.abs(jnp.max(seen.logits))
    wrong, was_wrong = seen.misclassified, record.misclassified
    # Within the search's own error a claim would often be rejected, so such a point waits for the try's end.
    clear = seen.clearly_misclassified & (seen.margin > gap_error)
    improves = seen.margin > record.margin
    if kernel.minimises:  # it claims no witness until it ends
        wrong, clear = jnp.where(margin > 0, wrong, 0), jnp.bool_(False)
        nearer = threat.length(query.point - task.clean) < threat.length(record.point - task.clean)
        improves = jnp.where(wrong > 0, nearer, improves)
    # A tie can be a misclassification, so that comes before the margin.
    better = counts & ((wrong > was_wrong) | ((wrong == was_wrong) & improves))
    found = record._replace(
        point=query.point,
        logits=seen.logits,
        margin=seen.margin,
        misclassified=wrong,
        clearly_misclassified=clear,
        found_at=at.try_step,
    )
    gaps = jnp.where(counts, task.goal.gaps(seen.logits), -jnp.inf)
    # One program serves both kinds of pass, so a forward pass comes with a stand-in for the gradient.
    wanted = (at.wants_gradient > 0) | (jnp.arange(len(Health)) == Health.NON_FINITE_LOGITS)
    gradient = threat.movable(jnp.where(at.wants_gradient > 0, seen.gradient, 0))  # type: ignore[arg-type]
    new_record = select(better, found, record)._replace(
        best_gaps=jnp.maximum(record.best_gaps, gaps),
        direction=query.objective.weights if kernel.diversifies else record.direction,
        health=record.health + jnp.where(wanted, seen.health, 0),
    )
    crossed = (wrong > 0.5) & ((gap_error == 0) | (seen.margin > gap_error))
    reply = Reply(seen.loss, crossed, gradient, gap_error, margin)
    asked, after = contract.following(kernel, threat, task, query, state, reply, at.kernel_step)
    asked = asked._replace(route=seen.route)
    if task.rule.balances:
        objective = losses.with_memory(asked.objective, query.objective, seen.logits, task.goal)
        asked = asked._replace(objective=objective)
    return jax.tree.map(
        lambda new, old: jnp.asarray(new, old.dtype), (new_record, asked, after), (record, query, state)
    )


def narrow_type(dtype: np.dtype) -> Any:
    """The 32-bit type, which the search uses in JAX's 64-bit mode too."""
    return {"f": np.float32, "i": np.int32}.get(dtype.kind, dtype)
