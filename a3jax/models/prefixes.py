"""Finds a network's tensors under whatever prefix a wrapper gave them, such as Lightning's `net.`."""

import collections
import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from a3jax.convert.state_dicts import CHOOSE_KEY
from a3jax.core.errors import InputError, listed
from a3jax.models.layouts import NOTHING, Layout, Tensors

_MAX_DEPTH = 8
_OF_THE_INPUT = r"_?((new|pixel|img|image|input|data|norm|normali[sz]e)_)?"
_CONSTANTS = {"mu": _OF_THE_INPUT + "(mu|means?)", "sigma": _OF_THE_INPUT + "(sigma|stds?|sds?)"}
_OF_A_LAYER = re.compile(r"(^|\.)(weight|bias|running_mean)$")
_OF_A_LOSS = re.compile(r"criterion|loss", re.IGNORECASE)


def fitting_prefixes(tensors: Tensors, flax_names: list[str], layout: Layout) -> list[str]:
    """Returns the prefixes, such as "net." or "", under which all of the network's tensors are found."""
    needed = set(map(layout.saved_name, flax_names))
    tidy = dataclasses.replace(layout, wrappers=NOTHING).tidy
    groups: dict[str, Tensors] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        for prefix in _prefixes(name):
            groups[prefix][name.removeprefix(prefix)] = tensor
    large = (prefix for prefix, group in groups.items() if len(group) >= len(needed))
    return [prefix for prefix in large if needed <= set(tidy(groups[prefix]))]


def select(
    tensors: Tensors, fitting: list[str], place: str | None, asked: str | None
) -> tuple[Tensors, list[str]]:
    """Returns the tensors under the one prefix that fits or was `asked` for, and notes for the report.

    `place` is the key that led to `tensors` in their file.
    """
    prefix = _choose(fitting, place, asked)
    owners = {name: max(filter(name.startswith, fitting), key=len, default=None) for name in tensors}
    own = {name.removeprefix(prefix): tensors[name] for name in tensors if owners[name] == prefix}
    rest = {name: tensors[name] for name in tensors if owners[name] is None}
    constants = _constants(rest, prefix)
    # Counters, and another copy's constants, play no part in this network's logits.
    ignored = [
        name
        for name, tensor in rest.items()
        if tensor.dtype.kind == "f" and not (constants and _constant_kind(name))
    ]
    if asked is None and (layers := [name for name in ignored if _may_change_logits(name, rest[name])]):
        raise InputError(
            f"its network is under {prefix!r}, beside tensors that may be part of the model: "
            f"{listed(layers)}. If they are, pass the PyTorch module. If they are not, choose "
            f"{_key(place, prefix)!r} with key= (--checkpoint_key on the command line)."
        )
    notes = []
    if ignored:
        notes.append(f"The checkpoint's network is under {prefix!r}. These were ignored: {listed(ignored)}.")
    if re.search(r"(^|\.)[1-9]\.", prefix) and not constants:
        notes.append(
            f"The checkpoint's network is under {prefix!r}, so another layer came before it. The file "
            "has no normalising constants for that layer."
        )
    return constants | own, notes


def _prefixes(name: str) -> Iterator[str]:
    steps = name.split(".", _MAX_DEPTH)
    return ("".join(f"{step}." for step in steps[:depth]) for depth in range(len(steps)))


def _choose(fitting: list[str], place: str | None, asked: str | None) -> str:
    chosen = fitting
    if asked is not None:
        start = "" if asked == "." else f"{asked.removesuffix('.')}."
        chosen = [start] if start in fitting else [prefix for prefix in fitting if prefix.startswith(start)]
    if len(chosen) == 1:
        return chosen[0]
    problem = f"it holds {len(chosen)} sets of weights" if chosen else f"it has no network under {asked!r}"
    keys = [repr(_key(place, prefix)) for prefix in chosen or fitting]
    raise InputError(f"{problem}. {CHOOSE_KEY}: {listed(keys)}.")


def _key(place: str | None, prefix: str) -> str:
    return (f"{place}/" if place else "") + (prefix or ".")


def _constant_kind(name: str) -> str | None:
    last = name.rpartition(".")[2]
    return next((kind for kind, pattern in _CONSTANTS.items() if re.fullmatch(pattern, last)), None)


def _constants(rest: Tensors, prefix: str) -> Tensors:
    """`mu` and `sigma` of the one normalising layer that lies nearest to the network, if there is one."""
    layers: dict[str, Tensors] = collections.defaultdict(dict)
    for name, tensor in rest.items():
        # Constants above 1 are for pixels from 0 to 255.
        if (kind := _constant_kind(name)) and tensor.size in (1, 3) and np.abs(tensor).max() <= 1:
            layers[name.rpartition(".")[0]][kind] = tensor
    nearness = {
        layer: len(set(_prefixes(f"{layer}.")) & set(_prefixes(prefix)))
        for layer, found in layers.items()
        if len(found) == len(_CONSTANTS)
    }
    most = max(nearness.values(), default=0)
    nearest = [layer for layer in nearness if nearness[layer] == most]
    return layers[nearest[0]] if len(nearest) == 1 else {}


def _may_change_logits(name: str, tensor: np.ndarray) -> bool:
    """Whether a tensor outside the network looks like a layer's, or like a constant for each colour."""
    is_suspect = _OF_A_LAYER.search(name) or _constant_kind(name) or tensor.size == 3
    return bool(is_suspect) and not _OF_A_LOSS.search(name)
