"""A search for the nearest misclassified point: smoothed PGD in a ball whose radius follows the boundary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY
from a3jax.kernels.base import Kernel, Query, Reply, Task, checked_count, when
from a3jax.kernels.smoothed_pgd import annealed_step, sharpened

# The radius changes by at most this factor in one step, at the first step and at the last.
_FIRST_CHANGE, _LAST_CHANGE = 2.0, 1.05
_BLIND_RADIUS = 0.02  # of the inputs' range: the first radius, if the first gradient is zero
_SETTLING_PASSES, _OVERSHOOT = 5, 1e-5


class ShrinkState(NamedTuple):
    slope: jax.Array  # of the gap, against the radius
    noise: jax.Array
    has_crossed: jax.Array


@traced_fields
class Shrink(Kernel):
    """Climbs the margin within a ball, and moves the radius by Newton's method to where the margin is 0.

    A few last passes without a gradient move the point in or out until it lies just past the boundary.

    Attributes:
        steps: The number of gradients.
        target_rank: From 1, the gap to the wrong class of that rank replaces the margin.
        smoothing: The first width of the surrogate gradient for ReLUs.
        widening: The first width for operations that can hide a gradient.
        head_start: The share of the step's decay that is skipped, for a start that is already good.
        noise: The size of a random move in the first step, as a share of the radius.
    """

    steps: int = 100
    target_rank: int = 0
    smoothing: float = 0.4
    widening: float = 0.0
    head_start: float = 0.0
    noise: float = 0.0

    norms = ("Linf", "L2", "L1")
    projects = smooths = minimises = True

    def passes(self, classes: int) -> Sequence[bool]:
        return [True] * checked_count(self.steps, "The number of steps") + [False] * _SETTLING_PASSES

    def init(self, threat: Any, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, ShrinkState]:
        query = Query(start, task.aim(target_rank=self.target_rank), self.smoothing, self.widening)
        noise = threat.random_direction(key, start)
        noise /= jnp.maximum(threat.length(noise), TINY)
        return query, ShrinkState(jnp.float32(0), noise, jnp.bool_(False))

    def step(
        self, threat: Any, task: Task, query: Query, state: ShrinkState, reply: Reply, index: jax.Array
    ) -> tuple[Query, ShrinkState]:
        offset, gradient = query.point - task.clean, reply.gradient
        distance, gap = threat.length(offset), jnp.minimum(reply.loss, reply.margin)
        # A goal such as a cosine is all but flat at the clean image, so its boundary would seem far away.
        climbs, is_blind = index < self.steps, ~gradient.any() | (task.rule.function is not None)
        slope = threat.dual_length(jnp.where(threat.room(query.point, gradient) > 0, gradient, 0))
        state = state._replace(
            slope=jnp.where(climbs, slope, state.slope),
            has_crossed=state.has_crossed | (reply.margin > 0),
        )
        elapsed = jnp.minimum(self.head_start + (1 - self.head_start) * index / self.steps, 1)
        radius = self._radius(distance, gap, state, elapsed, index)

        def to_linearised_boundary() -> jax.Array:
            blindly = _BLIND_RADIUS * threat.span * jnp.sign(state.noise)
            return jnp.where(is_blind, blindly, threat.move_to_plane(task.clean, gradient, gap))

        offset = when(distance == 0, to_linearised_boundary, offset * (radius / jnp.maximum(distance, TINY)))
        ball = threat.with_eps(jnp.minimum(threat.length(offset), threat.eps))
        point = threat.clip(task.clean + offset)
        climbed = annealed_step(ball, point, gradient, jnp.float32(elapsed))
        point = jnp.where((index < self.steps - 1) & (distance > 0), climbed, task.clean + offset)
        point = jnp.where(index == 0, point + self.noise * ball.eps * state.noise, point)
        return sharpened(query._replace(point=ball.project(point, task.clean)), self.steps), state

    def _radius(
        self, distance: jax.Array, gap: jax.Array, state: ShrinkState, elapsed: jax.Array, index: jax.Array
    ) -> jax.Array:
        change = -gap / jnp.maximum(state.slope, TINY)
        # While it settles, it aims further past the boundary with each pass that falls short.
        settling = jnp.maximum(index - self.steps + 2, 0)
        eager = jnp.where(gap > 0, 0.8 * change, (change + _OVERSHOOT * distance) * 1.3**settling)
        most = _FIRST_CHANGE * (_LAST_CHANGE / _FIRST_CHANGE) ** elapsed
        limits = distance / most, distance * jnp.where(state.has_crossed, most, _FIRST_CHANGE)
        return jnp.clip(distance + jnp.where(settling > 0, eager, change), *limits)
