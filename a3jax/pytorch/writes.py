"""Notices what a call has written, and keeps it from lasting."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from a3jax.pytorch.reach import Reach

# A write through one of these is not counted in a tensor's version.
_UNCOUNTED = {"data", "numpy", "batch_norm", "instance_norm"}


class Spare:
    """The values of a snapshot's tensors and arrays. A tensor is compared only if it may have changed."""

    def __init__(self, leaves: list[Any], reach: Reach) -> None:
        scripts = [leaf for leaf in leaves if isinstance(leaf, nn.Module)]
        within = [tensor for script in scripts for tensor in (*script.parameters(), *script.buffers())]
        self._tensors = [(leaf, leaf.detach().clone()) for leaf in (*leaves, *within) if _is_dense(leaf)]
        self._arrays = [(leaf, leaf.copy()) for leaf in leaves if isinstance(leaf, np.ndarray)]
        self._versions = [tensor._version for tensor, _ in self._tensors]
        self._compares_all = not _UNCOUNTED.isdisjoint(reach.names_in_code(users_only=True))

    def undo_writes(self) -> bool:
        """Whether there were any."""
        before, self._versions = self._versions, [tensor._version for tensor, _ in self._tensors]
        suspects = (
            pair
            for pair, old, new in zip(self._tensors, before, self._versions, strict=True)
            if old != new or self._compares_all
        )
        arrays = [(array, spare) for array, spare in self._arrays if array.tobytes() != spare.tobytes()]
        if not arrays and all(_are_equal(*pair) for pair in suspects):
            return False
        for array, values in arrays:
            array[...] = values
        for tensor, spare in self._tensors:
            if (tensor.shape, tensor.dtype, tensor.device) != (spare.shape, spare.dtype, spare.device):
                tensor.data = spare.clone()
            elif not _are_equal(tensor, spare):
                tensor.data.copy_(spare)
        return True


def rebound(before: list[Any], after: list[Any]) -> set[tuple[int, Any]]:
    """From two readings of a `Reach`: the number of each place that differs, with the name or None."""
    with contextlib.suppress(RuntimeError, ValueError, TypeError):  # from comparing two tensors or arrays
        if before == after:
            return set()
    found: set[tuple[int, Any]] = set()
    for number, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, dict):
            keys = [key for key in old.keys() | new.keys() if old.get(key) is not new.get(key)]
            found |= {(number, key if isinstance(key, str) else None) for key in keys}
        elif list(map(id, old)) != list(map(id, new)):
            found.add((number, None))
    return found


@contextlib.contextmanager
def guarding_strangers(known: set[int], met: list[tuple[str, bool]], is_compiled: bool) -> Iterator[None]:
    """A layer whose `id` is not known runs on copies of its buffers, such as batch norm's statistics.

    It may have been made within the call, or be held where a `Reach` can't look. Its kind, and whether it is
    in training mode, are added to `met`.
    """
    thread, guarded = threading.get_ident(), set()

    def guard(layer: nn.Module, _: Any) -> None:
        if id(layer) in known or id(layer) in guarded or threading.get_ident() != thread:
            return
        buffers = layer._buffers
        if isinstance(buffers, dict) and (own := {k: v for k, v in buffers.items() if v is not None}):
            guarded.add(id(layer))
            stack.callback(lambda: layer._buffers.update(own))
            buffers.update({name: buffer.clone() for name, buffer in own.items()})
            met.append((type(layer).__name__, layer.training))

    with contextlib.ExitStack() as stack:
        if is_compiled:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks")
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(guard))
        yield


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_quantized


def _are_equal(tensor: torch.Tensor, spare: torch.Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (spare.shape, spare.dtype, spare.device):
        return False
    return torch.equal(tensor, spare) or torch.allclose(tensor, spare, 0, 0, equal_nan=True)
