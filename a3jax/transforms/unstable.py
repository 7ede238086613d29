"""The calls to interfaces that JAX and XLA don't promise to keep.

Nothing here runs on import. When a call fails, its caller does without it, and the report has a note.
"""

import contextlib
from typing import Any

import jax


def bare(program: Any) -> Any:
    """The jaxpr itself. Before JAX 0.12, one with constants has a wrapper."""
    return getattr(program, "jaxpr", program)


def source_of(program: Any) -> str:
    """The name and file of the function that was traced to this program, or "" if JAX doesn't say."""
    return getattr(program.debug_info, "func_src_info", "")


def evaluate(program: Any, *arguments: Any) -> list[Any]:
    return jax.core.eval_jaxpr(bare(program), getattr(program, "consts", []), *arguments)


def without_dead_code(jaxpr: Any) -> Any:
    """Drops unused equations. Unlike `jaxprs.pruned`, it also drops a loop's unused state."""
    from jax.interpreters.partial_eval import dce_jaxpr

    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def new_cpu_device() -> Any:
    """The device of a new CPU client, whose threads stay on the cores that the calling thread may use."""
    from jaxlib.xla_client import make_cpu_client

    client: Any = make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


def serialise(compiled: Any) -> Any:
    """Serialises a compiled CPU program that has not run yet, for `load`. Returns None if that fails."""
    with contextlib.suppress(Exception):  # a callback, for one, can fail to pickle in any way
        from jax.experimental import serialize_executable

        saved = serialize_executable.serialize(compiled)
        # One that came from the persistent cache is saved without its object code.
        if b"\x7fELF\x02\x01\x01" in saved[0]:
            return saved
    return None


def load(saved: Any, device: Any) -> Any:
    from jax.experimental import serialize_executable

    code, inputs, outputs = saved
    return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])
