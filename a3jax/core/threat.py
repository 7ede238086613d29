"""Threat geometry: an eps-ball cut by the inputs' bounds, with one class per norm.

Methods on JAX arrays take one image and are meant for `vmap`. Those on NumPy arrays take a batch.
"""

import abc
import dataclasses
import math
import numbers
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys
from a3jax.core.bounds import Bounds, limits, scale_of
from a3jax.core.errors import InputError
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY, bisect, divisor, fill_level

# In [0, 1], a witness may lie this far outside the ball: a pixel plus eps rounds by up to 6e-8 in float32.
TOLERANCE = 1e-7
# Float32 sums can put a point of the sphere this far outside it. The host pulls witnesses back in.
_RELATIVE_ROUNDING = 1e-5

# The standard norms, whose names a user's threat may not take.
BUILT_IN_NORMS = ("Linf", "L2", "L1")
# All threats by name, and only a3jax's own. A user's "L0" or "patch" replaces ours in `NORMS`.
NORMS: dict[str, type["Threat"]] = {}
BUILT_IN_THREATS: dict[str, type["Threat"]] = {}


@dataclasses.dataclass(frozen=True)
class Threat(abc.ABC):
    """The points that an attack may choose from: those within `eps` of an image, and within the bounds.

    To add a threat, subclass this with a `name`, `length` and `project`, and pass the class as `norm`.
    A mask reaches a threat as bounds that hold the other pixels at their clean values.

    Attributes:
        eps: The radius. It is traced, so a new one compiles nothing.
    """

    eps: Any
    bounds: Bounds | None = None
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        fields = {field.name for field in dataclasses.fields(traced_fields(cls))}
        if extra := fields - {"eps", "bounds"}:
            raise InputError(
                f"The threat {cls.__name__} has the field {min(extra)}, which a report couldn't save. Write "
                "it without a type annotation, as a constant of the class."
            )
        if name := vars(cls).get("name"):
            if name.lower() in map(str.lower, BUILT_IN_NORMS) and cls.__module__ != __name__:
                raise InputError(f"The name {name} is taken by a built-in norm. Choose another.")
            NORMS[name] = cls
            if cls.__module__.startswith("a3jax."):
                BUILT_IN_THREATS[name] = cls

    @abc.abstractmethod
    def length(self, vector: jax.Array) -> jax.Array:
        """The size of one perturbation, in the units of eps."""

    @abc.abstractmethod
    def project(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        """The nearest point that lies within eps of `clean` and within the bounds."""

    def _check(self) -> None:  # noqa: B027
        """Raises an `InputError` if this threat makes no sense with its eps or its bounds."""

    @property
    def low(self) -> Any:
        """The lower bound, which broadcasts to one image."""
        return limits(self.bounds)[0]

    @property
    def high(self) -> Any:
        """The upper bound, which broadcasts to one image."""
        return limits(self.bounds)[1]

    @property
    def span(self) -> Any:
        """The width of the inputs' range."""
        return 1 if self.bounds is None else self.bounds.span

    def clip(self, point: jax.Array) -> jax.Array:
        """The nearest point within the bounds and the mask."""
        return jnp.clip(point, self.low, self.high)

    def movable(self, vector: jax.Array) -> jax.Array:
        """`vector` with zeros at the pixels that may not change."""
        return vector if self.bounds is None else jnp.where(self.high > self.low, vector, 0)

    def room(self, point: jax.Array, direction: jax.Array) -> jax.Array:
        """How far each pixel can go along `direction` before it meets a bound."""
        return jnp.where(direction > 0, self.high - point, point - self.low)

    def unit(self, gradient: jax.Array) -> jax.Array:
        """The gradient as a step of length one, or zero if it is zero."""
        scaled, _ = _rescale(gradient)
        return scaled / divisor(self.length(scaled))

    def ascend(self, point: jax.Array, gradient: jax.Array, size: Any) -> jax.Array:
        """A step of this size up the gradient. It still has to be projected."""
        return point + size * self.unit(gradient)

    def random_direction(self, key: jax.Array, like: jax.Array) -> jax.Array:
        return self.movable(jax.random.normal(key, (like.size,), like.dtype).reshape(like.shape))

    def on_sphere(self, key: jax.Array, clean: jax.Array) -> jax.Array:
        """A random point at distance eps, or as near to that as the bounds allow."""
        return self.project(clean + self.span * self.random_direction(key, clean), clean)

    def with_eps(self, eps: Any) -> Self:
        return dataclasses.replace(self, eps=eps)

    def scaled(self, factor: Any) -> Self:
        return self.with_eps(self.eps * factor)

    def around(self, clean: jax.Array, mask: jax.Array | None) -> Self:
        """The threat as a kernel sees it for one image: with the mask as bounds, and with a finite span."""
        if self.bounds is None and mask is None:
            return self
        low, high = (
            jnp.where(True if mask is None else mask, jnp.asarray(side, clean.dtype), clean)
            for side in limits(self.bounds)
        )
        return dataclasses.replace(self, bounds=Bounds(low, high, scale_of(self.span, jnp.asarray(clean))))

    def holds(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        """Whether a point lies within eps, up to the rounding of float32."""
        scale = 1 if self.bounds is None else jnp.max(jnp.abs(point))
        return self.length(point - clean) <= self.eps * (1 + _RELATIVE_ROUNDING) + TOLERANCE * scale

    def distances(self, points: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Each point's distance from its image, on the host."""
        with jax.enable_x64(True):
            return np.array([float(self.length(jnp.asarray(row))) for row in points.astype(float) - clean])

    def diameter(self, image_shape: tuple[int, ...]) -> float:
        """The distance between opposite corners of the bounds."""
        widths = np.broadcast_to(self.high - self.low, (1, *image_shape))
        return float(self.distances(widths, np.zeros(image_shape))[0])

    def admits(self, points: np.ndarray, clean: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Which points lie in the ball, the bounds and the masks. Every witness passes this test."""
        allowed = (points >= self.low) & (points <= self.high) & np.isfinite(points)
        if masks is not None:
            allowed &= masks | (points == clean)
        return allowed.all(axis=tuple(range(1, points.ndim))) & self.reaches(self.distances(points, clean))

    def reaches(self, distances: np.ndarray) -> np.ndarray:
        return within(distances, self.eps, self.bounds)

    def pull_inside(self, points: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Shrinks the points that float32 sums left just outside the ball."""
        points = points.copy()
        distances = self.distances(points, clean)
        for row in np.flatnonzero(~self.reaches(distances)):
            offset = (points[row].astype(np.float64) - clean[row]) * (self.eps / distances[row])
            rounded = (clean[row] + offset).astype(np.float32)
            overshot = np.abs(rounded.astype(np.float64) - clean[row]) > np.abs(offset)
            points[row] = np.where(overshot, np.nextafter(rounded, clean[row]), rounded)
        return points


NormChoice = str | type[Threat]


class Norm(Threat):
    """A ball of an Lp norm."""

    order: ClassVar[float]
    dual_order: ClassVar[float]

    @abc.abstractmethod
    def move_to_plane(self, point: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        """The shortest move in the bounds with `normal · move = -gap`, or the one that gets nearest."""

    def length(self, vector: jax.Array) -> jax.Array:
        return jnp.linalg.norm(vector.ravel(), self.order)

    def dual_length(self, vector: jax.Array) -> jax.Array:
        return jnp.linalg.norm(vector.ravel(), self.dual_order)

    def on_sphere(self, key: jax.Array, clean: jax.Array) -> jax.Array:
        direction = self.random_direction(key, clean)
        return self.clip(clean + self.eps * direction / jnp.maximum(self.length(direction), TINY))

    def distances(self, points: np.ndarray, clean: np.ndarray) -> np.ndarray:
        offsets = points.astype(np.float64) - clean
        return np.linalg.norm(offsets.reshape(len(points), math.prod(points.shape[1:])), self.order, axis=1)

    def _towards_plane(self, point: jax.Array, normal: jax.Array, gap: jax.Array) -> tuple[jax.Array, ...]:
        """Each pixel's direction, slope and room on the way to the plane, and the gain that reaches it."""
        normal, scale = _rescale(normal)
        sign = -jnp.sign(gap) * jnp.sign(normal)
        return sign, jnp.abs(normal), self.room(point, sign), jnp.abs(gap) / scale


class Linf(Norm):
    name = "Linf"
    order = math.inf
    dual_order = 1

    def _check(self) -> None:
        if not isinstance(self.span, jax.core.Tracer) and self.eps > self.span:
            raise InputError(
                f"eps={self.eps:g} under Linf is more than the whole pixel range {self.bounds or [0, 1]}. "
                f"Did you mean {self.eps:g}/255?"
            )

    def project(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        return self.clip(jnp.clip(point, clean - self.eps, clean + self.eps))

    def unit(self, gradient: jax.Array) -> jax.Array:
        return jnp.sign(gradient)

    def random_direction(self, key: jax.Array, like: jax.Array) -> jax.Array:
        return self.movable(2 * keys.uniform(key, like.shape) - 1)

    def move_to_plane(self, point: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        sign, weight, room, needed = self._towards_plane(point, normal, gap)
        return sign * jnp.minimum(fill_level(weight, jnp.ones_like(room), room, needed), room)


class L2(Norm):
    name = "L2"
    order = 2
    dual_order = 2

    def project(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        # Scaling first and clipping after would waste the radius on pixels that the bounds cut off.
        offset = point - clean
        squared_scale = fill_level(1, offset**2, self.room(clean, offset) ** 2, self.eps**2)
        return self.clip(clean + jnp.sqrt(jnp.minimum(squared_scale, 1)) * offset)

    def move_to_plane(self, point: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        sign, weight, room, needed = self._towards_plane(point, normal, gap)
        return sign * jnp.minimum(fill_level(weight, weight, room, needed) * weight, room)


class L1(Norm):
    name = "L1"
    order = 1
    dual_order = math.inf

    def project(self, point: jax.Array, clean: jax.Array) -> jax.Array:
        offset = point - clean
        size, room = jnp.abs(offset).ravel(), self.room(clean, offset).ravel()
        _, cut = bisect(lambda cut: jnp.sum(jnp.clip(size - cut, 0, room)) > self.eps, jnp.max(size))
        return self.clip(clean + jnp.sign(offset) * jnp.clip(size - cut, 0, room).reshape(clean.shape))

    def ascend(self, point: jax.Array, gradient: jax.Array, size: Any) -> jax.Array:
        """The steepest step: the pixels with the largest slopes move as far as they can, in turn."""
        room = jnp.minimum(self.room(point, gradient), size) * (gradient != 0)
        return point + jnp.sign(gradient) * _steepest_first(jnp.abs(gradient), room, room, size)

    def move_to_plane(self, point: jax.Array, normal: jax.Array, gap: jax.Array) -> jax.Array:
        sign, weight, room, needed = self._towards_plane(point, normal, gap)
        if self.bounds is not None:  # which may be infinite
            room = jnp.minimum(room, 2 * needed / jnp.maximum(weight, 1e-6))
        return sign * _steepest_first(weight, room, weight * room, needed)


def _steepest_first(weight: jax.Array, room: jax.Array, gain: jax.Array, needed: Any) -> jax.Array:
    """How far each pixel moves to gain `needed` in all. The steepest go first, and use all their room."""
    shape = room.shape
    weight, room, gain = map(jnp.ravel, (weight, room, gain))
    low, high = bisect(lambda cut: jnp.sum(jnp.where(weight > cut, gain, 0)) >= needed, jnp.max(weight))
    full, partial = weight > high, (weight > low) & (weight <= high)
    missing = needed - jnp.sum(jnp.where(full, gain, 0))
    share = jnp.clip(missing / jnp.maximum(jnp.sum(jnp.where(partial, gain, 0)), TINY), 0, 1)
    return (room * jnp.where(full, 1, share * partial)).reshape(shape)


def _rescale(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Brings the largest entry to 1, so that squares neither overflow nor vanish."""
    scale = divisor(jnp.max(jnp.abs(vector)))
    return vector / scale, scale


def within(distances: Any, eps: float, bounds: Bounds | None) -> Any:
    """Whether distances are at most eps, allowing `TOLERANCE` in [0, 1] and float64's rounding elsewhere."""
    return distances <= (eps + TOLERANCE if bounds is None else eps * (1 + 1e-12))


def norm_named(norm: object) -> type[Threat]:
    if isinstance(norm, type) and issubclass(norm, Threat):
        if lacking := sorted(norm.__abstractmethods__ | ({"name"} - vars(norm).keys())):
            raise InputError(f"The threat {norm.__name__} must define {' and '.join(lacking)}.")
        return norm
    # The exact name comes first and then the user's, since a user's "Patch" may stand beside our "patch".
    for name in sorted(NORMS, key=lambda name: (name != norm, name in BUILT_IN_THREATS)):
        if isinstance(norm, str) and norm.lower() == name.lower():
            return norm_named(NORMS[name])
    raise InputError(
        f"The norm {norm!r} is unknown. Choose from {', '.join(NORMS)}, or define a subclass of a3jax.Threat."
    )


def make_threat(norm: object, eps: object, bounds: Bounds | None = None) -> Threat:
    """The threat that a user asked for, or a refusal."""
    threat_type = norm_named(norm)
    if eps is None:
        raise InputError("No eps was given. State the radius for pixels in [0, 1], such as eps=8/255.")
    if isinstance(eps, np.ndarray | jax.Array) and eps.ndim == 0:
        eps = eps.item()
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise InputError(f"eps must be one number, such as 8/255, and is {eps!r}.")
    radius = float(eps)
    threat = threat_type(radius, bounds)
    if not 0 <= radius < math.inf:
        raise InputError(f"eps must be finite and not negative, and is {radius}.")
    threat._check()
    return threat
