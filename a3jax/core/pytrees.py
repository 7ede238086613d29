"""Dataclasses whose fields JAX traces."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def traced_fields(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass whose fields JAX traces. Every kernel needs this decorator.

    `jax.tree_util.register_dataclass` won't do: under JAX 0.10, two such classes with the same
    number of fields compare as one structure, and `jit` can run the code of one for the other.
    """
    if vars(cls).get("__repr__") is _repr:
        return cls
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(frozen=True, repr=False)(cls)
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    jax.tree_util.register_pytree_node(
        cls, lambda node: ([getattr(node, name) for name in names], None), lambda _, values: cls(*values)
    )
    cls.__repr__ = _repr  # type: ignore[method-assign]
    return cls


def optional(default: T) -> T:
    """A field that the repr leaves out at its default."""
    return dataclasses.field(default=default, repr=False)


def _repr(node: Any) -> str:
    values = ((field, repr(getattr(node, field.name))) for field in dataclasses.fields(node))
    shown = (f"{field.name}={text}" for field, text in values if field.repr or text != repr(field.default))
    return f"{type(node).__qualname__}({', '.join(shown)})"
