"""Finds a network's state dict among everything else that a training run saves."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from a3jax.convert.formats import RESAVE
from a3jax.convert.limits import MAX_DEPTH, MAX_ENTRIES, MAX_NAME_LENGTH, check_limit
from a3jax.convert.tensors import is_tensor
from a3jax.convert.unpickle import Placeholder
from a3jax.core.errors import InputError, listed

StateDict = dict[str, Placeholder]

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # From DataParallel and torch.compile.
_TOP_LEVEL = "."
CHOOSE_KEY = "Choose with key= (--checkpoint_key on the command line) from"


class UnknownKey(InputError):
    """The file has no state dict at or under the key."""


def choose_state_dict(saved: Any, key: str | None, prefer: Sequence[str]) -> StateDict:
    """Picks the one state dict in an unpickled checkpoint, and refuses if that is ambiguous.

    `key` is a path through dicts and lists, as in "ema/0", at or under which the state dict must lie. Without
    a key, the first path in `prefer` that leads to weights settles a choice among several.
    """
    found = dict(_Search().state_dicts(saved, ()))
    if not found:
        raise InputError(f"it holds no named tensors. {RESAVE}")
    if key is None:
        candidates = _networks(found)
        if preferred := next((path for path in prefer if path in candidates), None):
            _name_other_sets(preferred, candidates)
            candidates = {preferred: found[preferred]}
    elif key in found:
        candidates = {key: found[key]}
    else:
        candidates = _networks({path: found[path] for path in found if path.startswith(f"{key}/")})
    if not candidates:
        raise UnknownKey(f"it has no weights under the key {key!r}. {_how_to_choose(_networks(found))}")
    first, *others = candidates.values()
    if any(other != first for other in others):  # One state dict saved under two keys is no dilemma.
        raise InputError(f"it holds {len(candidates)} sets of weights. {_how_to_choose(candidates)}")
    return _strip_prefixes(first)


def _networks(found: dict[str, StateDict]) -> dict[str, StateDict]:
    """Keeps the state dicts that have a weight or a bias, which logs lack. If none has one, all are kept."""
    return {
        path: tensors
        for path, tensors in found.items()
        if any(name.rpartition(".")[2] in ("weight", "bias") for name in tensors)
    } or found


def _name_other_sets(chosen: str, candidates: dict[str, StateDict]) -> None:
    if others := [repr(path) for path in candidates if candidates[path] != candidates[chosen]]:
        message = "The checkpoint holds several sets of weights. %r is used, and these are passed over: %s."
        logging.getLogger("a3jax").warning(message, chosen, listed(others))


def _how_to_choose(candidates: dict[str, StateDict]) -> str:
    if list(candidates) == [_TOP_LEVEL]:
        return "Its weights are at the top level: leave the key out."
    return f"{CHOOSE_KEY}: {listed(list(map(repr, candidates)))}."


def _strip_prefixes(tensors: StateDict) -> StateDict:
    for _ in range(MAX_DEPTH):
        if not any(all(name.startswith(prefix) for name in tensors) for prefix in _WRAPPER_PREFIXES):
            break
        tensors = {name.partition(".")[2]: tensor for name, tensor in tensors.items()}
    return tensors


def _entries(value: Any) -> dict[str, Any]:
    """The items of a dict, or of a dict subclass's placeholder; none for anything else."""
    items = value.items if isinstance(value, Placeholder) else value
    return items if isinstance(items, dict) else {}


class _Search:
    """One walk through a saved object, whose parts may be shared and may contain themselves."""

    def __init__(self) -> None:
        self.visited: dict[int, StateDict] = {}
        self.entries = 0

    def state_dicts(self, value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, StateDict]]:
        """Yields the path and the tensors of every dict, object or module that holds tensors."""
        if not isinstance(value, dict | list | tuple | Placeholder) or is_tensor(value):
            return
        check_limit(len(path), MAX_DEPTH, "levels of nesting")
        if isinstance(value, Placeholder):
            value = value.items or value.state or value.args
            if not isinstance(value, dict | list | tuple):
                return
        children: Any = ()
        if id(value) not in self.visited:
            tensors: StateDict = {}
            if not isinstance(value, dict):
                children = enumerate(value)
            elif "_modules" in value:  # A whole pickled module.
                tensors = dict(self._module_tensors(value, ()))
            elif not ("param_groups" in value and "state" in value):  # Anything but an optimiser.
                tensors = {self._name((name,), ""): item for name, item in value.items() if is_tensor(item)}
                children = value.items()
            self.visited[id(value)] = tensors
        else:
            self._count(len(self.visited[id(value)]))
        if tensors := self.visited[id(value)]:
            yield self._name(path, "/") or _TOP_LEVEL, tensors
        for name, child in children:
            yield from self.state_dicts(child, (*path, str(name)))

    def _module_tensors(self, module: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Placeholder]]:
        check_limit(len(path), MAX_DEPTH, "levels of nesting")
        match module.get("_non_persistent_buffers_set"):
            case list(names) | Placeholder(args=(list(names),)):
                self._count(len(names))
                transient = {name for name in names if isinstance(name, str)}
            case _:
                transient = set()
        for group in ("_parameters", "_buffers", "_modules"):
            for name, item in _entries(module.get(group)).items():
                full_name = self._name((*path, name), ".")
                if is_tensor(item) and name not in transient:
                    yield full_name, item
                elif isinstance(item, Placeholder) and isinstance(item.state, dict):
                    yield from self._module_tensors(item.state, (*path, name))

    def _name(self, path: tuple[str, ...], separator: str) -> str:
        self._count(1)
        check_limit(sum(map(len, path)), MAX_NAME_LENGTH, "characters in one name")
        return separator.join(path)

    def _count(self, entries: int) -> None:
        self.entries += entries
        check_limit(self.entries, MAX_ENTRIES, "named tensors and modules")
