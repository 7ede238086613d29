"""PGD on a surrogate gradient that starts smooth and sharpens, for `a3-plus` and for minimal distances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core.errors import checked_count
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY
from a3jax.core.threat import L1, Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, when

# The surrogate's widths at the last step, as shares of those at the first. The widening stays large, since a
# discontinuity has no slope to converge to.
_LAST_SMOOTHING, _LAST_WIDENING = 0.01, 0.25
# Under L1 the projection keeps only the steepest pixels, so a step is measured on the steepest, not by eps.
_L1_FIRST_STEP, _L1_LAST_STEP = 3.0, 1 / 60
# `Shrink`'s radius changes by at most this factor in one step, at the first step and at the last.
_FIRST_CHANGE, _LAST_CHANGE = 2.0, 1.05
_BLIND_RADIUS = 0.02  # the first radius where the gradient can't give one, as a share of the inputs' range
_SETTLING_PASSES, _OVERSHOOT = 5, 1e-5


class SmoothedState(NamedTuple):
    direction: jax.Array  # the gradient, with its momentum
    last_move: jax.Array


@traced_fields
class SmoothedPgd(Kernel):
    """PGD on a surrogate gradient. Its step falls from eps along a cosine, and the widths geometrically.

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

    def passes(self, classes: int) -> list[bool]:
        return [True] * checked_count(self.steps, "The number of steps") + [False]

    def init(
        self, threat: Threat, task: Task, start: jax.Array, key: jax.Array
    ) -> tuple[Query, SmoothedState]:
        query = Query(start, task.aim(self.loss, self.target_rank), self.smoothing, self.widening)
        return query, SmoothedState(jnp.zeros_like(start), jnp.zeros_like(start))

    def step(
        self, threat: Threat, task: Task, query: Query, state: SmoothedState, reply: Reply, index: jax.Array
    ) -> tuple[Query, SmoothedState]:
        direction = self.momentum * state.direction + reply.gradient
        elapsed = jnp.float32(index / self.steps)
        point = _annealed_step(threat.scaled(self.first_step), query.point, direction, elapsed)
        point = threat.project(point + self.inertia * state.last_move, task.clean)
        following = _sharpened(query._replace(point=point), self.steps, self.last_smoothing)
        return following, SmoothedState(direction, point - query.point)


class ShrinkState(NamedTuple):
    slope: jax.Array  # how fast the gap grows with the radius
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

    def passes(self, classes: int) -> list[bool]:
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
        is_blind = ~gradient.any() | (task.rule.function is not None)
        slope = threat.dual_length(jnp.where(threat.room(query.point, gradient) > 0, gradient, 0))
        slope = jnp.where(index < self.steps, slope, state.slope)  # the settling passes have no gradient
        state = ShrinkState(slope, state.noise, state.has_crossed | (reply.margin > 0))
        elapsed = jnp.minimum(self.head_start + (1 - self.head_start) * index / self.steps, 1)
        radius = self._radius(distance, gap, state, elapsed, index)

        def to_linearised_boundary() -> jax.Array:
            blindly = _BLIND_RADIUS * threat.span * jnp.sign(state.noise)
            return jnp.where(is_blind, blindly, threat.move_to_plane(task.clean, gradient, gap))

        # The point moves in or out to the new radius, and then climbs within a ball of that size.
        offset = when(distance == 0, to_linearised_boundary, offset * (radius / jnp.maximum(distance, TINY)))
        ball = threat.with_eps(jnp.minimum(threat.length(offset), threat.eps))
        point = threat.clip(task.clean + offset)
        climbed = _annealed_step(ball, point, gradient, jnp.float32(elapsed))
        point = jnp.where((index < self.steps - 1) & (distance > 0), climbed, task.clean + offset)
        point = jnp.where(index == 0, point + self.noise * ball.eps * state.noise, point)
        return _sharpened(query._replace(point=ball.project(point, task.clean)), self.steps), state

    def _radius(
        self, distance: jax.Array, gap: jax.Array, state: ShrinkState, elapsed: jax.Array, index: jax.Array
    ) -> jax.Array:
        """Newton's step towards a gap of 0, within limits that tighten as the search goes on."""
        change = -gap / jnp.maximum(state.slope, TINY)
        # While it settles, it aims further past the boundary with each pass that falls short.
        settling = jnp.maximum(index - self.steps + 2, 0)
        eager = jnp.where(gap > 0, 0.8 * change, (change + _OVERSHOOT * distance) * 1.3**settling)
        most = _FIRST_CHANGE * (_LAST_CHANGE / _FIRST_CHANGE) ** elapsed
        limits = distance / most, distance * jnp.where(state.has_crossed, most, _FIRST_CHANGE)
        return jnp.clip(distance + jnp.where(settling > 0, eager, change), *limits)


def _sharpened(query: Query, steps: int, last_smoothing: float = _LAST_SMOOTHING) -> Query:
    """The query with its surrogate's widths narrowed by one step."""
    return query._replace(
        smoothing=query.smoothing * jnp.float32(last_smoothing ** (1 / steps)),
        widening=query.widening * jnp.float32(_LAST_WIDENING ** (1 / steps)),
    )


def _annealed_step(threat: Threat, point: jax.Array, gradient: jax.Array, elapsed: jax.Array) -> jax.Array:
    """A step up the gradient, which shrinks as `elapsed` goes from 0 to 1. It still has to be projected."""
    if not isinstance(threat, L1):
        return threat.ascend(point, gradient, threat.eps * (1 + jnp.cos(jnp.pi * elapsed)) / 2)
    steepest = jnp.max(jnp.where(threat.room(point, gradient) > 0, jnp.abs(gradient), 0))
    by_steepest = jnp.clip(gradient / jnp.maximum(steepest, TINY), -1, 1)
    # With wide bounds, the whole of eps can go to one pixel.
    reach = 1 if threat.bounds is None else jnp.minimum(threat.eps, jnp.max(threat.high - threat.low))
    return point + _L1_FIRST_STEP * reach * _L1_LAST_STEP**elapsed * by_steepest
