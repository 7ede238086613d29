"""A function of a batch, compiled for this host's devices when it is first needed."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from a3jax.engine.devices import MOST_THREADS, Devices, cores, out_of_memory
from a3jax.transforms import unstable
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.options import options_for
from a3jax.transforms.tracing import first_line

_being_compiled: set["Executable"] = set()


class Executable:
    """`function(shared, rows)`, where every device gets all of `shared` and its share of `rows`.

    Args:
        function: Written for one device.
        shared: The types of that argument.
        rows: The types of one device's share.
        role: Which compiler options suit it: "model", "kernel", "weights", or None for the verdict.
        donated: The types of one device's share of a third argument, which a call may overwrite.

    Attributes:
        notes: For the report, on anything that had to be done a slower way.
    """

    def __init__(
        self,
        devices: Devices,
        function: Callable[..., Any],
        shared: Any,
        rows: Any,
        role: str | None = None,
        *,
        donated: Any = None,
    ) -> None:
        self.devices, self.function, self.role = devices, function, role
        self.donates = donated is not None
        by_rows = (rows, donated) if self.donates else (rows,)
        self.types = types_of(shared), *types_of(by_rows, len(devices))
        self.notes: set[str] = set()
        self._x64 = jax.config.values["jax_enable_x64"]
        self._compiled: dict[Devices, Any] = {}
        self._lowered: Any = None
        self._serialised: Any = None
        self._started = False
        self._lock = threading.RLock()

    def start_compiling(self) -> None:
        """In the background. If that fails, the first call tries again and raises the error."""
        if not (self._compiled or self._started):
            self._started = True
            # Lowering holds Python's lock, so it is done here, where the earlier programs go first.
            with contextlib.suppress(Exception):
                self._lowered = self._lower(self.devices)
            _compilers().submit(self.on, self.devices)

    def on(self, devices: Devices) -> Any:
        """The compiled program, for its own devices or for a private CPU client's."""
        if devices not in self._compiled:
            with self._lock:
                if devices not in self._compiled:
                    self._compiled[devices] = self._copy_to(devices) or self._compile(devices)
        return self._compiled[devices]

    def __call__(self, shared: Any, rows: Any, devices: Devices | None = None, *, donated: Any = None) -> Any:
        arguments = (shared, rows, donated) if self.donates else (shared, rows)
        return self.on(devices or self.devices)(*arguments)

    def working_bytes(self) -> int:
        """What one call takes on each device beyond its arguments, or 0 if XLA doesn't say."""
        memory = self.on(self.devices).memory_analysis()
        return 0 if memory is None else int(memory.temp_size_in_bytes + memory.output_size_in_bytes)

    @outside_mesh()
    def trace(self, devices: Devices | None = None) -> Any:
        with jax.enable_x64(self._x64):
            jitted = (devices or self.devices).jit(
                self.function, rows_out=self.role != "weights", donate=self.donates
            )
            return jitted.trace(*self.types)

    @outside_mesh()
    def _lower(self, devices: Devices) -> Any:
        with jax.enable_x64(self._x64):
            return self.trace(devices).lower()

    @outside_mesh()
    def _compile(self, devices: Devices) -> Any:
        options = options_for(devices.members[0], self.role)
        _being_compiled.add(self)
        try:
            lowered, self._lowered = self._lowered or self._lower(devices), None
            with jax.enable_x64(self._x64):
                compiled = self._compile_with(lowered, options)
        finally:
            _being_compiled.discard(self)
        if options and devices.are_cpus and devices == self.devices and len(devices) == 1:
            self._serialised = unstable.serialise(compiled)
        return compiled

    def _compile_with(self, lowered: Any, options: dict[str, Any]) -> Any:
        try:
            return lowered.compile(options or None)
        except jax.errors.JaxRuntimeError as error:
            if not options or out_of_memory(error):
                raise
            refused = [name for name in options if name in str(error)] or list(options)
        self.notes.add(
            f"This version of XLA refused {', '.join(refused)}, so the search may have been slower."
        )
        return self._compile_with(lowered, {name: options[name] for name in options if name not in refused})

    def _copy_to(self, devices: Devices) -> Any:
        if devices == self.devices:
            return None
        self.on(self.devices)
        try:
            return self._serialised and unstable.load(self._serialised, devices.members[0])
        except Exception as error:  # JAX may have changed that interface in any way
            self.notes.add(f"Programs were compiled again for each core, after {first_line(error)}")
            return None


def is_compiling() -> bool:
    return bool(_being_compiled)


def types_of(tree: Any, rows_times: int = 1) -> Any:
    """The shapes and dtypes of some arrays, with the first axis multiplied."""

    def type_of(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (*(rows_times * n for n in array.shape[:1]), *array.shape[1:]), array.dtype
        )

    return jax.tree.map(type_of, tree)


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cores(), MOST_THREADS), "a3jax-compiler")
