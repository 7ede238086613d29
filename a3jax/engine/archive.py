"""Named arrays as bytes, for other hosts and for the disk. The format is NumPy's `.npz`."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def pack(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> Arrays:
    with np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)


def from_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def to_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def nest(parts: Iterable[Mapping[str, Any]]) -> Arrays:
    """Several sets of arrays as one, named `0/name`, `1/name` and so on."""
    return {f"{place}/{name}": array for place, part in enumerate(parts) for name, array in part.items()}


def unnest(arrays: Arrays) -> list[Arrays]:
    parts: dict[int, Arrays] = {}
    for path, array in arrays.items():
        place, slash, name = path.partition("/")
        if slash:
            parts.setdefault(int(place), {})[name] = array
    return [parts[place] for place in sorted(parts)]
