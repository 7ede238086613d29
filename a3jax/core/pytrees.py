"""Dataclasses whose fields JAX traces."""

import dataclasses
from typing import TypeVar, dataclass_transform

import jax

T = TypeVar("T")

_REGISTERED: set[type] = set()


@dataclass_transform(frozen_default=True)
def traced_fields(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass whose fields JAX traces. Every kernel needs this decorator.

    `jax.tree_util.register_dataclass` won't do: under JAX 0.10, two such classes with the same
    number of fields compare as one structure, and `jit` can run the code of one for the other.
    """
    if cls in _REGISTERED:
        return cls
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(frozen=True)(cls)
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    jax.tree_util.register_pytree_node(
        cls, lambda node: ([getattr(node, name) for name in names], None), lambda _, values: cls(*values)
    )
    _REGISTERED.add(cls)
    return cls
