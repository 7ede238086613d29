"""Runs a host's searches on several threads, while the calling thread keeps watch."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures

import jax

from a3jax.core.errors import first_line
from a3jax.engine.model import TracedModel
from a3jax.engine.search import Search
from a3jax.transforms import jaxprs
from a3jax.transforms.speed.clients import CoreClients

TICK, SAVE_EVERY = 0.2, 120.0  # seconds between looks at the threads, and between saves of a search
_HEAVY_WEIGHTS = 1 << 20  # a model with so many weights has large matrix products


class Threads:
    """The threads that run searches. On a CPU, each may get an XLA client with cores of its own."""

    def __init__(self, model: TracedModel) -> None:
        self._devices, program = model.devices, model.program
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
            model.add_note(f"The cores shared one CPU client, which is slower, after {first_line(error)}")
            self._clients = CoreClients(0)

    def run(self, searches: list[Search], save: Callable[[Search], None], watch: Callable[[], None]) -> None:
        """Runs the searches to their end, unless one fails or `watch` raises.

        Args:
            save: Called now and then, and when the run is interrupted, at a moment between two launches.
            watch: Called on this thread every `TICK` seconds.
        """
        stopped, interrupted, x64 = threading.Event(), threading.Event(), jax.config.values["jax_enable_x64"]
        saved_at = dict.fromkeys(searches, time.monotonic())
        # A few searches do better to share all the cores.
        has_own_client = 0 < self._clients.count < 2 * len(searches)

        def save_if_due(search: Search) -> None:
            if time.monotonic() - saved_at[search] >= (0 if interrupted.is_set() else SAVE_EVERY):
                save(search)
                saved_at[search] = math.inf if search.finished else time.monotonic()

        def work(search: Search) -> None:
            client = self._clients.borrowed() if has_own_client else contextlib.nullcontext()
            with client as device, jax.enable_x64(x64):
                for _ in search.steps(self._devices.only(device) if device else self._devices):
                    stops = stopped.is_set()
                    save_if_due(search)
                    if stops:
                        return

        def save_finished() -> None:
            for search in searches:
                if search.finished:
                    save_if_due(search)

        workers = futures.ThreadPoolExecutor(self.count, "a3jax-search")
        try:
            jobs = {workers.submit(work, search) for search in searches if not search.finished}
            while jobs:
                done, jobs = futures.wait(jobs, TICK, futures.FIRST_EXCEPTION)
                for job in done:
                    job.result()
                if jobs:
                    watch()
                    save_finished()
        except KeyboardInterrupt:
            interrupted.set()
            raise
        finally:
            stopped.set()
            workers.shutdown(cancel_futures=True)
            if interrupted.is_set():
                save_finished()
