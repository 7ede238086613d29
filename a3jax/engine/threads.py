"""Searches a host's cohorts on several threads, while the calling thread keeps watch."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent import futures

import jax

from a3jax.engine.devices import Devices
from a3jax.engine.search import Search
from a3jax.engine.search_model import SearchModel
from a3jax.transforms import jaxprs
from a3jax.transforms.cpu.clients import CoreClients
from a3jax.transforms.tracing import first_line

TICK = 0.2  # seconds between looks at the threads
_HEAVY_WEIGHTS = 1 << 20


class Threads:
    def __init__(self, model: SearchModel) -> None:
        self._devices, program = model.traced.devices, model.traced.program
        # A user's callback may not be safe to call from two threads.
        self.count = 1 if program.callbacks else self._devices.threads
        # XLA spreads only convolutions and large products over its threads.
        convolves = any(e.primitive.name == "conv_general_dilated" for e in jaxprs.equations(program.jaxpr))
        heavy = convolves or sum(weight.size for weight in program.weights) >= _HEAVY_WEIGHTS
        # A program can be copied to another client only from a device that has the same number there.
        alone = jax.process_count() == 1 and [device.id for device in self._devices.members] == [0]
        wanted = heavy and alone and self._devices.platform.on_host
        try:
            self._clients = CoreClients(self.count if wanted else 0)
        except Exception as error:  # JAX may have changed that interface in any way
            model.cache.notes.add(
                f"The cores shared one CPU client, which is slower, after {first_line(error)}"
            )
            self._clients = CoreClients(0)

    def run(
        self, searches: list[Search], between_steps: Callable[[Search, bool], None], watch: Callable[[], None]
    ) -> None:
        """Runs the searches to their end, unless one fails or `watch` raises.

        Args:
            between_steps: Called on the search's own thread, and told whether the search is about to stop.
            watch: Called on this thread every `TICK` seconds.
        """
        stop, x64 = threading.Event(), jax.config.values["jax_enable_x64"]

        def work(search: Search) -> None:
            if stop.is_set():
                return
            # A few cohorts do better to share all the cores.
            with self._own_devices(self._clients.count < 2 * len(searches)) as devices, jax.enable_x64(x64):
                for _ in search.steps(devices):
                    between_steps(search, stopping := stop.is_set())
                    if stopping:
                        return

        with futures.ThreadPoolExecutor(self.count, "a3jax-search") as pool:
            try:
                jobs = {pool.submit(work, search) for search in searches if not search.finished}
                while jobs:
                    done, jobs = futures.wait(jobs, TICK, futures.FIRST_EXCEPTION)
                    for job in done:
                        job.result()
                    if jobs:
                        watch()
            finally:
                stop.set()

    @contextlib.contextmanager
    def _own_devices(self, wanted: bool) -> Iterator[Devices]:
        if wanted and self._clients.count:
            with self._clients.borrowed() as device:
                yield self._devices.only(device)
        else:
            yield self._devices
