"""Auto-PGD: for Linf and L2 (Croce and Hein 2020), and for L1 (Croce and Hein 2021)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core.errors import checked_count
from a3jax.core.losses import Loss, LossChoice, Objective
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import bisect
from a3jax.core.threat import L1, Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, select

_MOMENTUM = 0.25
_STEADY_SHARE = 0.75  # the step is halved unless more than this share of an interval's steps raise the loss


class Iterate(NamedTuple):
    point: jax.Array
    gradient: jax.Array
    loss: jax.Array

    @staticmethod
    def unseen(point: jax.Array) -> "Iterate":
        return Iterate(point, jnp.zeros_like(point), jnp.float32(-jnp.inf))


class ApgdState(NamedTuple):
    best: Iterate
    previous_point: jax.Array
    previous_loss: jax.Array
    step_size: jax.Array
    rises: jax.Array  # steps that raised the loss since the last checkpoint
    interval: jax.Array  # the steps from the last checkpoint to the next
    checkpoint: jax.Array  # the pass at which the next checkpoint falls
    checkpoint_loss: jax.Array  # the best loss at the last checkpoint
    just_halved: jax.Array


@traced_fields
class Apgd(Kernel):
    """Auto-PGD, which has momentum, and halves its step and returns to its best point when it stalls."""

    steps: int = 100
    loss: LossChoice = Loss.CROSS_ENTROPY
    target_rank: int = 1

    projects = True

    def phases(self, threat: Threat) -> tuple[Kernel, ...]:
        if not isinstance(threat, L1):
            return (self,)
        wide = math.floor(0.3 * checked_count(self.steps, "The number of APGD steps") + 0.5)
        lengths = {3.0: wide, 2.0: wide, 1.0: self.steps - 2 * wide}
        first = max(radius for radius, steps in lengths.items() if steps)
        return tuple(
            SparseApgd(steps, self.loss, self.target_rank, radius, noise=float(radius == first))
            for radius, steps in lengths.items()
            if steps
        )

    def passes(self, classes: int) -> list[bool]:
        return [True] * checked_count(self.steps, "The number of APGD steps") + [False]

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, ApgdState]:
        interval = _percent(self.steps, 22)
        state = ApgdState(
            best=Iterate.unseen(start),
            previous_point=start,
            previous_loss=jnp.float32(jnp.inf),
            step_size=jnp.float32(2 * threat.eps),
            rises=jnp.int32(0),
            interval=interval,
            checkpoint=interval,
            checkpoint_loss=jnp.float32(-jnp.inf),
            just_halved=jnp.bool_(True),
        )
        return Query(start, _aim(self, task)), state

    def step(
        self, threat: Threat, task: Task, query: Query, state: ApgdState, reply: Reply, index: jax.Array
    ) -> tuple[Query, ApgdState]:
        current = Iterate(query.point, reply.gradient, reply.loss)
        best = select(current.loss > state.best.loss, current, state.best)
        state = state._replace(best=best, rises=state.rises + (reply.loss > state.previous_loss))

        due = index == state.checkpoint
        stalled = ~state.just_halved & (best.loss <= state.checkpoint_loss)
        halve = due & ((state.rises <= _STEADY_SHARE * state.interval) | stalled)
        interval = jnp.maximum(state.interval - _percent(self.steps, 3), _percent(self.steps, 6))
        after_checkpoint = state._replace(
            step_size=jnp.where(halve, state.step_size / 2, state.step_size),
            rises=jnp.int32(0),
            interval=interval,
            checkpoint=state.checkpoint + interval,
            checkpoint_loss=best.loss,
            just_halved=halve,
        )
        state = select(due, after_checkpoint, state)
        origin, gradient, _ = select(halve, best, current)

        plain = threat.project(threat.ascend(origin, gradient, state.step_size), task.clean)
        momentum = jnp.where(index == 0, 0, jnp.float32(_MOMENTUM))
        blend = origin + (1 - momentum) * (plain - origin) + momentum * (origin - state.previous_point)
        point = jnp.where(index == self.steps, best.point, threat.project(blend, task.clean))
        return query._replace(point=point), state._replace(previous_point=origin, previous_loss=reply.loss)


class SparseApgdState(NamedTuple):
    best: Iterate
    step_size: jax.Array
    changed: jax.Array  # how many pixels the best point had changed at the last checkpoint


@traced_fields
class SparseApgd(Kernel):
    """One phase of APGD under L1, in a ball of `radius` times eps. It moves only the steepest pixels."""

    steps: int
    loss: LossChoice
    target_rank: int
    radius: float
    # Gaussian noise on the start. Its projection is sparse, and that sets how many pixels a step moves.
    noise: float

    projects = leaves_ball = True

    def passes(self, classes: int) -> list[bool]:
        return [True] * self.steps + [False]

    def init(
        self, threat: Threat, task: Task, start: jax.Array, key: jax.Array
    ) -> tuple[Query, SparseApgdState]:
        threat = threat.scaled(self.radius)
        noisy = start + self.noise * threat.span * threat.random_direction(key, start)
        point = threat.project(noisy, task.clean)
        state = SparseApgdState(Iterate.unseen(point), jnp.float32(threat.eps), _changed(point, task))
        return Query(point, _aim(self, task)), state

    def step(
        self, threat: Threat, task: Task, query: Query, state: SparseApgdState, reply: Reply, index: jax.Array
    ) -> tuple[Query, SparseApgdState]:
        threat = threat.scaled(self.radius)
        current = Iterate(query.point, reply.gradient, reply.loss)
        best = select(current.loss > state.best.loss, current, state.best)

        due = (index > 0) & (index % _percent(self.steps, 4) == 0)
        changed = _changed(best.point, task)
        sparser = changed < 0.95 * state.changed
        step_size = jnp.where(sparser, threat.eps, jnp.maximum(state.step_size / 1.5, threat.eps / 10))
        state = select(due, SparseApgdState(best, step_size, changed), state._replace(best=best))
        origin, gradient, _ = select(due & sparser, best, current)

        signs = jnp.sign(gradient) * _steepest(jnp.abs(gradient), jnp.ceil(state.changed / 1.5))
        point = threat.project(origin + state.step_size * threat.unit(signs), task.clean)
        return query._replace(point=jnp.where(index == self.steps, best.point, point)), state


def _aim(kernel: Apgd | SparseApgd, task: Task) -> Objective:
    """The kernel's objective. `target_rank` defaults to 1, so the margin at that rank stays untargeted."""
    is_untargeted = (kernel.loss == Loss.MARGIN) & (kernel.target_rank == 1)
    return task.aim(kernel.loss, jnp.where(is_untargeted, 0, kernel.target_rank))


def _percent(steps: int, percent: int) -> jax.Array:
    return jnp.maximum(steps * percent // 100, 1).astype(jnp.int32)


def _changed(point: jax.Array, task: Task) -> jax.Array:
    return jnp.sum(point != task.clean, dtype=jnp.float32)


def _steepest(slopes: jax.Array, count: jax.Array) -> jax.Array:
    """A mask of the `count` largest entries, or the largest one, with their ties."""
    flat = slopes.ravel()
    threshold, _ = bisect(lambda level: jnp.sum(flat > level) >= jnp.maximum(count, 1), jnp.max(flat))
    return slopes > threshold
