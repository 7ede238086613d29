"""An attack's or a kernel's settings as data that JSON can hold, which is the same in every process."""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

# The keys for a class's name, and for marking a user's own class. No field can have these names.
CLASS, BY_USER = "class", "by user"


def is_users(value: object) -> bool:
    return not type(value).__module__.startswith("a3jax.")


def as_data(value: Any, on_code: Callable[[Any], None] = lambda _: None) -> Any:
    """`value` as data for JSON. A dataclass becomes a dictionary of its fields, with its name under "class".

    Args:
        on_code: It is called with each function and each object of a user's class, whose code the data lacks.
    """
    if isinstance(value, enum.Enum):  # as a user writes it: "cross-entropy"
        return value.name.lower().replace("_", "-")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _array_as_data(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [as_data(item, on_code) for item in value]
    if isinstance(value, Mapping):
        return {str(key): as_data(item, on_code) for key, item in value.items()}
    data: dict[str, Any] = {CLASS: getattr(value, "__name__", type(value).__name__)}
    has_fields = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_users(value) or not has_fields:
        on_code(value)
        data[BY_USER] = True
    if has_fields:
        data |= {f.name: as_data(getattr(value, f.name), on_code) for f in dataclasses.fields(value)}
    return data


def as_text(data: Any) -> str:
    """What `as_data` returned, written much like the code that makes it."""
    if isinstance(data, list):
        return f"[{', '.join(map(as_text, data))}]"
    if not isinstance(data, dict):
        return repr(data)
    fields = (f"{name}={as_text(value)}" for name, value in data.items() if name not in (CLASS, BY_USER))
    return f"{data.get(CLASS, 'dict')}({', '.join(fields)})"


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def array_bytes(array: Any) -> bytes:
    """The bytes of an array, which may be one of JAX's random keys."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _array_as_data(array: Any) -> Any:
    if array.ndim == 0 and jax.numpy.issubdtype(array.dtype, np.floating):
        return as_data(float(str(np.asarray(array))))  # 0.1, and not float32's 0.10000000149
    if array.ndim == 0 and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return as_data(array.item())
    digest = hashlib.sha256(array_bytes(array)).hexdigest()[:16]
    return {CLASS: "array", "shape": list(array.shape), "dtype": str(array.dtype), "sha256": digest}
