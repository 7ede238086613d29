"""Seeds the random generators that a module can reach, and puts their states back afterwards."""

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

# Held while the global generators are seeded or a snapshot is installed. JAX calls back from any thread.
LOCK = threading.RLock()


class Generators:
    """The global generators of PyTorch, Python and NumPy, and those that the module holds."""

    def __init__(self, held: Iterable[Any], device: torch.device) -> None:
        self._pytorchs = [torch.default_generator]
        if device.type == "cuda":
            self._pytorchs += torch.cuda.default_generators
        elif device.type == "mps":
            self._pytorchs.append(torch.mps._get_default_mps_generator())
        self._others = [random, np.random, *held]

    def states(self) -> tuple[bytes, bytes]:
        """Two states: that of PyTorch's global generators, whose draws an export records, and the rest's."""
        return b"".join(map(_state_bytes, self._pytorchs)), b"".join(map(_state_bytes, self._others))

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        controls = list(map(_controls, self._pytorchs + self._others))
        # Each gets a seed of its own, since several of them run the same algorithm.
        seeds = np.random.SeedSequence(seed).generate_state(len(controls)).tolist()
        with LOCK, contextlib.ExitStack() as stack:
            for (get_state, set_state, set_seed), own_seed in zip(controls, seeds, strict=True):
                stack.callback(set_state, get_state())
                set_seed(own_seed)
            yield


def is_generator(value: Any) -> bool:
    return type(value) in (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _controls(generator: Any) -> tuple[Callable[..., Any], ...]:
    """The functions that get a generator's state, set its state, and seed it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state, generator.manual_seed
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        set_state = functools.partial(setattr, bits, "state")
        return lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed).state)
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate, generator.seed
    return generator.get_state, generator.set_state, generator.seed


def _state_bytes(generator: Any) -> bytes:
    state = _controls(generator)[0]()
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)
