"""Choices that work on the host and under jit alike, and a kernel's passes as data for a compiled loop."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.kernels.base import Kernel, select
from a3jax.kernels.runner import narrow_type

T = TypeVar("T")


class Plan(NamedTuple):
    """Where the choices agree on a field it is a plain value, and else it is traced."""

    kernel: Kernel
    present: Any  # False if the chosen try leaves this kernel out
    leading: Any  # how many passes at the start need the gradient
    length: Any
    wants_gradient: Any  # for each pass, or None if only the leading ones do
    # Whether any choice has leading passes, and whether any has others.
    has_leading: bool
    has_trailing: bool


class Choice(NamedTuple):
    """`build(*index)`. If the index is traced, it is looked up in a table of every case.

    Attributes:
        indices: Each part of the index, after the number of values that it can take.
    """

    build: Callable[..., Any]
    indices: tuple[tuple[int, Any], ...]

    @classmethod
    def of(cls, value: Any) -> "Choice":
        return cls(lambda: value, ())

    def made(self) -> Any:
        return _chosen(*self._table())

    def plan(self, classes: int) -> Plan | None:
        """For a choice among kernels, which must be of one type or None."""
        table, place = self._table()
        if (example := next(filter(None, table), None)) is None:
            return None
        passes = [list(kernel.passes(classes)) if kernel else [] for kernel in table]
        counts = [([*own, False].index(False), len(own)) for own in passes]
        wanted = None
        if any(sum(own) > leading for own, (leading, _) in zip(passes, counts, strict=True)):
            most = max(map(len, passes))
            wanted = jnp.asarray([own + [False] * (most - len(own)) for own in passes])[place]
        rows = [(kernel or example, bool(kernel), *own) for kernel, own in zip(table, counts, strict=True)]
        has_leading, has_trailing = any(first for first, _ in counts), any(n > first for first, n in counts)
        return Plan._make((*_chosen(rows, place), wanted, has_leading, has_trailing))

    def _table(self) -> tuple[list[Any], Any]:
        """Every case that can arise, and the place of the chosen one."""
        cases: list[Sequence[int]] = []
        place = 0
        for size, index in self.indices:
            is_traced = isinstance(index, jax.Array)
            cases.append(range(size) if is_traced else [int(index)])
            place = place * size + index if is_traced else place
        return [self.build(*case) for case in itertools.product(*cases)], place


def where(condition: Any, chosen: T, other: T) -> T:
    """A choice between two states, which touches no device unless the condition is traced."""
    if isinstance(condition, jax.Array):
        return select(condition, chosen, other)
    return chosen if condition else other


def _chosen(table: list[Any], place: Any) -> Any:
    def column(first: Any, *others: Any) -> Any:
        if all(other is first or (np.isscalar(first) and other == first) for other in others):
            return first
        values = jnp.asarray([first, *others])
        return values.astype(narrow_type(values.dtype))[place]

    return table[0] if len(table) == 1 else jax.tree.map(column, *table)
