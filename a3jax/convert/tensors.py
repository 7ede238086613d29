"""Turns the placeholders of tensors into NumPy arrays."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from a3jax.convert.limits import check_expansion
from a3jax.convert.unpickle import Placeholder
from a3jax.core.errors import InputError
from a3jax.output.tables import grouped

_FLOATS = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": jnp.bfloat16}
_INTEGERS = {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_COMPLEX = {"ComplexDouble": "<c16", "ComplexFloat": "<c8"}
# No tensor is read from these, but their sizes are needed to find the storages that follow.
_UNREAD = {"Untyped": "u1", "QUInt8": "u1", "QInt8": "i1", "QInt32": "<i4"}
_STORAGE_DTYPES: dict[str, Any] = _FLOATS | _INTEGERS | _COMPLEX | _UNREAD
_PLAIN_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch.nn.parameter.Parameter")
_MAX_DIMENSIONS = 32


class _View(NamedTuple):
    """Where a tensor's values lie in a storage, counted in elements."""

    storage_key: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def copy_from(self, storage: bytes) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        steps = [(size - 1, stride) for size, stride in zip(self.shape, self.strides, strict=True)]
        last = self.offset + sum(count * stride for count, stride in steps)
        if last >= len(storage) // self.dtype.itemsize:  # NumPy's own check can overflow
            raise ValueError("a tensor reaches outside its storage")
        strides = [stride * self.dtype.itemsize if count else 0 for count, stride in steps]
        return np.ndarray(self.shape, self.dtype, storage, self.offset * self.dtype.itemsize, strides).copy()


def is_tensor(value: Any) -> bool:
    builders = ("torch._utils._rebuild_", "torch._tensor._rebuild_", *_PARAMETERS)
    return isinstance(value, Placeholder) and value.args is not None and value.name.startswith(builders)


def read_tensors(
    saved: Mapping[str, Placeholder], read_storage: Callable[[str], bytes], file_size: int
) -> dict[str, np.ndarray]:
    """Reads these tensors into arrays. Each storage is read once, and only one is held at a time."""
    views = {name: _parse_tensor(name, value) for name, value in saved.items()}
    check_expansion(sum(math.prod(view.shape) * view.dtype.itemsize for view in views.values()), file_size)
    arrays: dict[str, np.ndarray] = {}
    for storage_key, names in grouped(views, lambda name: views[name].storage_key).items():
        storage = read_storage(storage_key)
        arrays |= {name: widened(views[name].copy_from(storage)) for name in names}
    return {name: arrays[name] for name in views}


def widened(array: np.ndarray) -> np.ndarray:
    """Converts bfloat16, which NumPy's functions don't know, to float32. Other types stay as they are."""
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def parse_storage(persistent_id: Any) -> tuple[str, np.dtype, int]:
    """The key and element type of a storage, and where in it this reference starts."""
    match persistent_id:
        case ("storage", Placeholder(name=name), str(key), _, _, *view):
            kind = name.rpartition(".")[2].removesuffix("Storage")
            if kind not in _STORAGE_DTYPES:
                raise ValueError(f"it names the unknown storage type {name[:80]!r}")
            # Before PyTorch 1.0 a storage could be a slice of another: (its key, offset, size).
            return key, np.dtype(_STORAGE_DTYPES[kind]), view[0][1] if view and view[0] else 0
    raise ValueError("a tensor has no storage")


def _parse_tensor(name: str, value: Placeholder) -> _View:
    function, args = value.name, value.args
    if function.removesuffix("_with_state") in _PARAMETERS:
        function, args = args[0].name, args[0].args
    if function.startswith("torch._tensor._rebuild_from_type"):  # A subclass, or a tensor with attributes.
        function, args = args[0].name, args[2]
    # A seventh argument holds flags that change what the stored values mean, such as negation.
    if function not in _PLAIN_TENSORS or any(args[6:7]):
        raise InputError(
            f"{name!r} is a sparse, quantised, meta or otherwise special tensor ({function[:80]}). "
            "Save it as a dense float tensor."
        )
    storage, offset, shape, strides = args[:4]
    key, dtype, start = parse_storage(storage)
    if not len(shape) == len(strides) <= _MAX_DIMENSIONS or not all(
        isinstance(number, int) and 0 <= number < 2**63 for number in (start, offset, *shape, *strides)
    ):
        raise ValueError(f"{name!r} has an impossible shape, stride or offset")
    return _View(key, dtype, start + offset, tuple(shape), tuple(strides))
