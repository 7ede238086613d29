"""The plain values that a borrowed model's code can read, which tell it from one with the same weights."""

import enum
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from a3jax.pytorch.borrowing import Loan

# These say where a model runs, and a run has to resume elsewhere.
_DEVICE_KEY = re.compile(r"(?i)(^|_)(device|gpu|cuda|local_rank|world_size|worker)s?($|_)")
_LOCATION_KEY = re.compile(r"(?i)(^|_)(path|dir|folder|file|filename|root|host|hostname)s?($|_)|_version$")
_LOCATION = re.compile(r"^(cpu|cuda|mps|xpu|xla)(:\d+)?$|[/\\]")
# A larger tensor outside the state dict is likely to have been computed, and so to depend on rounding.
_MOST_ENTRIES = 16


def settings_of(loan: Loan) -> list[str]:
    """It leaves out devices, paths, attributes that no code names, and what a call sets, such as a count."""
    reach, texts = loan.reach, []
    named = reach.names_in_code() | {"_buffers"}
    layers = {id(vars(layer)) for layer in reach.modules}
    is_read: dict[int, bool] = {}  # of each container that another holds, by its `id`
    with loan.lent():
        for number, (place, content) in enumerate(zip(reach.places, reach.read(), strict=True)):
            holder, found = id(place.container), []
            has_attributes = holder in reach.attribute_tables or isinstance(place.container, type)
            entries = content.items() if isinstance(content, dict) else ((None, item) for item in content)
            for key, value in entries:
                name = key if isinstance(key, str) else ""
                is_plain = holder in layers and not name.startswith("_") and type(value) in (int, float)
                counts = (
                    is_read.get(holder, True)
                    and (not has_attributes or name in named or is_plain)
                    and (number, name or None) not in loan.ever_rebound
                    and not _DEVICE_KEY.search(name)
                    and not (isinstance(value, str) and _LOCATION_KEY.search(name))
                )
                if isinstance(value, dict | list | set):
                    is_read[id(value)] = is_read.get(id(value), False) or counts
                elif counts:
                    found += [f"{name}[{index}]={text}" for index, text in enumerate(_texts(value))]
            texts += sorted(found) if isinstance(content, dict) or type(place.container) is set else found
    return texts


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
