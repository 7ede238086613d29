"""The table of rules, and the usual ways to make one from a function of arrays.

A rule takes its operator's arguments, with `Tensor`s for tensors. Its result is then reshaped and cast to
what PyTorch's graph says, so a rule needn't drop reduced axes or follow PyTorch's type promotion.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx.node import map_aggregate

from a3jax.pytorch.layout import Tensor, aligned

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[_R], _R]:
    """Registers a rule for all overloads of an operator (`add`), or for one (`max.dim`)."""

    def register(function: _R) -> _R:
        _RULES.update({name if "::" in name else f"aten::{name}": function for name in names})
        return function

    return register


def rules(make_rule: Callable[[Any], Rule], functions: dict[str, Any]) -> None:
    """Registers a rule made from each function. A key may name several operators, with spaces between."""
    for names, function in functions.items():
        rule(*names.split())(make_rule(function))


def find_rule(target: Any) -> Rule | None:
    if not hasattr(target, "_schema"):
        return target if target is operator.getitem else None
    name, overload = target._schema.name, target._schema.overload_name or "default"
    return _RULES.get(f"{name}.{overload}", _RULES.get(name))


def elementwise(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Makes a rule of an elementwise function. Its arrays all take the order of axes of the largest."""

    def apply(*arguments: Any, **options: Any) -> Tensor:
        arrays, order = aligned(arguments)
        return Tensor(function(*arrays, **options), order)

    return apply


def in_pytorchs_order(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Makes a rule of a function that needs its arrays' axes in PyTorch's order, by transposing them."""

    def apply(*arguments: Any, **options: Any) -> Tensor:
        arrays = map_aggregate(arguments, lambda each: each.plain if isinstance(each, Tensor) else each)
        return Tensor.of(function(*arrays, **options))

    return apply


def per_axis(values: Any, count: int) -> tuple[int, ...]:
    """Expands an option such as a stride, which PyTorch takes once or for each spatial axis, to a tuple."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * count if len(listed) == 1 else listed
