"""A hash of a user's Python code and of the values that it reads, so that an edit makes another run.

Comments, line numbers and addresses don't count. Libraries' functions and classes count by their names.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from a3jax.core.foreign import without_torch
from a3jax.core.settings import array_bytes

_Plain = int | float | complex | str | bytes | enum.Enum | PurePath | range | np.generic | np.dtype | None
_SPECIAL_METHODS = ("__call__", "__post_init__")  # the others are mostly made by `dataclass`


def code_digest(value: Any) -> str:
    """The hash of a function, or of an object's class. Unless it is a dataclass, its attributes count too."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = type(value)
    digest = hashlib.sha256()
    for part in _Reader(_package_of(value)).parts(value):
        digest.update(part if isinstance(part, bytes) else f"{part}\n".encode(errors="replace"))
    return digest.hexdigest()


def _package_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    module = getattr(value, "__module__", type(value).__module__)
    return str(module).partition(".")[0]


class _Reader:
    """Follows code through the user's own files, and through `package` even if that is installed."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any) -> Iterator[str | bytes]:
        value = without_torch(value)
        if isinstance(value, _Plain):
            yield repr(value)
        elif isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            yield from (f"{value.dtype} {value.shape}", array_bytes(value))
        elif isinstance(value, set | frozenset):  # whose order changes from one process to the next
            yield from sorted(map(code_digest, value))
        elif id(value) not in self._seen:
            if not isinstance(value, tuple | types.CodeType):  # equal constants may or may not be one object
                self._seen[id(value)] = value
            yield type(value).__name__
            for item in self._contents(value):
                yield from self.parts(item)
            yield "end"

    def _contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple | np.ndarray):
            yield from value
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property | functools.cached_property):
            yield value.fget if isinstance(value, property) else value.func
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            yield value.__name__
        elif dataclasses.is_dataclass(value):
            yield from (type(value), *(getattr(value, f.name, None) for f in dataclasses.fields(value)))
        elif self._is_own(value):
            yield from (type(value), getattr(value, "__wrapped__", None) or getattr(value, "__dict__", None))
        elif callable(value) or isinstance(value, classmethod):  # as from `jax.jit`
            yield getattr(value, "__wrapped__", None)

    def _of_class(self, cls: type) -> Iterator[Any]:
        fields = getattr(cls, "__dataclass_fields__", ())
        yield cls.__name__
        for base in filter(self._is_own, cls.__mro__):
            yield [parent.__name__ for parent in base.__bases__]
            for name, member in vars(base).items():
                if name in _SPECIAL_METHODS or not (name.startswith(("__", "_abc_")) or name in fields):
                    yield name, member

    def _of_function(self, function: types.FunctionType) -> Iterator[Any]:
        yield function.__name__
        read = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                read.append(cell.cell_contents)
        if not self._is_own(function):
            yield getattr(function, "__wrapped__", read)
            return
        names = sorted(set(_names_in(function.__code__)))
        read += [function.__globals__[name] for name in names if name in function.__globals__]
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        for value in read:
            yield value
            yield from self._attributes(value, names)

    def _attributes(self, value: Any, names: list[str]) -> Iterator[Any]:
        """What code with these names may read from a module of the user's, or from flags and configs."""
        if isinstance(value, types.ModuleType):
            if self._is_own(value):
                yield from (vars(value)[name] for name in names if name in vars(value))
            return
        for name in names:
            with contextlib.suppress(Exception):  # a property can raise anything
                if isinstance(attribute := getattr(value, name), _Plain | list | tuple):
                    yield attribute

    def _is_own(self, value: Any) -> bool:
        package = _package_of(value)
        if package == self._package:
            return package != "a3jax"
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
        return not (is_installed or package == "a3jax" or package in sys.stdlib_module_names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
