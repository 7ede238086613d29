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
        """All of this host's devices, or the one that `jax.default_device` names."""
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
        """How many searches run at once: up to one for each core of a CPU, and one on an accelerator."""
        each = max(cores() // len(self), 1)
        return each // math.ceil(each / MOST_THREADS) if self.platform.on_host else 1

    def free_bytes(self) -> float:
        """The memory that is free on each device."""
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
        """Makes zeros on the devices. Each gets its share of the first axis, or with `whole` all of it."""
        sharding = self._sharding(_WHOLE if whole else _BY_ROWS)
        return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)(shape, dtype)

    def jit(self, function: Callable[..., Any], arguments: int, gives_rows: bool, donates: bool) -> Any:
        """Jits `function(shared, *rows)`, which is written for one device, to run on all of them.

        The result is split by rows if it `gives_rows`. With `donates`, it may overwrite its last argument.
        """
        inputs = (_WHOLE,) + (_BY_ROWS,) * (arguments - 1)
        outputs = _BY_ROWS if gives_rows else _WHOLE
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
        """Makes key data differ from one device to the next. Call it within a compiled function."""
        if len(self) == 1:
            return key
        return key.at[0].add(jax.lax.axis_index(_ROWS).astype(key.dtype))

    def _sharding(self, spec: Any) -> Any:
        if len(self) == 1:
            return jax.sharding.make_single_device_sharding(self.members[0])
        return jax.NamedSharding(jax.sharding.Mesh(self.members, _ROWS), spec)

    def _place(self, spec: Any) -> Any:
        """A target for `device_put`. CPU clients share memory when given a device, and not a sharding."""
        return self.members[0] if len(self) == 1 else self._sharding(spec)


def narrowed(tree: Any) -> Any:
    """The tree with NumPy arrays for leaves, whose numbers have 32 bits even in JAX's 64-bit mode."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, narrow_type(np.asarray(leaf).dtype)), tree)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_this_host(array: Any) -> Any:
    """Gathers an array that is spread over several hosts, as weights from training may be."""
    if getattr(array, "is_fully_addressable", True):
        return array
    return multihost_utils.process_allgather(array, tiled=True)
