"""The fast adaptive boundary attack (Croce and Hein 2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core.errors import checked_count
from a3jax.core.losses import Loss
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY
from a3jax.core.threat import Norm
from a3jax.kernels.base import Kernel, Query, Reply, Task, select, when

_OVERSHOOT = 1.05
_MOST_PULL = 0.1  # the largest weight of the move from the clean image
_RETREAT = 0.9


class Plane(NamedTuple):
    """The boundary to one class, linearised at the current point."""

    normal: jax.Array
    gap: jax.Array
    distance: jax.Array


@traced_fields
class Fab(Kernel):
    """Seeks the nearest misclassified point by projecting onto the linearised boundary.

    A step takes one gradient for each class in play, then looks at the new point. With a
    `target_rank` from 1 that is the wrong class of that rank; with 0 it is every wrong class.
    """

    steps: int = 100
    target_rank: int = 0

    norms = ("Linf", "L2", "L1")
    projects = leaves_ball = True

    def passes(self, classes: int) -> list[bool]:
        gradients = 1 if self.target_rank else classes - 1
        return ([True] * gradients + [False]) * checked_count(self.steps, "The number of FAB steps")

    def init(self, threat: Any, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, Plane]:
        plane = Plane(jnp.zeros_like(start), jnp.float32(0), jnp.float32(jnp.inf))
        return Query(start, task.aim(Loss.WEIGHTED, jnp.maximum(self.target_rank, 1))), plane

    def step(
        self, threat: Any, task: Task, query: Query, state: Plane, reply: Reply, index: jax.Array
    ) -> tuple[Query, Plane]:
        gradients = jnp.where(self.target_rank > 0, 1, task.classes - 1)
        position = index % (gradients + 1)  # within the step, whose last pass looks at the new point
        # FAB stops just past the plane, so it aims far enough for the verdict to agree.
        gap = reply.loss - reply.gap_error
        distance = jnp.abs(gap) / jnp.maximum(threat.dual_length(reply.gradient), TINY)
        nearer = (position == 0) | (distance < state.distance)
        plane = select(nearer, Plane(reply.gradient, gap, distance), state)

        crossed = (position == gradients) & reply.misclassified
        point = jnp.where(crossed, task.clean + _RETREAT * (query.point - task.clean), query.point)
        point = when(position == gradients - 1, lambda: _cross(threat, task, query.point, plane), point)
        next_rank = jnp.where(self.target_rank > 0, self.target_rank, (position + 1) % (gradients + 1) + 1)
        return Query(point, task.aim(Loss.WEIGHTED, jnp.minimum(next_rank, task.classes - 1))), plane


def _cross(threat: Norm, task: Task, point: jax.Array, plane: Plane) -> jax.Array:
    """Steps just over the plane. The step is blended with the one from the clean image, to stay near that."""
    gap_at_clean = plane.gap + jnp.sum(plane.normal * (task.clean - point))
    from_point = threat.move_to_plane(point, plane.normal, plane.gap)
    from_clean = threat.move_to_plane(task.clean, plane.normal, gap_at_clean)
    near, far = (jnp.maximum(threat.length(move), 1e-8) for move in (from_point, from_clean))
    pull = jnp.minimum(near / (near + far), _MOST_PULL)
    blend = (1 - pull) * (point + _OVERSHOOT * from_point) + pull * (task.clean + _OVERSHOOT * from_clean)
    return threat.clip(jnp.where(jnp.isnan(blend), point, blend))
