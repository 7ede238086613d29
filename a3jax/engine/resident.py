"""Keeps the test set on an accelerator, so that an image goes up once however often it is tried."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.images import Images, as_pixels
from a3jax.engine.devices import Devices

_MEMORY_SHARE = 0.1
_LEVELS = as_pixels(np.arange(256, dtype=np.uint8))


class ResidentImages:
    """A set that doesn't fit, or that is in the device's own memory already, is read for each try."""

    def __init__(self, images: Images, devices: Devices) -> None:
        self._images, self._devices = images, devices
        self._dtype = images.compact(slice(1)).dtype
        fits = self._dtype.itemsize * math.prod(images.shape) <= _MEMORY_SHARE * devices.free_bytes()
        self._keeps, self._is_up = fits and not devices.platform.on_host, np.zeros(len(images), bool)
        self._stored: jax.Array | None = None

    def batch(self, ids: np.ndarray) -> Any:
        """These images, as an argument for a program."""
        if not self._keeps:
            return self._images[ids]
        devices, ids = self._devices, ids.astype(np.int32)
        if self._stored is None:
            self._stored = devices.zeros(self._images.shape, self._dtype, whole=True)
        if not self._is_up[ids].all():
            self._stored = _with_rows(self._stored, ids, devices.replicate(self._images.compact(ids)))
            self._is_up[ids] = True
        return devices.scatter(_rows(self._stored, ids))

    def release(self) -> None:
        """Frees the memory for good."""
        self._keeps, self._stored = False, None


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(stored: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return stored.at[ids].set(rows)


@jax.jit
def _rows(stored: jax.Array, ids: jax.Array) -> jax.Array:
    # From a table, since XLA's division by 255 can differ from the host's in the last bit.
    return jnp.asarray(_LEVELS)[stored[ids]] if stored.dtype == np.uint8 else stored[ids]
