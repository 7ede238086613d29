"""Made-up weights and images that depend only on a name and a shape, so that no file has to hold them."""

import math
import zlib

import numpy as np

# The legacy generator's stream never changes. A prime length keeps the repeats out of step with any shape.
_POOL = np.random.RandomState(0).uniform(-1, 1, 1_000_003).astype(np.float32)


def _uniform(name: str, shape: tuple[int, ...]) -> np.ndarray:
    start, size = zlib.crc32(name.encode()) % len(_POOL), math.prod(shape)
    first = _POOL[start : start + size]
    return np.concatenate([first, np.resize(_POOL, size - len(first))]).reshape(shape)


def weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Makes up a tensor at which activations neither die out nor overflow, and which affects the logits."""
    values, kind = _uniform(name, shape), name.rpartition(".")[2]
    if kind == "weight" and len(shape) > 1:
        values *= math.sqrt(3 / math.prod(shape[1:]))
        return values
    if kind.startswith(("weight", "running_var", "gamma", "alpha", "temperature")):
        return 1 + values / 2
    return values if kind.endswith(("table", "token", "embed")) else values / 5


def images(count: int, side: int) -> np.ndarray:
    return (_uniform("images", (count, side, side, 3)) + 1) / 2
