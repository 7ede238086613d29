"""Kernels that open a try. They choose where the search starts, or which route it takes through the model."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from a3jax.core import keys, losses
from a3jax.core.errors import checked_count
from a3jax.core.pytrees import traced_fields
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task
from a3jax.transforms.gradients.routes import NO_ROUTE, Turn

ANY_RANK = 0


@traced_fields
class UniformNoise(Kernel):
    """The image plus uniform noise in [-eps, eps], projected."""

    projects = True

    @classmethod
    def suits(cls, threat: Threat) -> bool:
        return True

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        noise = 2 * keys.uniform(key, start.shape) - 1
        return Query(threat.project(start + threat.eps * noise, task.clean), task.aim()), None


@traced_fields
class SphereNoise(Kernel):
    """A random point at `radius` times eps from the image."""

    radius: float = 1.0

    projects = True

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        return Query(threat.scaled(self.radius).on_sphere(key, task.clean), task.aim()), None


@traced_fields
class RandomCorner(Kernel):
    """One look at a random corner of the Linf ball."""

    norms = ("Linf",)
    projects = True

    def passes(self, classes: int) -> list[bool]:
        return [False]

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        corner = start + threat.eps * keys.signs(keys.uniform(key, start.shape))
        return Query(threat.project(corner, task.clean), task.aim()), None


@traced_fields
class Bias:
    """How a direction departs from U(-1, 1) in every class. The default is no bias: plain ODI.

    The true class is drawn from U(true_low, true_high). The wrong class of each rank gets that
    rank's weight, unless the weight is 0. `ANY_RANK` stands for a wrong class picked at random.
    """

    true_low: float = -1.0
    true_high: float = 1.0
    ranks: tuple[int, int] = (ANY_RANK, ANY_RANK)
    weights: tuple[float, float] = (0.0, 0.0)

    def times(self, factor: float) -> Self:
        low, high = sorted((self.true_low * factor, self.true_high * factor))
        weights = (self.weights[0] * factor, self.weights[1] * factor)
        return dataclasses.replace(self, true_low=low, true_high=high, weights=weights)

    def sample(self, task: Task, key: jax.Array) -> jax.Array:
        """One direction in the space of logits."""
        draws = keys.uniform(key, (task.classes + 1,))
        direction = 2 * draws[:-1] - 1
        true_weight = self.true_low + (self.true_high - self.true_low) * draws[task.label]
        direction = direction.at[task.label].set(true_weight.astype(direction.dtype))
        random_rank = 1 + (draws[-1] * task.rivals.size).astype(jnp.int32)
        for rank, weight in zip(self.ranks, self.weights, strict=True):
            rival = task.rivals[jnp.where(rank == ANY_RANK, random_rank, rank) - 1]
            direction = direction.at[rival].set(jnp.where(weight == 0, direction[rival], weight))
        return direction


@traced_fields
class Odi(Kernel):
    """Output diversified initialisation (Tashiro et al. 2020), which ADI biases (Liu et al. 2022).

    It draws a direction w among the logits once, and takes steps x ← P(x + eps · unit ∇(w · f(x))).
    """

    steps: int = 7
    bias: Bias = Bias()

    norms = ("Linf", "L2")
    projects = diversifies = True

    def passes(self, classes: int) -> list[bool]:
        return [True] * checked_count(self.steps, "The number of ODI steps")

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        return Query(start, losses.objective(losses.Loss.WEIGHTED, self.bias.sample(task, key))), None

    def step(
        self, threat: Threat, task: Task, query: Query, state: None, reply: Reply, index: jax.Array
    ) -> tuple[Query, None]:
        point = threat.project(query.point + threat.eps * threat.unit(reply.gradient), task.clean)
        return query._replace(point=point), None


@traced_fields
class Detour(Kernel):
    """Forces the model's hard choices numbered `first` to `last` another way. See `gradients.routes`.

    It makes no pass itself. At the try's first pass, the option of this `rank` is dropped if it was chosen,
    and chosen if not. Later kernels climb both the margin on that route and the model's leaning towards it.
    """

    first: int = 0
    last: int = 0
    rank: int = 0

    projects = True

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        sites = jnp.arange(len(NO_ROUTE))[:, None]
        turn = jnp.array([int(Turn.BY_RANK), self.rank], jnp.int32)
        route = jnp.where((self.first <= sites) & (sites <= self.last), turn, NO_ROUTE)
        return Query(start, task.aim(), route=route), None
