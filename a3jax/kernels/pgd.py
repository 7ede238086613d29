"""Projected gradient ascent (Madry et al. 2018), with A3's cosine step or a fixed one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from a3jax.core.errors import InputError, checked_count, is_number
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task
from a3jax.kernels.sparse_pgd import SparsePgd


@traced_fields
class Pgd(Kernel):
    """x ← P(x + η · unit ∇loss), where η falls from eps along a cosine unless a step size is given.

    Attributes:
        steps: The number of gradients.
        target_rank: From 1, the margin is replaced by the gap to the wrong class of that rank.
        loss: A name, or a function `loss(logits, label)` of one image.
        step_size: A fixed η, in the units of eps.
        relative_step: A fixed η, as a share of eps.
    """

    steps: int = 25
    target_rank: int = 0
    loss: LossChoice = Loss.MARGIN
    step_size: float | None = None
    relative_step: float | None = None

    projects = True

    def phases(self, threat: Threat) -> tuple[Kernel, ...]:
        if not isinstance(threat, Sparse) or type(self) is not Pgd:
            return (self,)
        if self.step_size is not None:
            raise InputError(f"Under {threat.name}, PGD chooses its own steps. Leave step_size out.")
        return (SparsePgd(self.steps, self.target_rank, loss=self.loss),)

    def passes(self, classes: int) -> list[bool]:
        _check_size(self.step_size, "step_size")
        _check_size(self.relative_step, "relative_step")
        return [True] * checked_count(self.steps, "The number of PGD steps") + [False]

    def cosine(self, index: jax.Array) -> jax.Array:
        """The step η as a share of eps. A short run can't spare steps for fine moves, so it ends higher."""
        floor = jnp.where(self.steps <= 10, 0.1, 0.001)
        cosine = optax.cosine_decay_schedule(1.0, decay_steps=1)(index / (self.steps + 1))
        return jnp.asarray(floor + (1 - floor) * cosine, jnp.float32)

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        return Query(start, task.aim(self.loss, self.target_rank)), None

    def step(
        self, threat: Threat, task: Task, query: Query, state: None, reply: Reply, index: jax.Array
    ) -> tuple[Query, None]:
        share = self.cosine(index) if self.relative_step is None else self.relative_step
        size = threat.eps * share if self.step_size is None else self.step_size
        point = threat.project(threat.ascend(query.point, reply.gradient, size), task.clean)
        return query._replace(point=point), None


def _check_size(value: Any, name: str) -> None:
    """Refuses a step size that is not one number, or is negative. A traced one can't be seen."""
    is_scalar = isinstance(value, np.ndarray | jax.Array) and not value.ndim
    if value is None or (is_scalar and isinstance(value, jax.core.Tracer)):
        return
    if not is_number(value.item() if is_scalar else value, least=0):
        raise InputError(f"{name} must be one number that is not negative, such as 2/255, and is {value!r}.")
