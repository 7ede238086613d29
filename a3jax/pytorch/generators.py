"""Seeds the random generators that a module can reach, and puts their states back afterwards."""

import contextlib
import copy
import pickle
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

# Held while the global generators are seeded or a module is on loan. JAX calls back from any thread.
LOCK = threading.RLock()


class Generators:
    """The global generators of PyTorch, Python and NumPy, and those that the module can reach."""

    def __init__(self, held: Iterable[Any], device: torch.device) -> None:
        self._pytorchs = [torch.default_generator]
        if device.type == "cuda":
            self._pytorchs += torch.cuda.default_generators
        elif device.type == "mps":
            self._pytorchs.append(torch.mps._get_default_mps_generator())
        self._others = [random, np.random, *held]

    def states(self) -> tuple[bytes, bytes]:
        """The state of PyTorch's global generators, whose draws an export records, and that of the rest."""
        return _comparable(self._pytorchs), _comparable(self._others)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        generators = [*self._pytorchs, *self._others]
        # Each gets a seed of its own, since several of them run the same algorithm.
        seeds = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
        with LOCK, contextlib.ExitStack() as stack:
            for generator, own_seed in zip(generators, seeds, strict=True):
                stack.callback(_restore, generator, _state(generator))
                _seed(generator, own_seed)
            yield


def is_generator(value: Any) -> bool:
    return type(value) in (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def copy_of(generator: Any) -> Any:
    return generator.clone_state() if isinstance(generator, torch.Generator) else copy.deepcopy(generator)


def _comparable(generators: Sequence[Any]) -> bytes:
    return b"".join(
        state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
        for state in map(_state, generators)
    )


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _restore(generator, type(generator.bit_generator)(seed).state)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
