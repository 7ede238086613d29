"""The step that every search takes, as pure functions of a batch. `evaluate` and `perturb` both drive it.

A driver makes the `first_rows`, calls `begin` when a kernel starts, and then alternates a pass of the model
with `advance`.
"""

import functools
from typing import Any, NamedTuple

import jax

from a3jax.core.threat import Threat
from a3jax.kernels import runner
from a3jax.kernels.base import Kernel, Query, Task
from a3jax.kernels.observation import Observation, margin_query
from a3jax.kernels.runner import Position, Record, Running


class Rows(NamedTuple):
    """What each try holds, whichever kernel it is at."""

    task: Task
    record: Record
    query: Query


class Axes(NamedTuple):
    """For `vmap`: 0 where each row has its own, and None where all rows share one."""

    threat: Any = None
    kernel: int | None = 0  # with its position


def first_rows(task: Task, start: Any = None) -> Rows:
    """Tries that have not begun. They start from the clean images unless `start` is given."""
    query = margin_query(task.clean if start is None else start, task.classes)
    return Rows(task, Record.empty(task.clean, task.classes), query)


def begin(threat: Threat, rows: Rows, kernel: Kernel, keys: jax.Array, axes: Axes) -> tuple[Rows, Running]:
    """Starts a kernel on every row, from where the row's last kernel ended."""
    start = jax.vmap(runner.start, (axes.kernel, axes.threat, 0, 0, 0))
    query, state = start(kernel, threat, rows.task, rows.query.point, keys)
    if query.route is None:
        query = query._replace(route=rows.query.route)
    return rows._replace(query=query), Running(kernel, state)


def advance(
    threat: Threat,
    gap_error: Any,
    rows: Rows,
    running: Running,
    seen: Observation,
    position: Position,
    axes: Axes,
) -> tuple[Rows, Running]:
    """Records what the model made of each row's query, and takes the kernel's next step."""
    running_axes: Any = Running._make((axes.kernel, 0))
    step = jax.vmap(
        functools.partial(runner.advance, gap_error), (axes.threat, 0, 0, 0, running_axes, 0, axes.kernel)
    )
    record, query, state = step(threat, *rows, running, seen, position)
    return Rows(rows.task, record, query), running._replace(state=state)
