"""Sends a try along another route through the model's hard choices. See `transforms.routes`."""

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.pytrees import traced_fields
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Task
from a3jax.transforms.routes import NO_ROUTE, Turn


@traced_fields
class Detour(Kernel):
    """It makes no pass. The try's later kernels climb the margin on this route, together with its lead.

    Attributes:
        first: The first of the sites at which the choice is changed.
        last: The last of them.
        rank: That of the option whose fate is reversed, at the point of the try's first pass.
    """

    first: int = 0
    last: int = 0
    rank: int = 0

    projects = True

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        sites = jnp.arange(len(NO_ROUTE))[:, None]
        turn = jnp.array([int(Turn.BY_RANK), self.rank], np.int32)
        route = jnp.where((self.first <= sites) & (sites <= self.last), turn, NO_ROUTE)
        return Query(start, task.aim(), route=route), None
