"""Recognises a model that was met before: by its weights for a saved run, and by its code for caches."""

import collections
import enum
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from a3jax.pytorch.reach import Reach
from a3jax.pytorch.snapshot import Snapshot

T = TypeVar("T")
# Settings that say where a model runs are not hashed, so that a run can resume on another machine.
_DEVICE_KEY = re.compile(r"(?i)(^|_)(device|gpu|cuda|local_rank|world_size|worker)s?($|_)")
_LOCATION_KEY = re.compile(r"(?i)(^|_)(path|dir|folder|file|filename|root|host|hostname)s?($|_)|_version$")
_LOCATION = re.compile(r"^(cpu|cuda|mps|xpu|xla)(:\d+)?$|[/\\]")
# A larger tensor outside the state dict is likely to have been computed, and so to depend on rounding.
_MOST_ENTRIES = 16


class Recent(Generic[T]):
    """A cache of the last few values, which are made by a function that is not part of the key."""

    def __init__(self) -> None:
        self._slot: Callable[[Hashable], list[T]] = functools.lru_cache(maxsize=8)(lambda _: [])

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if not (slot := self._slot(key)):
            slot.append(make())
        return slot[0]


def architecture(network: nn.Module) -> tuple[Any, ...]:
    """A key of all that an export depends on. It omits only the values of registered weights and buffers."""
    reach = Reach(network)
    stores = (store for layer in reach.modules for store in (layer._parameters, layer._buffers))
    registered = collections.Counter(id(tensor) for store in stores for tensor in store.values())
    # Whatever is also reached in another way becomes a constant of the export.
    constants = [leaf for leaf in reach.leaves if reach.references[id(leaf)] > registered[id(leaf)]]
    return *reach.outline, digest(constants), torch.get_default_dtype()


def weights_hash(snapshot: Snapshot) -> bytes:
    """Hashes the stored weights and settings, but nothing that a call computes, since rounding varies."""
    with snapshot.installed() as network:
        kinds = [getattr(layer, "original_name", type(layer).__name__) for layer in network.modules()]
        return digest([network.state_dict() or snapshot.leaves, "\n".join(_settings(snapshot)), kinds])


def digest(value: Any) -> bytes:
    """Hashes the bytes of each tensor, array, number and string within a nested value."""
    result = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, nn.Module):  # TorchScript shows its weights only in the state dict
            add(value.state_dict())
        elif isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                add(item)
        elif isinstance(value, torch.Tensor):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            result.update(dense.cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy())
        elif isinstance(value, np.ndarray | int | float | str) and np.asarray(value).dtype != object:
            result.update(np.asarray(value).tobytes())

    add(value)
    return result.digest()


def _settings(snapshot: Snapshot) -> Iterator[str]:
    """The plain values, such as flags, that the model's code can read. The snapshot must be installed.

    It leaves out devices, paths, attributes that no code names, and what a call sets, such as a count.
    """
    reach = snapshot.reach
    named = reach.names_in_code() | {"_buffers"}
    layers = {id(vars(layer)) for layer in reach.modules}
    is_read: dict[int, bool] = {}  # by `id`, whether the code can read a container that another holds
    for number, (place, content) in enumerate(zip(reach.places, reach.read(), strict=True)):
        holder, found = id(place.container), []
        has_attributes = holder in reach.attribute_tables or isinstance(place.container, type)
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            name = key if isinstance(key, str) else ""
            is_layers_number = holder in layers and not name.startswith("_") and type(value) in (int, float)
            counts = (
                is_read.get(holder, True)
                and (not has_attributes or name in named or is_layers_number)
                and (number, name or None) not in snapshot.ever_reassigned
                and not _DEVICE_KEY.search(name)
                and not (isinstance(value, str) and _LOCATION_KEY.search(name))
            )
            if isinstance(value, dict | list | set):
                is_read[id(value)] = is_read.get(id(value), False) or counts
            elif counts:
                found += [f"{name}[{index}]={text}" for index, text in enumerate(_texts(value))]
        yield from sorted(found) if isinstance(content, dict) or type(place.container) is set else found


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, bool | int | float | complex | np.generic | enum.Enum | range | slice | torch.dtype):
        yield str(value)
    elif isinstance(value, str) and not _LOCATION.search(value):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, frozenset):
        yield from sorted(_texts(tuple(value)))
    elif isinstance(value, functools.partial):
        yield from _texts(value.args)
    elif isinstance(value, torch.Tensor) and value.numel() <= _MOST_ENTRIES and not value.is_quantized:
        yield from (f"{entry:.5g}" for entry in value.to_dense().flatten().tolist())
    elif isinstance(value, np.ndarray) and value.size <= _MOST_ENTRIES and value.dtype.kind in "biuf":
        yield from (f"{entry:.5g}" for entry in value.ravel().tolist())
