"""Finds everything that a PyTorch model can reach: attributes, hooks, closures, globals and their contents.

Containers, such as a dictionary or an object's attributes, are *places*, whose contents can be read and
written back. Tensors, arrays, generators and TorchScript are *leaves*, which can be copied.
"""

import collections
import dis
import enum
import functools
import gc
import os
import pathlib
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from a3jax.core.foreign import ancestors_of
from a3jax.pytorch import generators

_PLAIN = {types.NoneType, str, bool}
_ATOMS = (
    *(types.NoneType, str, int, float, complex, bytes, range, slice, enum.Enum, pathlib.PurePath),
    *(np.generic, torch.dtype, torch.device),
)
# Python and PyTorch call these methods without naming them in the model's own code.
_IMPLICIT = {"forward", "backward", "train", "eval", "__call__", "__getattr__", "__getitem__", "__iter__"}
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__qualname__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_LIBRARIES = (
    sysconfig.get_path("stdlib") + os.sep,
    str(pathlib.Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
# The standard library's other objects, such as loggers and locks, are shared with the rest of the program.
_PLAIN_HOLDERS = {"argparse", "collections", "functools", "types"}
_MACHINERY = ("a3jax.", "jax", "torch._", "torch.distributed", "torch.fx", "torch.utils.data")
# An optimiser or a transform is opened, but not all that a training framework leads on to.
_LIBRARY_DEPTH = 2
_MISSING = object()
_SEQUENCES = (list, set, collections.deque)
_CACHED_FUNCTION = type(functools.cache(int))


class Place(NamedTuple):
    read: Callable[[Any], Any]  # gives a new dictionary or list
    write: Callable[[Any, Any], None]
    container: Any


class Reach:
    """What `root` can reach, as far as its code names it.

    Attributes:
        outline: All that was found, except the values in the leaves. Equal outlines mean equal code,
            attributes, hooks and globals.
        references: How many times each leaf was met, by its `id`.
        attribute_tables: The `id` of each dictionary that holds an object's attributes.
    """

    def __init__(self, root: Any) -> None:
        self.places: list[Place] = []
        self.leaves: list[Any] = []
        self.modules: list[nn.Module] = []
        self.outline: list[Any] = []
        self.references: collections.Counter[int] = collections.Counter()
        self.attribute_tables: set[int] = set()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._names: set[Any] = set(_IMPLICIT)
        # Classes and Python modules, and the members of each that have been followed.
        self._owners: list[tuple[Any, set[str]]] = []
        self._globals: dict[int, set[str]] = {}
        hooks = (
            torch.nn.modules.module._global_forward_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        )
        self._waiting = collections.deque(
            [(root, 0), (tuple(hook for kind in hooks for hook in kind.values()), 0)]
        )
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            self._follow_named_members()

    def read(self) -> list[Any]:
        return [read(container) for read, _, container in self.places]

    def write(self, contents: list[Any]) -> None:
        for (_, write, container), content in zip(self.places, contents, strict=True):
            write(container, content)

    def names_in_code(self, users_only: bool = False) -> set[str]:
        codes = {part for part in self.outline if isinstance(part, types.CodeType)}
        wanted = (code for code in codes if not (users_only and _is_library_file(code.co_filename)))
        return {name for code in wanted for name in _names_in(code)[0]}

    def _follow(self, values: Iterable[Any], depth: int = 0) -> None:
        # Most of a module's attributes are flags and names, which need no visit.
        plain = tuple(value if type(value) in _PLAIN else self._wait_for(value, depth) for value in values)
        self.outline.append(plain)
        self._names.update(plain)  # for getattr(self, self.mode)

    def _wait_for(self, value: Any, depth: int) -> Any:
        self._waiting.append((value, depth))
        return _MISSING

    def _add(self, place: Place, depth: int = 0) -> None:
        self.places.append(place)
        if content := place.read(place.container):
            self._follow([*content, *content.values()] if isinstance(content, dict) else content, depth)

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, _ATOMS):
            self.outline.append(repr(value))
        elif issubclass(kind, tuple | frozenset):
            self.outline.append(kind.__qualname__)
            self._follow(value, depth)
        elif kind in _WRAPPED:
            self._follow([getattr(value, name) for name in _WRAPPED[kind]], depth)
        elif id(value) in self._seen:
            self.outline.append(("again", self._seen[id(value)][0]))
            self.references[id(value)] += 1
        elif depth >= _LIBRARY_DEPTH and _is_library_object(kind):
            self.outline.append(("beyond", id(value)))
        else:
            self._seen[id(value)] = len(self._seen), value
            self.references[id(value)] = 1
            self._open(value, kind, depth)

    def _open(self, value: Any, kind: type, depth: int) -> None:
        self.outline.append(kind.__qualname__)
        if issubclass(kind, torch.Tensor):
            self.leaves.append(value)
            self.outline += () if nn.parameter.is_lazy(value) else (value.shape, value.dtype, value.device)
            self._follow(vars(value).items(), depth)
        elif kind is np.ndarray or generators.is_generator(value) or is_torchscript(value):
            self.leaves.append(value)
            self.outline += (value.shape, value.dtype) if kind is np.ndarray else ()
            if kind is np.ndarray and value.dtype == object:
                self._follow_modules_among(value.flat)
        elif kind is types.FunctionType:
            self._open_function(value, depth)
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, types.ModuleType):
            self.outline.append(value.__name__)
            if not _is_library(value.__name__):
                self._owners.append((value, set()))
        elif issubclass(kind, dict):
            self._add(Place(dict.copy if kind is dict else _read_dict, _write_dict, value), depth)
        elif issubclass(kind, _SEQUENCES):
            self._add(Place(list if kind in _SEQUENCES else _read_items, _write_items, value), depth)
            if kind not in _SEQUENCES and _holds_attributes(kind):
                self._open_instance(value, kind, depth)
        elif kind in (_CACHED_FUNCTION, weakref.ref):
            self.outline.append(id(value))
            self._follow_modules_among([value()] if kind is weakref.ref else gc.get_referents(value))
        elif issubclass(kind, nn.Module):
            self.modules.append(value)
            self.attribute_tables.add(id(vars(value)))
            self._follow([kind, vars(value)])
        elif _holds_attributes(kind):
            self._open_instance(value, kind, depth + 1 if _is_library(kind.__module__) else 0)
        else:
            self.outline.append(id(value))

    def _follow_modules_among(self, values: Iterable[Any]) -> None:
        for value in values:
            held = value.values() if type(value) is dict else [value]
            if modules := [item for item in held if issubclass(type(item), nn.Module)]:
                self._follow(modules)

    def _open_instance(self, value: Any, kind: type, depth: int) -> None:
        members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        if slots := [name for name, member in members if type(member) is types.MemberDescriptorType]:
            self._add(Place(_read_attributes, _write_attributes, (value, slots)), depth)
        if kind.__dictoffset__:
            self.attribute_tables.add(id(vars(value)))
        self._follow([kind, vars(value)] if kind.__dictoffset__ else [kind], depth)
        if not (slots or kind.__dictoffset__):
            self.outline.append(id(value))

    def _open_function(self, function: Any, depth: int) -> None:
        code = function.__code__
        names, global_names = _names_in(code)
        self.outline.append(code)
        self._names |= names
        for cell in function.__closure__ or ():
            self._add(Place(_read_attributes, _write_attributes, (cell, ["cell_contents"])), depth)
        if not _is_library_file(code.co_filename):
            self._add(Place(_read_attributes, _write_attributes, (function, ["__defaults__"])))
            self._follow([function.__kwdefaults__, vars(function)])
            self._follow_globals(function.__globals__, global_names)

    def _open_class(self, kind: type) -> None:
        self.outline += [kind.__module__, kind.__qualname__]
        if kind is not nn.Module and _holds_attributes(kind):
            self._owners.append((kind, set()))
            self._follow(kind.__bases__)
            if not _is_library(kind.__module__):
                self.places.append(Place(_read_class, _write_class, kind))

    def _follow_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = set()
            self.places.append(
                Place(_read_globals, _write_globals, (namespace, self._globals[id(namespace)]))
            )
        self._globals[id(namespace)].update(names)
        self._follow([namespace.get(name) for name in sorted(names)])

    def _follow_named_members(self) -> None:
        """Only those that some code names, or a class's training loop would lead to the whole data set."""
        for owner, followed in self._owners:
            members = vars(owner)
            if not (names := (members.keys() & self._names) - followed):
                continue
            followed |= names
            if isinstance(owner, types.ModuleType):
                self._follow_globals(members, [name for name in names if not name.startswith("__")])
            else:
                self._follow([members[name] for name in sorted(names)], _is_library(owner.__module__))


def replaced(value: Any, copies: dict[int, Any]) -> Any:
    """A place's content, or something in it, with the copies in place of the leaves that have those ids."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        items = [replaced(item, copies) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is functools.partial and (arguments := replaced(value.args, copies)) is not value.args:
        return functools.partial(value.func, *arguments, **replaced_in(value.keywords, copies))
    return value


def replaced_in(content: Any, copies: dict[int, Any]) -> Any:
    if isinstance(content, dict):
        return {replaced(key, copies): replaced(item, copies) for key, item in content.items()}
    return [replaced(item, copies) for item in content]


def is_torchscript(value: Any) -> bool:
    """By name, since PyTorch is removing TorchScript."""
    return isinstance(value, nn.Module) and "torch.jit._script.ScriptModule" in ancestors_of(value)


def _read_dict(mapping: Any) -> dict[Any, Any]:
    return dict(_base_of(mapping).items(mapping)) if dict.__len__(mapping) else {}


def _write_dict(mapping: Any, content: dict[Any, Any]) -> None:
    if not (content or dict.__len__(mapping)):  # as nearly all of a module's tables of hooks are
        return
    if dict.keys(mapping) == content.keys():
        dict.update(mapping, content)
        return
    base = _base_of(mapping)
    base.clear(mapping)
    for key, value in content.items():
        base.__setitem__(mapping, key, value)


def _base_of(mapping: Any) -> Any:
    """A subclass may forbid changes, or do more than store them."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _read_items(items: Any) -> list[Any]:
    return list(_sequence_base(items).__iter__(items))


def _write_items(items: Any, content: list[Any]) -> None:
    if type(items) is list:
        items[:] = content
    else:
        base = _sequence_base(items)
        base.clear(items)
        (base.update if base is set else base.extend)(items, content)


def _sequence_base(items: Any) -> Any:
    return next(base for base in _SEQUENCES if isinstance(items, base))


def _read_attributes(place: tuple[Any, list[str]]) -> list[Any]:
    def read(name: str) -> Any:
        try:
            return object.__getattribute__(place[0], name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _MISSING

    return list(map(read, place[1]))


def _write_attributes(place: tuple[Any, list[str]], content: list[Any]) -> None:
    for name, now, value in zip(place[1], _read_attributes(place), content, strict=True):
        if value is _MISSING and now is not _MISSING:
            object.__delattr__(place[0], name)
        elif value is not now:
            object.__setattr__(place[0], name, value)


def _read_class(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _write_class(kind: type, content: dict[str, Any]) -> None:
    now = _read_class(kind)
    for name in now.keys() - content.keys():
        type.__delattr__(kind, name)
    for name, value in content.items():
        if now.get(name, _MISSING) is not value:
            type.__setattr__(kind, name, value)


def _read_globals(place: tuple[dict[str, Any], set[str]]) -> dict[str, Any]:
    namespace, names = place
    return {name: namespace[name] for name in names if name in namespace}


def _write_globals(place: tuple[dict[str, Any], set[str]], content: dict[str, Any]) -> None:
    namespace, names = place
    for name in names - content.keys():
        namespace.pop(name, None)
    namespace.update(content)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the names that a function uses, and those of them that are globals."""
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    steps = () if _is_library_file(code.co_filename) else dis.get_instructions(code)
    global_names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names |= _names_in(inner)[0]
            global_names |= _names_in(inner)[1]
    return frozenset(names), frozenset(global_names)


def _holds_attributes(kind: type) -> bool:
    home = str(kind.__module__)
    package = home.partition(".")[0]
    if issubclass(kind, nn.Module):
        return True
    if package in sys.stdlib_module_names and package != "__main__":
        return package in _PLAIN_HOLDERS
    return not home.startswith(_MACHINERY) and not issubclass(kind, np.ndarray)


def _is_library_object(kind: type) -> bool:
    return (
        not issubclass(kind, nn.Module | torch.Tensor | dict | type)
        and _holds_attributes(kind)
        and _is_library(kind.__module__)
    )


def _is_library(module_name: str) -> bool:
    if file := getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__"):
        return _is_library_file(file)
    return str(module_name).partition(".")[0] in (*sys.builtin_module_names, "torch")


def _is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "site-packages" in path or "dist-packages" in path
