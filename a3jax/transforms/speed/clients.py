"""A CPU client of its own for each thread of the search.

JAX's one client spreads each operation over one pool of threads, so searches that share it wait on each
other. A private client has its own pool on its own cores, and shares the same memory.
"""

import contextlib
import functools
import os
import queue
import sys
from collections.abc import Iterator
from typing import Any

from a3jax.transforms import unstable


class CoreClients:
    """`count` clients that share out this process's cores. Off Linux there are none."""

    def __init__(self, count: int) -> None:
        self.count = count if count > 1 and sys.platform == "linux" else 0
        self._free: queue.SimpleQueue[tuple[frozenset[int], Any]] = queue.SimpleQueue()
        for first in range(self.count):
            cores = sorted(os.sched_getaffinity(0))
            # Rounding can depend on the number of threads, so all clients have the same number.
            own = frozenset(cores[first::count][: len(cores) // count])
            self._free.put((own, _device_on(own)))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Any]:
        """Lends a free client's device, and meanwhile pins the calling thread to that client's cores."""
        cores, device = self._free.get()
        try:
            with _pinned(cores):
                yield device
        finally:
            self._free.put((cores, device))


@functools.cache
def _device_on(cores: frozenset[int]) -> Any:
    with _pinned(cores):
        return unstable.new_cpu_device()


@contextlib.contextmanager
def _pinned(cores: frozenset[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
