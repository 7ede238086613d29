"""The search of `a3-plus`: PGD on a surrogate gradient that starts smooth and sharpens."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY
from a3jax.core.threat import L1, Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, checked_count

# The widths of the last step, as shares of the first step's. A discontinuity has no slope to converge to.
_LAST_SMOOTHING, _LAST_WIDENING = 0.01, 0.25
# Under L1 the projection keeps only the steepest pixels, so a step is measured on the steepest, not by eps.
_L1_FIRST_STEP, _L1_LAST_STEP = 3.0, 1 / 60


class Course(NamedTuple):
    direction: jax.Array  # the gradient, with its momentum
    last_move: jax.Array


@traced_fields
class SmoothedPgd(Kernel):
    """The step falls from eps along a cosine, and the surrogate's two widths fall geometrically.

    Attributes:
        target_rank: With 0 the loss is the margin, and else the gap to the wrong class of that rank.
        smoothing: The first width for ReLUs.
        widening: The first width for operations that can hide a gradient.
        momentum: The weight of the earlier gradients in each step's direction.
        loss: A name or a function, in place of the margin.
        first_step: The first step, as a share of eps.
        inertia: The share of each move that the next one repeats.
        last_smoothing: The last width for ReLUs, as a share of the first.
    """

    steps: int = 20
    target_rank: int = 0
    smoothing: float = 0.4
    widening: float = 0.0
    momentum: float = 0.0
    loss: LossChoice = Loss.MARGIN
    first_step: float = 1.0
    inertia: float = 0.0
    last_smoothing: float = _LAST_SMOOTHING

    projects = smooths = True

    def passes(self, classes: int) -> Sequence[bool]:
        return [True] * checked_count(self.steps, "The number of steps") + [False]

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, Course]:
        query = Query(start, task.aim(self.loss, self.target_rank), self.smoothing, self.widening)
        return query, Course(jnp.zeros_like(start), jnp.zeros_like(start))

    def step(
        self, threat: Threat, task: Task, query: Query, state: Course, reply: Reply, index: jax.Array
    ) -> tuple[Query, Course]:
        direction = self.momentum * state.direction + reply.gradient
        elapsed = jnp.float32(index / self.steps)
        point = annealed_step(threat.scaled(self.first_step), query.point, direction, elapsed)
        point = threat.project(point + self.inertia * state.last_move, task.clean)
        following = sharpened(query._replace(point=point), self.steps, self.last_smoothing)
        return following, Course(direction, point - query.point)


def sharpened(query: Query, steps: int, last_smoothing: float = _LAST_SMOOTHING) -> Query:
    """With the surrogate's widths of the next step."""
    smoothing, widening = (
        width * jnp.float32(last ** (1 / steps))
        for width, last in ((query.smoothing, last_smoothing), (query.widening, _LAST_WIDENING))
    )
    return query._replace(smoothing=smoothing, widening=widening)


def annealed_step(threat: Threat, point: jax.Array, gradient: jax.Array, elapsed: jax.Array) -> jax.Array:
    """A step up the gradient, which shrinks as `elapsed` goes from 0 to 1. It still has to be projected."""
    if not isinstance(threat, L1):
        return threat.ascend(point, gradient, threat.eps * (1 + jnp.cos(jnp.pi * elapsed)) / 2)
    steepest = jnp.max(jnp.where(threat.room(point, gradient) > 0, jnp.abs(gradient), 0))
    by_steepest = jnp.clip(gradient / jnp.maximum(steepest, TINY), -1, 1)
    # With wide bounds, the whole of eps can go to one pixel.
    reach = 1 if threat.bounds is None else jnp.minimum(threat.eps, jnp.max(threat.high - threat.low))
    return point + _L1_FIRST_STEP * reach * _L1_LAST_STEP**elapsed * by_steepest
