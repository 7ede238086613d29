"""Finds whether a small rounding error can make a model's outputs jump, as at a step or a hard choice."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from a3jax.transforms import graph, jaxprs
from a3jax.transforms.graph import Value
from a3jax.transforms.tracing import Program, cached_by_program

_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_STEPS = {"floor", "ceil", "round", "sign", "rem", "reduce_precision", "while"}
_COPIES = graph.RESHAPES | {"convert_element_type", "stop_gradient"}
# These give 0 wherever their first input is 0.
_KEEP_ZERO = {"abs", "neg", "div", "expm1", "log1p", "tanh"}
_ZERO = Value(core.Literal(0.0, jax.core.ShapedArray((), jnp.float32)))


@cached_by_program
def can_jump(program: Program) -> bool:
    """Whether the outputs may be discontinuous in the images. In doubt, the answer is True.

    A ReLU or a clamp, in any usual spelling, is known to be continuous.
    """
    return _outputs_jump(program.jaxpr, varying=slice(-2, -1))


def _outputs_jump(program: Any, varying: slice) -> bool:
    flat = jaxprs.inlined(program, lambda e: e.primitive.name in jaxprs.CALLS | jaxprs.DERIVATIVE_RULES)
    values, outputs = graph.read(flat, varying)
    jumping: set[Value] = set()
    for value in values:
        if value.varies and (_is_step(value) or not jumping.isdisjoint(_causes(value))):
            jumping.add(value)
    return not jumping.isdisjoint(outputs)


def _is_step(value: Value) -> bool:
    """Whether the equation that made this value can turn a continuous input into a jump."""
    name, equation = value.made_by, value.equation
    if any(_outputs_jump(inner, varying=slice(None)) for inner in jaxprs.inner_programs(equation)):
        return True
    if name in ("sort", "top_k"):  # sorted values move continuously, and what is sorted with them does not
        return value.array is not equation.outvars[0]
    if name == "convert_element_type" and value.inputs[0].is_float:
        return value.aval.dtype not in (value.inputs[0].aval.dtype, jnp.float32, jnp.float64)
    if name == "is_finite" or (name in _COMPARISONS and value.inputs[0] is value.inputs[1]):  # tests for NaN
        return False
    discretises = not value.is_inexact and any(operand.is_inexact for operand in value.inputs)
    return discretises or name in _STEPS or "callback" in equation.params


def _causes(value: Value) -> Sequence[Value]:
    """The values whose jumps this one inherits. That excludes a condition whose branches meet, as in ReLU."""
    first, last = value.inputs[0], value.inputs[-1]
    selections: dict[str, list[tuple[Value, Sequence[Value]]]] = {
        "select_n": [(first, value.inputs[1:])],
        "mul": [(first, [last, _ZERO]), (last, [first, _ZERO])],
    }
    for condition, branches in selections.get(value.made_by, []):
        test = condition.origin(_COPIES)
        if test.made_by in _COMPARISONS and _meet(branches, test.inputs):
            return [*test.inputs, *branches]
    return value.inputs


def _meet(branches: Sequence[Value], sides: Sequence[Value]) -> bool:
    """Whether the branches are equal wherever the two sides of a comparison are."""
    tested = [side.origin(_COPIES | {"neg"}) for side in sides if side.constant != 0]
    are_zero = len(tested) == 1 and all(_is_zero_with(branch, tested[0]) for branch in branches)
    return are_zero or _identities(branches) == _identities(sides)


def _identities(values: Sequence[Value]) -> set[Value | float]:
    return {value.origin(_COPIES) if value.constant is None else value.constant for value in values}


def _is_zero_with(value: Value, tested: Value) -> bool:
    """Whether `value` is 0 wherever `tested` is."""
    value = value.origin(_COPIES)
    if value is tested or value.constant == 0:
        return True
    if value.made_by == "mul":
        return any(_is_zero_with(factor, tested) for factor in value.inputs)
    if value.made_by == "select_n":
        return all(_is_zero_with(branch, tested) for branch in value.inputs[1:])
    return value.made_by in _KEEP_ZERO and _is_zero_with(value.inputs[0], tested)
