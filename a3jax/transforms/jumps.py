"""Finds whether a small rounding error can make a model's outputs jump, as at a step or a hard choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from a3jax.transforms import jaxprs
from a3jax.transforms.tracing import Program, cached_by_program

_STEPS = {"floor", "ceil", "round", "sign", "rem", "reduce_precision", "bitcast_convert_type", "while"}
_CHOICES = {"argmax", "argmin", "approx_top_k"}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
# These only move their first input's entries about, or change its type.
_MOVES = {"broadcast_in_dim", "convert_element_type", "copy", "copy_p", "reshape", "stop_gradient"}
# These give 0 wherever their first input is 0.
_KEEP_ZERO = {"abs", "div", "expm1", "log1p", "tanh"}
_NUMBERS = jnp.floating, jnp.integer


class _Value(NamedTuple):
    identity: Any  # a number if it is a known constant
    varies: bool = False  # with the images
    jumps: bool = False
    zero_with: frozenset[Any] = frozenset()  # the values that make this one 0 wherever they are 0
    compares: tuple["_Value", ...] = ()  # for a condition, its two sides
    negates: Any = None


@cached_by_program
def can_jump(program: Program) -> bool:
    """It errs towards True. A ReLU or a clamp, in any usual spelling, is known to be continuous."""
    inputs = [*(_new() for _ in program.weights), _new(varies=True), _new()]
    return _run(program.jaxpr, inputs)[0].jumps


def _new(zero_with: frozenset[Any] = frozenset(), **fields: Any) -> _Value:
    identity = object()
    return _Value(identity, zero_with=zero_with | {identity}, **fields)


def _constant(value: Any) -> _Value:
    is_number = np.ndim(value) == 0 and any(jnp.issubdtype(jnp.result_type(value), kind) for kind in _NUMBERS)
    return _Value(float(np.float32(value))) if is_number else _new()


def _run(program: Any, inputs: Sequence[_Value]) -> list[_Value]:
    return jaxprs.interpret(program, inputs, _step, _constant)


def _step(equation: Any, inputs: list[_Value]) -> list[_Value]:
    name, inner = equation.primitive.name, jaxprs.inner_programs(equation)
    if name in jaxprs.CALLS | jaxprs.RULES:
        return _run(inner[0], inputs)
    varies = any(value.varies for value in inputs)
    if name in _MOVES and not (varies and _narrows(equation)):
        return inputs[:1]
    if not varies:
        return [_new() for _ in equation.outvars]
    jumps = any(value.jumps for value in inputs)
    if name in _COMPARISONS:
        if inputs[0].identity is inputs[1].identity:  # a test for NaN
            return [_new()]
        return [_new(varies=True, jumps=True, compares=tuple(inputs))]
    if name == "neg":
        return [_new(inputs[0].zero_with, varies=True, jumps=jumps, negates=inputs[0].identity)]
    if name == "select_n" and _branches_meet(*inputs):
        jumps = any(value.jumps for value in (*inputs[0].compares, *inputs[1:]))
    elif name == "mul" and (gate := next((value for value in inputs if value.compares), None)):
        gated = inputs[inputs[0] is gate]
        if _branches_meet(gate, gated, _Value(0.0)):
            jumps = any(value.jumps for value in (*gate.compares, gated))
    elif name in ("scan", "cond"):
        bodies = ((body, [_new(varies=True) for _ in jaxprs.bare(body).invars]) for body in inner)
        jumps |= any(value.jumps for body, arguments in bodies for value in _run(body, arguments))
    jumps |= name in _STEPS | _CHOICES or name in _MOVES or "callback" in equation.params
    zero_with = _zero_with(name, inputs)
    # Sorted values move continuously, and whatever is sorted along with them does not.
    reorders = name in ("sort", "top_k")
    return [
        _new(zero_with, varies=True, jumps=jumps or (reorders and place > 0))
        for place in range(len(equation.outvars))
    ]


def _narrows(equation: Any) -> bool:
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return jnp.issubdtype(before, jnp.floating) and after not in (before, jnp.float32, jnp.float64)


def _branches_meet(condition: _Value, *branches: _Value) -> bool:
    """Whether they are equal where the condition changes."""
    sides = {side.identity for side in condition.compares}
    if sides == {branch.identity for branch in branches}:
        return True
    if len(sides) != 2 or 0.0 not in sides:
        return False
    (tested,) = (side for side in condition.compares if side.identity != 0.0)
    causes = {tested.identity, tested.negates}
    return all(branch.identity == 0.0 or causes & branch.zero_with for branch in branches)


def _zero_with(name: str, inputs: list[_Value]) -> frozenset[Any]:
    if name == "mul":
        return inputs[0].zero_with | inputs[1].zero_with
    if name == "select_n":
        branches = [value.zero_with for value in inputs[1:] if value.identity != 0.0]
        return frozenset.intersection(*branches) if branches else frozenset()
    return inputs[0].zero_with if name in _KEEP_ZERO else frozenset()
