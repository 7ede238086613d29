"""Hashes a borrowed model: its weights, for saved runs, and its architecture, for the cache of exports."""

import collections
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from a3jax.pytorch.borrowing import Loan
from a3jax.pytorch.reach import Reach
from a3jax.pytorch.settings import settings_of


def weights_hash(loan: Loan) -> bytes:
    """Of the stored weights and settings, and of nothing that a call computes, which depends on rounding."""
    settings = "\n".join(settings_of(loan))
    with loan.lent() as network:
        kinds = [getattr(layer, "original_name", type(layer).__name__) for layer in network.modules()]
        return digest([network.state_dict() or loan.leaves, settings, kinds])


def architecture(network: nn.Module) -> tuple[Any, ...]:
    """All that an export depends on. That leaves out only the values of registered weights and buffers."""
    reach = Reach(network)
    stores = (store for layer in reach.modules for store in (layer._parameters, layer._buffers))
    registered = collections.Counter(id(tensor) for store in stores for tensor in store.values())
    # Whatever is also reached in another way becomes a constant of the export.
    constants = [leaf for leaf in reach.leaves if reach.references[id(leaf)] > registered[id(leaf)]]
    return *reach.outline, digest(constants), torch.get_default_dtype()


def digest(value: Any) -> bytes:
    result = hashlib.sha256()
    for part in parts(value):
        result.update(part.data)
    return result.digest()


def parts(value: Any) -> Iterator[np.ndarray]:
    """The bytes of each tensor, array, number and string within."""
    if isinstance(value, nn.Module):  # TorchScript shows its weights only in the state dict
        yield from parts(value.state_dict())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from parts(item)
    elif isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield dense.cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray | int | float | str) and np.asarray(value).dtype != object:
        yield np.frombuffer(np.asarray(value).tobytes(), np.uint8)
