"""Each kind of container that a model can reach, as a *place* whose content can be read and written back.

A place's *content* is a copy of its items, as a dictionary or a list. A container's subclass may forbid
changes, or do more than store them, so only the methods of Python's own classes are used.
"""

import collections
import contextlib
import functools
from typing import Any, NamedTuple

SEQUENCES = (list, set, collections.deque)
_BASES: Any = (collections.OrderedDict, dict, *SEQUENCES)
_MISSING = object()


class Entries(NamedTuple):
    """A dictionary's entries. Most dictionaries are a module's tables of hooks, which are empty."""

    container: Any

    def read(self) -> dict[Any, Any]:
        mapping = self.container
        if type(mapping) is dict:
            return mapping.copy()
        return dict(_base_of(mapping).items(mapping)) if dict.__len__(mapping) else {}

    def write(self, content: dict[Any, Any]) -> None:
        mapping = self.container
        if not (content or dict.__len__(mapping)):
            return
        if dict.keys(mapping) == content.keys():
            dict.update(mapping, content)
            return
        base = _base_of(mapping)
        base.clear(mapping)
        for key, value in content.items():
            base.__setitem__(mapping, key, value)


class Items(NamedTuple):
    """The items of a list, a set or a deque."""

    container: Any

    def read(self) -> list[Any]:
        return list(_base_of(self.container).__iter__(self.container))

    def write(self, content: list[Any]) -> None:
        base = _base_of(self.container)
        if base is list:  # in one step, so that another thread never finds it empty
            list.__setitem__(self.container, slice(None), content)
            return
        base.clear(self.container)
        (base.update if base is set else base.extend)(self.container, content)


class Slot(NamedTuple):
    """An attribute that is in no dictionary, such as a closure's variable. It holds one item or none."""

    container: Any
    name: str

    def read(self) -> list[Any]:
        try:
            return [object.__getattribute__(*self)]
        except (AttributeError, ValueError):
            return []

    def write(self, content: list[Any]) -> None:
        if not content and self.read():
            object.__delattr__(*self)
        elif content and list(map(id, content)) != list(map(id, self.read())):
            object.__setattr__(*self, content[0])


class ClassAttributes(NamedTuple):
    container: type

    def read(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.container).items() if not name.startswith("__")}

    def write(self, content: dict[str, Any]) -> None:
        now = self.read()
        for name in now.keys() - content.keys():
            type.__delattr__(self.container, name)
        for name, value in content.items():
            if now.get(name, _MISSING) is not value:
                type.__setattr__(self.container, name, value)


class Globals(NamedTuple):
    """Those globals of a Python module that the model's code names."""

    container: dict[str, Any]
    names: set[str]

    def read(self) -> dict[str, Any]:
        return {name: self.container[name] for name in self.names if name in self.container}

    def write(self, content: dict[str, Any]) -> None:
        for name in self.names - content.keys():
            self.container.pop(name, None)
        self.container.update(content)


Place = Entries | Items | Slot | ClassAttributes | Globals


def _base_of(container: Any) -> Any:
    kind = type(container)
    return kind if kind in _BASES else next(base for base in _BASES if issubclass(kind, base))


def with_copies(content: Any, copies: dict[int, Any]) -> Any:
    """Rebuilds a content, with `copies[id(x)]` in place of each object x that has a copy."""
    if isinstance(content, dict):
        return {_replaced(key, copies): _replaced(item, copies) for key, item in content.items()}
    return [_replaced(item, copies) for item in content]


def _replaced(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        items = with_copies(value, copies)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is functools.partial and (arguments := _replaced(value.args, copies)) is not value.args:
        return functools.partial(value.func, *arguments, **with_copies(value.keywords, copies))
    return value


def reassigned(before: list[Any], after: list[Any]) -> set[tuple[int, Any]]:
    """Compares two readings of the places. Returns (place's number, name or None) for each difference."""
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
