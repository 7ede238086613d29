"""Each contender has a process to itself, so that none finds another's threads, memory or compiled code."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import jax

T = TypeVar("T")


class Worker(ProcessPoolExecutor):
    """Runs functions in a process of its own. If it is `alone` on the GPU, JAX reserves memory as usual."""

    def __init__(self, alone: bool = False) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (alone,))

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.submit(function, *arguments).result()


def _start(alone: bool) -> None:
    if not alone:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)


def peak_megabytes() -> int:
    """The most memory that this process has taken."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 1_000_000
