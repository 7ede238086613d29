"""A (1+1) evolution strategy. Under L2, Square's windows find the region and can't settle in it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core import keys
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, checked_count

# The step grows on a success and shrinks on a failure, which balances at one success in five.
# It also grows on a tie, to get off the plateaus of a model that rounds its input.
_GROWTH, _GROWTH_ON_TIE, _SHRINKAGE = 1.5, 1.1, 0.9
_SMALLEST_STEP, _FIRST_STEP, _LARGEST_STEP = 0.02, 0.3, 1.0


class ClimbState(NamedTuple):
    best_point: jax.Array
    best_loss: jax.Array
    step: jax.Array  # as a share of eps
    key: jax.Array


@traced_fields
class HillClimb(Kernel):
    """Tries random steps from the best point, keeping what raises the margin or the gap to `target_rank`."""

    queries: int = 1000
    target_rank: int = 0
    loss: LossChoice = Loss.MARGIN

    projects = black_box = True

    def passes(self, classes: int) -> Sequence[bool]:
        return [False] * checked_count(self.queries, "The number of queries")

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, ClimbState]:
        state = ClimbState(start, jnp.float32(-jnp.inf), jnp.float32(_FIRST_STEP), jax.random.key_data(key))
        return Query(start, task.aim(self.loss, self.target_rank)), state

    def step(
        self, threat: Threat, task: Task, query: Query, state: ClimbState, reply: Reply, index: jax.Array
    ) -> tuple[Query, ClimbState]:
        better, tied = reply.loss > state.best_loss, reply.loss == state.best_loss
        best = jnp.where(better, query.point, state.best_point)
        factor = jnp.where(better, _GROWTH, jnp.where(tied, _GROWTH_ON_TIE, jnp.float32(_SHRINKAGE)))
        size = jnp.clip(state.step * factor, _SMALLEST_STEP, _LARGEST_STEP)
        noise = threat.movable(2 * keys.uniform(keys.fold(state.key, step=index), best.shape) - 1)
        proposal = threat.project(threat.ascend(best, noise, size * threat.eps), task.clean)
        state = ClimbState(best, jnp.maximum(reply.loss, state.best_loss), size, state.key)
        return query._replace(point=jnp.where(index == self.queries - 1, best, proposal)), state
