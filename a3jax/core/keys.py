"""Random keys that depend on what is drawn, never on how images are batched.

Keys travel as raw `uint32[2]` data, so that they can be stored and saved with the rest of a try.
"""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def stream(seed: int, *names: str | int) -> np.ndarray:
    """The key data of one named use of the seed, such as one restart of one attack."""
    digest = hashlib.sha256(repr((seed, *names)).encode()).digest()
    return np.frombuffer(digest[:8], "<u4").astype(np.uint32)


def for_images(streams: Any, ids: Any) -> Any:
    """Each image's own key data within its stream. For NumPy or JAX arrays."""
    return streams ^ (ids.astype(np.uint32)[:, None] * np.array([1, 0], np.uint32))


def fold(key_data: ArrayLike, *, image: ArrayLike = 0, step: ArrayLike = 0) -> jax.Array:
    """The threefry key of one image and step of a stream, whatever JAX's default generator is.

    Threefry is a block cipher, so keys that merely differ give independent draws. `fold_in` would
    encrypt once more, which doubles a kernel's compilation time.
    """
    offsets = jnp.stack([jnp.asarray(image, jnp.uint32), jnp.asarray(step, jnp.uint32)])
    return jax.random.wrap_key_data(jnp.asarray(key_data) ^ offsets, impl="threefry2x32")


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws from U(0, 1). A flat array of a round length is drawn, which XLA compiles three times faster."""
    size = math.prod(shape)
    draws = jax.random.uniform(key, (size + -size % 16,), jnp.float32)
    return jax.lax.optimization_barrier(draws)[:size].reshape(shape)


def signs(draws: jax.Array) -> jax.Array:
    """±1 from uniform draws."""
    return jnp.where(draws < 0.5, jnp.float32(1), jnp.float32(-1))
