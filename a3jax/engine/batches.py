"""Gets rows into batches and out again. There are at most two sizes, since each costs a compilation."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.images import Images, as_pixels
from a3jax.engine.devices import Devices
from a3jax.engine.platform import Platform
from a3jax.transforms import jaxprs
from a3jax.transforms.tracing import Program

T = TypeVar("T")

# Up to this many rows, a second batch size would not repay its compilation.
_ONE_SIZE_UP_TO = 8
_RESIDENT_SHARE = 0.1  # the share of a device's free memory that the test set may take


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    """The two batch sizes, in rows over all of a host's devices. `large` is a multiple of `small`."""

    large: int
    small: int
    devices: int = 1
    small_cost: float = 1  # what a row costs in the small batch, as a multiple of its cost in the large one

    @classmethod
    def choose(cls, devices: Devices, most: int, images: int) -> "BatchSizes":
        """Chooses the sizes for a test set of so many `images`, with at most `most` rows on each device."""
        platform, count = devices.platform, len(devices)
        least, each = platform.batch_range[0], math.ceil(images / count)
        large = min(most, max(_power_of_two(each / devices.threads), least))
        small = large if large <= max(least, _ONE_SIZE_UP_TO) else least
        return cls(large // small * small * count, small * count, count, platform.small_batch_cost)

    def at_most(self, rows: float) -> "BatchSizes":
        """These sizes, with the large one halved until it is no more than `rows`, or is the small one."""
        large = self.large
        while large > max(rows, self.small):
            large = max(large // self.small // 2, 1) * self.small
        return dataclasses.replace(self, large=large)

    def halved(self) -> "BatchSizes | None":
        """The next smaller sizes. There are none below one row for each device."""
        if self.large > self.small:
            return self.at_most(self.large // 2)
        size = _power_of_two(self.small // self.devices / 2) * self.devices
        return None if size == self.small else dataclasses.replace(self, large=size, small=size)

    def for_rows(self, count: int) -> int:
        """The size at which so many rows advance fastest, if they can take turns."""
        return self.large if count * self.small_cost >= self.large else self.small

    def cover(self, count: int) -> list[int]:
        """The sizes of the cheapest batches that together hold `count` rows."""
        whole, rest = divmod(count, self.large)
        size = self.for_rows(math.ceil(rest / self.small) * self.small)
        return [self.large] * whole + [size] * math.ceil(rest / size)


class ResidentImages:
    """Keeps the test set on an accelerator, so that an image goes up once however often it is tried.

    A set that doesn't fit, or that is in the device's own memory already, is read for each try.
    """

    def __init__(self, images: Images, devices: Devices) -> None:
        self.images, self._devices, self._dtype = images, devices, images.compact(slice(1)).dtype
        fits = self._dtype.itemsize * math.prod(images.shape) <= _RESIDENT_SHARE * devices.free_bytes()
        self._keeps, self._is_up = fits and not devices.platform.on_host, np.zeros(len(images), bool)
        self._stored: jax.Array | None = None

    def batch(self, ids: np.ndarray) -> Any:
        """These images, as an argument for a program."""
        if not self._keeps:
            return self.images[ids]
        devices, ids = self._devices, ids.astype(np.int32)
        if self._stored is None:
            self._stored = devices.zeros(self.images.shape, self._dtype, whole=True)
        if not self._is_up[ids].all():
            self._stored = _with_rows(self._stored, ids, devices.replicate(self.images.compact(ids)))
            self._is_up[ids] = True
        return devices.scatter(_rows(self._stored, ids))

    def release(self) -> None:
        """Frees the memory for good."""
        self._keeps, self._stored = False, None


def preferred_size(program: Program, platform: Platform) -> int:
    """The fastest batch size for one device, a power of two, before the memory is considered."""
    equations, traced_size = list(jaxprs.equations(program.jaxpr)), program.images.shape[0]

    def image_bytes(equations: list[Any]) -> list[float]:
        outputs = [program.images, *(var.aval for equation in equations for var in equation.outvars)]
        return [4 * a.size / traced_size for a in outputs if getattr(a, "shape", ())[:1] == (traced_size,)]

    # Layers should stay in the cache, unless reading the weights for each batch would cost more.
    weights = sum(4 * weight.size for weight in program.weights)
    products = image_bytes([e for e in equations if e.primitive.name in jaxprs.PRODUCTS])
    fitting = max(platform.layer_bytes / max(image_bytes(equations)), 0.75 * weights / sum(products))
    fitting = min(fitting, platform.batch_pixels * traced_size / program.images.size)
    return _power_of_two(np.clip(fitting, *platform.batch_range))


def deal(rows: np.ndarray, costs: np.ndarray, hands: int, unit: int) -> list[np.ndarray]:
    """Deals `rows` into `hands` shares of about equal cost, in blocks of `unit`. Put the costliest first."""
    loads, owners = [0] * hands, []
    for cost in costs[::unit].tolist():
        hand = loads.index(min(loads))
        owners.append(hand)
        loads[hand] += cost
    owner = np.repeat(owners, unit)[: len(rows)]
    return [rows[owner == hand] for hand in range(hands)]


def in_batches(function: Callable[..., T], sizes: int | list[int], *rows: Any) -> T:
    """Computes `function(*rows)` batch by batch, and joins the results on the host.

    `sizes` is one size for all batches, or each one's own. The last row is repeated to pad the last batch.
    """
    count = len(rows[0])
    sizes = [sizes] * math.ceil(count / sizes) if isinstance(sizes, int) else sizes
    places = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return take(join([function(*take(rows, each)) for each in places]), np.arange(count))


def join(batches: list[T]) -> T:
    """Brings batches to the host as one."""
    return jax.tree.map(lambda *parts: np.concatenate([np.asarray(part) for part in parts]), *batches)


def take(rows: T, index: np.ndarray) -> T:
    """Some rows of a batch, by their numbers or by a mask, on the host."""
    index = np.flatnonzero(index) if index.dtype == bool else index
    return jax.tree.map(lambda array: np.asarray(array).take(index, axis=0, mode="clip"), rows)


def fetch(array: jax.Array, rows: np.ndarray, on_host: bool) -> np.ndarray:
    """Some rows of an array, on the host. If they are the lesser part of it, only they are copied."""
    if on_host or 2 * len(rows) > len(array):
        return np.asarray(array)[rows]
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    each = len(array) // len(shards)
    wanted = [_row(shards[row - row % each], row % each) for row in rows.tolist()]
    return np.array(jax.device_get(wanted), array.dtype).reshape(-1, *array.shape[1:])


_row = jax.jit(operator.getitem)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(stored: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return stored.at[ids].set(rows)


@jax.jit
def _rows(stored: jax.Array, ids: jax.Array) -> jax.Array:
    # From a table, since XLA's division by 255 can differ from the host's in the last bit.
    levels = jnp.asarray(as_pixels(np.arange(256, dtype=np.uint8)))
    return levels[stored[ids]] if stored.dtype == np.uint8 else stored[ids]


def _power_of_two(number: float) -> int:
    """The largest power of two that is no more than `number`, and at least 1."""
    return 1 << (max(int(number), 1).bit_length() - 1)
