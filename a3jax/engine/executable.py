"""A function of a batch, compiled for this host's devices when it is first needed."""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from a3jax.core.errors import first_line, out_of_memory
from a3jax.engine.devices import MOST_THREADS, Devices, cores
from a3jax.transforms import unstable
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.speed.options import options_for

being_compiled: set["Executable"] = set()
_compilers = ThreadPoolExecutor(min(cores(), MOST_THREADS), "a3jax-compiler")  # its threads start on demand


class Executable:
    """Runs `function(shared, *rows)` on the devices. Each gets all of `shared`, and its share of the rows.

    Args:
        function: What one device computes.
        role: Which compiler options suit it: "model", "kernel", "weights", or None for the verdict.
        types: The arguments' shapes and dtypes, with the rows of all the devices.
        donates: Whether a call may overwrite its last argument.

    Attributes:
        notes: Remarks for the report, on anything that had to be done a slower way.
    """

    def __init__(
        self, function: Any, devices: Devices, role: str | None, *types: Any, donates: bool = False
    ) -> None:
        self.devices, self.role, self.types = devices, role, types
        self.notes: set[str] = set()
        self._function, self._donates = function, donates
        self._x64 = jax.config.values["jax_enable_x64"]
        self._compiled: dict[Devices, Any] = {}
        self._lowered: Any = None
        self._serialised: Any = None
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any, on: Devices | None = None) -> Any:
        devices = self.devices if on is None else on
        return (self._compiled.get(devices) or self.on(devices))(*arguments)

    def start_compiling(self) -> None:
        """Starts to compile in the background. If that fails, the first call tries again and raises."""
        if not (self._compiled or self._lowered):
            # Lowering holds Python's lock, so it is done here, where the earlier programs go first.
            with contextlib.suppress(Exception), outside_mesh(), jax.enable_x64(self._x64):
                self._lowered = self.trace().lower()
                _compilers.submit(self.on, self.devices)

    def on(self, devices: Devices) -> Any:
        """The program compiled for `devices`, which are its own or one thread's private CPU client."""
        with self._lock, outside_mesh(), jax.enable_x64(self._x64):
            if devices not in self._compiled:
                self._compiled[devices] = self._copy_to(devices) or self._compile(devices)
                self._lowered = None
        return self._compiled[devices]

    def working_bytes(self) -> int:
        """The memory that one call takes on each device beyond its arguments, or 0 if XLA doesn't say."""
        memory = self.on(self.devices).memory_analysis()
        return 0 if memory is None else int(memory.temp_size_in_bytes + memory.output_size_in_bytes)

    def trace(self, devices: Devices | None = None) -> Any:
        devices, gives_rows = devices or self.devices, self.role != "weights"
        return devices.jit(self._function, len(self.types), gives_rows, self._donates).trace(*self.types)

    def _compile(self, devices: Devices) -> Any:
        options = options_for(devices.members[0], self.role)
        being_compiled.add(self)
        try:
            compiled = self._compile_with(self._lowered or self.trace(devices).lower(), options)
        finally:
            being_compiled.discard(self)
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
        """Loads the compiled program on another CPU client, or returns None if it must be compiled there."""
        if devices == self.devices:
            return None
        self.on(self.devices)
        try:
            return self._serialised and unstable.load(self._serialised, devices.members[0])
        except Exception as error:  # JAX may have changed that interface in any way
            self.notes.add(f"Programs were compiled again for each core, after {first_line(error)}")
            return None


class Types(NamedTuple):
    """The structure, shapes and dtypes of some arrays, as a key to what is compiled for them."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, tree: Any) -> "Types":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def tree(self, rows_times: int = 1) -> Any:
        """The tree of `ShapeDtypeStruct`s, with each first axis multiplied by `rows_times`."""
        leaves = [
            jax.ShapeDtypeStruct((rows_times * shape[0], *shape[1:]) if shape else (), dtype)
            for shape, dtype in self.leaves
        ]
        return jax.tree.unflatten(self.structure, leaves)


@functools.lru_cache(maxsize=256)
def small_program(
    function: Callable[..., Any], settings: tuple[Any, ...], devices: Devices, role: str, types: Types
) -> Executable:
    """The executable of `function(*settings, shared, *rows)`. It holds no model, so evaluations share it."""
    return Executable(functools.partial(function, *settings), devices, role, *types.tree())
