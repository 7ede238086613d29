"""The step that every search takes, as pure functions of a batch. `evaluate` and `perturb` both drive it.

A driver makes the `first_rows`, calls `begin` when a kernel starts, and then alternates a pass of the model
with `advance`, which keeps each try's best point.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys, losses
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, select
from a3jax.kernels.contract import checked_call, checked_step
from a3jax.kernels.observation import Health, Observation, margin_query

# A point on the boundary must cross it by this share of the largest logit, so that every device agrees.
_CLEARANCE = 2e-5


class Record(NamedTuple):
    """The best point that a try has found so far."""

    point: Any
    logits: Any
    margin: Any
    misclassified: Any  # a share of the model's draws
    clearly_misclassified: Any  # by more than rounding, so that the try claims the point as a witness
    found_at: Any  # the try's pass that found the point
    best_gaps: Any  # for each class, over all passes
    direction: Any  # ODI's direction among the logits, if the try has one
    health: Any


class Rows(NamedTuple):
    """The state of a batch of tries, apart from that of their kernels. Each try is a row."""

    task: Task
    record: Record
    query: Query


class Running(NamedTuple):
    """A kernel's settings and state in each row."""

    kernel: Kernel
    state: Any


class Position(NamedTuple):
    """Where a row is in its try."""

    try_step: Any
    kernel_step: Any
    wants_gradient: Any


class Axes(NamedTuple):
    """The `vmap` axes of the threat and the kernel: 0 if each row has its own, and None if all share one."""

    threat: Any = None
    kernel: int | None = 0  # also the axis of the `Position`


def first_rows(task: Task, start: Any = None) -> Rows:
    """The rows of tries that have not begun. They start from the clean images unless `start` is given."""
    count, classes = task.clean.shape[0], task.classes
    record = Record(
        point=task.clean,
        logits=np.zeros((count, classes), np.float32),
        margin=np.full(count, -np.inf, np.float32),
        misclassified=np.zeros(count, np.float32),
        clearly_misclassified=np.zeros(count, bool),
        found_at=np.zeros(count, np.int32),
        best_gaps=np.full((count, classes), -np.inf, np.float32),
        direction=np.zeros((count, classes), np.float32),
        health=np.zeros((count, len(Health)), np.int32),
    )
    return Rows(task, record, margin_query(task.clean if start is None else start, classes))


def begin(threat: Threat, rows: Rows, kernel: Kernel, keys: jax.Array, axes: Axes) -> tuple[Rows, Running]:
    """Starts a kernel on every row, from where the row's last kernel ended."""
    start = jax.vmap(start_row, (axes.kernel, axes.threat, 0, 0, 0))
    query, state = start(kernel, threat, rows.task, rows.query.point, keys)
    if query.route is None:
        query = query._replace(route=rows.query.route)
    return rows._replace(query=query), Running(kernel, state)


def start_row(kernel: Kernel, threat: Threat, task: Task, point: jax.Array, key: Any) -> tuple[Query, Any]:
    """One row's first query and state, in 32-bit types."""
    first = checked_call(kernel, "init", threat.around(task.clean, task.mask), task, point, keys.fold(key))
    return jax.tree.map(lambda x: jnp.asarray(x, narrow_type(jnp.result_type(x))), first)


def advance(
    threat: Threat, gap_error: Any, rows: Rows, running: Running, seen: Observation, at: Position, axes: Axes
) -> tuple[Rows, Running]:
    """Records what the model made of each row's query, and takes the kernel's next step."""
    step = jax.vmap(_advance_row, (axes.threat, None, 0, axes.kernel, 0, 0, axes.kernel))
    record, query, state = step(threat, gap_error, rows, running.kernel, running.state, seen, at)
    return Rows(rows.task, record, query), running._replace(state=state)


def _advance_row(
    threat: Threat, gap_error: Any, row: Rows, kernel: Kernel, state: Any, seen: Observation, at: Position
) -> tuple[Record, Query, Any]:
    task, record, query = row
    threat = threat.around(task.clean, task.mask)
    counts = threat.holds(query.point, task.clean) if kernel.leaves_ball else jnp.bool_(True)
    margin = seen.margin - gap_error - _CLEARANCE * jnp.abs(jnp.max(seen.logits))
    wrong, was_wrong = seen.misclassified, record.misclassified
    # The verdict would often reject a point within the search's own error, so that waits for the try's end.
    clear = seen.clearly_misclassified & (seen.margin > gap_error)
    improves = seen.margin > record.margin
    if kernel.minimises:  # such a kernel goes on after a break, and its nearest point is kept
        wrong, clear = jnp.where(margin > 0, wrong, 0), jnp.bool_(False)
        nearer = threat.length(query.point - task.clean) < threat.length(record.point - task.clean)
        improves = jnp.where(wrong > 0, nearer, improves)
    # A tie can be a misclassification, so being misclassified counts for more than the margin.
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
    # One program serves both kinds of pass, so a forward pass comes with a dummy gradient.
    wanted = (at.wants_gradient > 0) | (jnp.arange(len(Health)) == Health.NON_FINITE_LOGITS)
    gradient = threat.movable(jnp.where(at.wants_gradient > 0, seen.gradient, 0))  # type: ignore[arg-type]
    new_record = select(better, found, record)._replace(
        best_gaps=jnp.maximum(record.best_gaps, gaps),
        direction=query.objective.weights if kernel.diversifies else record.direction,
        health=record.health + jnp.where(wanted, seen.health, 0),
    )

    crossed = (wrong > 0.5) & ((gap_error == 0) | (seen.margin > gap_error))
    reply = Reply(seen.loss, crossed, gradient, gap_error, margin)
    new_query, new_state = checked_step(kernel, threat, task, query, state, reply, at.kernel_step)
    objective = new_query.objective
    if task.rule.balances:
        objective = losses.with_memory(objective, query.objective, seen.logits, task.goal)
    after = new_record, new_query._replace(objective=objective, route=seen.route), new_state
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, (record, query, state))


def narrow_type(dtype: np.dtype) -> Any:
    """The 32-bit type, which the search uses in JAX's 64-bit mode too."""
    return {"f": np.float32, "i": np.int32}.get(dtype.kind, dtype)
