"""Finds all that a PyTorch model can reach: attributes, hooks, closures, globals and their contents."""

import collections
import dis
import enum
import functools
import gc
import inspect
import os
import pathlib
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from a3jax.core.foreign import ancestors_of
from a3jax.pytorch.generators import is_generator
from a3jax.pytorch.places import SEQUENCES, ClassAttributes, Entries, Globals, Items, Place, Slot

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
# PyTorch may lie outside site-packages, as when it is built from source or installed with `pip --target`.
_FOLDERS = sysconfig.get_path("stdlib"), pathlib.Path(__file__).parents[1], *torch.__path__, *np.__path__
_LIBRARIES = *(f"{folder}{os.sep}" for folder in _FOLDERS), "<frozen"
# The standard library's other objects, such as loggers and locks, are shared with the rest of the program.
_PLAIN_HOLDERS = {"argparse", "collections", "functools", "types"}
_MACHINERY = ("a3jax.", "jax", "torch._", "torch.distributed", "torch.fx", "torch.utils.data")
# An optimiser or a transform is opened, but not all that a training framework leads on to.
_LIBRARY_DEPTH = 2
_CACHED_FUNCTION = type(functools.cache(int))


class Reach:
    """Walks the objects that `root` can reach. Of classes and Python modules, it takes what code names.

    Attributes:
        places: The containers, such as a dictionary or an object's attributes.
        leaves: The tensors, arrays, generators and TorchScript, which can be copied.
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
        self._globals: dict[int, Globals] = {}
        registry = nn.modules.module
        hooks = (*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values())
        self._waiting = collections.deque([(root, 0), (hooks, 0)])
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            self._follow_named_members()

    def read(self) -> list[Any]:
        return [place.read() for place in self.places]

    def write(self, contents: list[Any]) -> None:
        for place, content in zip(self.places, contents, strict=True):
            place.write(content)

    def names_in_code(self, users_only: bool = False) -> set[str]:
        codes = {part for part in self.outline if isinstance(part, types.CodeType)}
        wanted = (code for code in codes if not (users_only and _is_library_file(code.co_filename)))
        return {name for code in wanted for name in _names_in(code)[0]}

    def _follow(self, values: Iterable[Any], depth: int = 0) -> None:
        # Most of a module's attributes are flags and names, which need no visit.
        plain = tuple([value if type(value) in _PLAIN else ... for value in values])
        self._waiting += [(value, depth) for value in values if type(value) not in _PLAIN]
        self.outline.append(plain)
        self._names.update(plain)  # for getattr(self, self.mode)

    def _add(self, place: Place, depth: int = 0) -> None:
        self.places.append(place)
        if content := place.read():
            self._follow([*content, *content.values()] if isinstance(content, dict) else content, depth)
        elif isinstance(place, Slot):
            self.outline.append("empty")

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
            self.outline.append(kind.__qualname__)
            self._open(value, kind, depth)

    def _open(self, value: Any, kind: type, depth: int) -> None:
        if issubclass(kind, torch.Tensor):
            self.leaves.append(value)
            self.outline += () if nn.parameter.is_lazy(value) else (value.shape, value.dtype, value.device)
            self._follow(vars(value).items(), depth)
        elif kind is np.ndarray:
            self.leaves.append(value)
            self.outline += value.shape, value.dtype
            self._follow_modules_among(value.flat if value.dtype == object else ())
        elif is_generator(value) or is_torchscript(value):
            self.leaves.append(value)
        elif kind is types.FunctionType:
            self._open_function(value, depth)
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, types.ModuleType):
            self.outline.append(value.__name__)
            if not _is_library(value.__name__):
                self._owners.append((value, set()))
        elif issubclass(kind, dict):
            self._add(Entries(value), depth)
        elif issubclass(kind, SEQUENCES):
            self._add(Items(value), depth)
            if kind not in SEQUENCES and _holds_attributes(kind):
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
        # A subclass may hide a slot behind a property, which can't be written back.
        slots = [
            name for name, _ in members if inspect.ismemberdescriptor(inspect.getattr_static(kind, name))
        ]
        for name in slots:
            self._add(Slot(value, name), depth)
        self._follow([kind], depth)
        if kind.__dictoffset__:
            self.attribute_tables.add(id(vars(value)))
            self._follow([vars(value)], depth)
        elif not slots:
            self.outline.append(id(value))

    def _open_function(self, function: Any, depth: int) -> None:
        code = function.__code__
        names, global_names = _names_in(code)
        self.outline.append(code)
        self._names |= names
        for cell in function.__closure__ or ():
            self._add(Slot(cell, "cell_contents"), depth)
        if not _is_library_file(code.co_filename):
            self._add(Slot(function, "__defaults__"))
            self._follow([function.__kwdefaults__, vars(function)])
            self._follow_globals(function.__globals__, global_names)

    def _open_class(self, kind: type) -> None:
        self.outline += [kind.__module__, kind.__qualname__]
        if kind is not nn.Module and _holds_attributes(kind):
            self._owners.append((kind, set()))
            self._follow(kind.__bases__)
            if not _is_library(kind.__module__):
                self.places.append(ClassAttributes(kind))

    def _follow_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = Globals(namespace, set())
            self.places.append(self._globals[id(namespace)])
        self._globals[id(namespace)].names.update(names)
        self._follow([namespace.get(name) for name in sorted(names)])

    def _follow_named_members(self) -> None:
        """Follows the members of classes and modules that code names. The rest may lead to a data set."""
        for owner, followed in self._owners:
            members = vars(owner)
            if not (names := (members.keys() & self._names) - followed):
                continue
            followed |= names
            if isinstance(owner, types.ModuleType):
                self._follow_globals(members, [name for name in names if not name.startswith("__")])
            else:
                depth = 1 if _is_library(owner.__module__) else 0
                self._follow([members[name] for name in sorted(names)], depth)


def is_torchscript(value: Any) -> bool:
    """Tests for TorchScript by its class's name, since PyTorch is removing it."""
    return isinstance(value, nn.Module) and "torch.jit._script.ScriptModule" in ancestors_of(value)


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
