"""Gradient searches for threats that limit where an image changes.

Projected ascent is of little use there, as the projection keeps its first choice of pixels for good. These
searches keep a value and a score for every entry, changed or not, and change those with the best scores.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from a3jax.core import keys
from a3jax.core.errors import checked_count
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import divisor
from a3jax.core.sparse import Patch, Sparse, restricted, widths
from a3jax.core.threat import Norm, Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task

# The weights of the earlier gradients in the values' direction, and of the earlier gains in the scores.
_MOMENTUM, _MEMORY = 0.7, 0.9
# The values' second step and their last, as shares of their range. The first goes all the way.
_EARLY_STEP, _LAST_STEP = 0.5, 0.2
_FIRST_RADIUS = 4.0
# The radius changes by at most this factor in one step, at the first step and at the last.
_FIRST_CHANGE, _LAST_CHANGE = 3.0, 1.2


class Temper(NamedTuple):
    """How far noise and habit sway the choice of entries, beside their scores."""

    lasting: float  # the weight of noise that is drawn once for a try
    fresh: float  # the weight of noise that is drawn at each step
    loyalty: float  # by the last step, a changed entry scores this much more


# Pixels gain from being swapped to the end. A patch must stay in one place for its values to settle.
_PIXELS, _PATCH = Temper(lasting=0.5, fresh=2.0, loyalty=0.0), Temper(lasting=4.0, fresh=0.3, loyalty=1.0)


class SparseState(NamedTuple):
    values: jax.Array
    scores: jax.Array  # what the values would gain by the recent gradients
    direction: jax.Array
    key: jax.Array


@traced_fields
class SparsePgd(Kernel):
    """Moves a value for every entry up the gradient, and uses those whose values gain the most.

    Its first step from the clean image reaches the optimum of a linear model.

    Attributes:
        target_rank: With 0 the loss is the margin, and else the gap to the wrong class of that rank.
        smoothing: The width of the surrogate gradient for ReLUs. It is wide, as the changes are large.
        widening: The width for operations that can hide a gradient.
        noise: The size of the random factors on the scores, which make restarts differ. 0.25 is typical.
        loss: A name or a function, in place of the margin.
    """

    steps: int = 20
    target_rank: int = 0
    smoothing: float = 1.5
    widening: float = 0.0
    noise: float = 0.0
    loss: LossChoice = Loss.MARGIN

    projects = smooths = True

    @classmethod
    def suits(cls, threat: Threat) -> bool:
        return not isinstance(threat, Norm)

    def passes(self, classes: int) -> list[bool]:
        return [True] * checked_count(self.steps, "The number of steps") + [False]

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, Any]:
        query = Query(start, task.aim(self.loss, self.target_rank), self.smoothing, self.widening)
        zeros = jnp.zeros_like(start)
        return query, SparseState(start, zeros, zeros, jax.random.key_data(key))

    def step(
        self, threat: Threat, task: Task, query: Query, state: Any, reply: Reply, index: jax.Array
    ) -> tuple[Query, Any]:
        clean, elapsed = task.clean, jnp.float32(index / self.steps)
        gradient = reply.gradient / divisor(jnp.mean(jnp.abs(reply.gradient)))
        direction = _MOMENTUM * state.direction + gradient
        size = jnp.where(index == 0, 1, _EARLY_STEP * (_LAST_STEP / _EARLY_STEP) ** elapsed)
        values = threat.clip(state.values + size * widths(threat) * jnp.sign(direction))
        scores = _MEMORY * state.scores + gradient * (values - clean)

        temper = _PATCH if isinstance(threat, Patch) else _PIXELS
        lasting, fresh = (keys.uniform(keys.fold(state.key, step=n), clean.shape) for n in (0, index + 1))
        favour = jnp.exp(self.noise * 2 * (temper.lasting * lasting + temper.fresh * fresh))
        worth = jnp.maximum(scores, 0) * (1 + temper.loyalty * elapsed * (query.point != clean))
        point = restricted(threat, values, clean, worth, favour)
        return query._replace(point=point), SparseState(values, scores, direction, state.key)


class RadiusState(NamedTuple):
    search: SparseState
    radius: jax.Array
    limit: jax.Array  # the largest radius that would improve on the nearest witness
    clean_gap: jax.Array


@traced_fields
class SparseShrink(SparsePgd):
    """`SparsePgd` with a radius that follows the boundary, and stays below that of the nearest witness.

    It starts from the clean image. Any other start is taken for a witness to improve on.
    """

    projects = minimises = True

    @classmethod
    def suits(cls, threat: Threat) -> bool:
        return isinstance(threat, Sparse)

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, Any]:
        query, search = super().init(threat, task, task.clean, key)
        known = threat.length(start - task.clean)
        limit = jnp.where(known > 0, known - 1, threat.eps)
        return query, RadiusState(search, jnp.where(known > 0, limit, _FIRST_RADIUS), limit, jnp.float32(0))

    def step(
        self, threat: Threat, task: Task, query: Query, state: Any, reply: Reply, index: jax.Array
    ) -> tuple[Query, Any]:
        gap = jnp.minimum(reply.loss, reply.margin)
        clean_gap = jnp.where(index == 0, gap, state.clean_gap)
        limit = jnp.where(reply.margin > 0, threat.length(query.point - task.clean) - 1, state.limit)
        # The gap would close at this multiple of the radius, if it closed in proportion.
        most = _FIRST_CHANGE * (_LAST_CHANGE / _FIRST_CHANGE) ** (index / self.steps)
        factor = jnp.where(gap > clean_gap, clean_gap / (clean_gap - gap), most).clip(1 / most, most)
        radius = jnp.minimum(state.radius * jnp.where(index == 0, 1, factor), limit).clip(1)
        ball = threat.with_eps(jnp.ceil(radius))
        query, search = super().step(ball, task, query, state.search, reply, index)
        return query, RadiusState(search, radius, limit, clean_gap)
