"""This host's devices. Each holds all the weights, and an equal share of a batch's rows."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from a3jax.core.loaders import host_memory_bytes
from a3jax.engine.platform import Platform, platform_of
from a3jax.kernels.batch import narrow_type
from a3jax.transforms.meshes import outside_mesh

_ROWS = "a3jax_rows"
_WHOLE, _BY_ROWS = jax.P(), jax.P(_ROWS)
# Python's lock lets only so many threads feed XLA. Further cores are used within each operation.
MOST_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Devices:
    members: tuple[Any, ...]
    platform: Platform

    @classmethod
    def local(cls) -> "Devices":
        """All of this host's, unless `jax.default_device` names one."""
        chosen = jax.config.values["jax_default_device"]
        members = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
        return cls(tuple(members), platform_of(members[0]))

    def __hash__(self) -> int:
        return hash(self.members)  # it is looked up at every launch, and the platform is slow to hash

    def __len__(self) -> int:
        return len(self.members)

    def only(self, device: Any) -> "Devices":
        return dataclasses.replace(self, members=(device,))

    @property
    def are_cpus(self) -> bool:
        return bool(self.members[0].platform == "cpu")

    @property
    def threads(self) -> int:
        """Searches to run at once: one for each core of a CPU. One alone keeps an accelerator full."""
        each = max(cores() // len(self), 1)
        return each // math.ceil(each / MOST_THREADS) if self.platform.on_host else 1

    def free_bytes(self) -> float:
        """On each device."""
        stats = self.members[0].memory_stats() or {}
        if "bytes_limit" in stats:
            return float(stats["bytes_limit"] - stats.get("bytes_in_use", 0))
        return host_memory_bytes() / len(self)

    def scatter(self, rows: Any) -> Any:
        """Gives each device its share of the first axis."""
        return jax.device_put(rows, self._place(_BY_ROWS))

    @outside_mesh()
    def replicate(self, tree: Any) -> Any:
        return jax.device_put(jax.tree.map(_on_this_host, tree), self._place(_WHOLE))

    def zeros(self, shape: tuple[int, ...], dtype: Any, *, whole: bool = False) -> jax.Array:
        """Made on the devices. Each gets its share of the first axis, or else the whole."""
        sharding = self._sharding(_WHOLE if whole else _BY_ROWS)
        return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)(shape, dtype)

    def jit(self, function: Callable[..., Any], arguments: int, gives_rows: bool, donates: bool) -> Any:
        """`function(shared, *rows)`, which is written for one device, over all of them.

        With `donates`, it may overwrite the last of its arguments.
        """
        inputs, outputs = (_WHOLE, *[_BY_ROWS] * (arguments - 1)), _BY_ROWS if gives_rows else _WHOLE
        if len(self) > 1:
            mesh = self._sharding(_WHOLE).mesh
            function = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return jax.jit(
            function,
            in_shardings=tuple(map(self._sharding, inputs)),
            out_shardings=self._sharding(outputs),
            donate_argnums=arguments - 1 if donates else (),
        )

    def own_key(self, key: jax.Array) -> jax.Array:
        """Within a compiled function: key data that differ from one device to the next."""
        if len(self) == 1:
            return key
        return key.at[0].add(jax.lax.axis_index(_ROWS).astype(key.dtype))

    def _sharding(self, spec: Any) -> Any:
        if len(self) == 1:
            return jax.sharding.SingleDeviceSharding(self.members[0])
        return jax.NamedSharding(jax.sharding.Mesh(self.members, _ROWS), spec)

    def _place(self, spec: Any) -> Any:
        """Given a device and not a sharding, CPU clients share the memory."""
        return self.members[0] if len(self) == 1 else self._sharding(spec)


def narrowed(tree: Any) -> Any:
    """As 32-bit host arrays, also in JAX's 64-bit mode."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, narrow_type(np.asarray(leaf).dtype)), tree)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_this_host(array: Any) -> Any:
    """Weights may come from training, spread over all the hosts."""
    if getattr(array, "is_fully_addressable", True):
        return array
    return multihost_utils.process_allgather(array, tiled=True)
