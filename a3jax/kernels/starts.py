"""Random starting points."""

from collections.abc import Sequence

import jax

from a3jax.core import keys
from a3jax.core.pytrees import traced_fields
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Task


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

    def passes(self, classes: int) -> Sequence[bool]:
        return [False]

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, None]:
        corner = start + threat.eps * keys.signs(keys.uniform(key, start.shape))
        return Query(threat.project(corner, task.clean), task.aim()), None
