"""Reads how a traced model ends, and undoes a final sigmoid for the search.

A sigmoid saturates: in float32 it is exactly 1 from z = 17 on, and its gradient is then 0. The search
replaces it with the line 1/2 + z/2. That turns `[1 - p, p]` into two logits whose difference is z, and it
changes no shape, so it works wherever the sigmoid lies among the model's nested calls.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.transforms import jaxprs

# An equation's position in the program, after the positions of the calls that it lies within.
_Place = tuple[int, ...]
# The functions that take the place of some equations.
_Edits = dict[_Place, Callable[..., Any]]

# These move the values of their first operand, and change none.
_MOVES = {
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "slice", "dynamic_slice", "gather"),
    *("convert_element_type", "copy", "sharding_constraint"),
}
_JOINS = {"concatenate", "stack"}
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "reduce_sum", "reduce_max"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Value:
    """An array in the model, with the operation that made it."""

    operation: str = ""
    inputs: tuple["_Value", ...] = ()
    equation: Any = None
    place: _Place = ()
    constant: float | None = None  # if it is known to be this number throughout
    unbounded: bool = False  # whether only arithmetic lies between it and the images or a linear layer


def has_one_output(program: Any) -> bool:
    """Whether the model itself returns one number for each image, which tracing has made into two logits."""
    return bool(program.eqns) and program.eqns[-1].params.get("name") == "as_two_logits"


def output_is_sigmoid(program: Any) -> bool:
    """For a model with one output."""
    return _straightening(_only_output(program)) is not None


def output_is_unbounded(program: Any) -> bool:
    """For a model with one output: whether it comes from a linear layer, with nothing to squash it."""
    return _only_output(program).unbounded


def _only_output(program: Any) -> _Value:
    return _output(jaxprs.edited(program, eqns=program.eqns[:-1], outvars=program.eqns[-1].invars))


def without_sigmoid(program: Any) -> Any | None:
    """The program with its final sigmoid undone, or None if it shows none."""
    edits = _straightening(_output(program))
    return None if edits is None else _with_edits(program, edits)


def without_sigmoid_or_softmax(program: Any) -> Any | None:
    """The same, and also for a softmax of any number of classes, which leaves its logits plus a constant."""
    value = output = _output(program)
    while value.operation in ("convert_element_type", "copy", "sharding_constraint"):
        value = value.inputs[0]
    edits = _straightening(output) or _straightened_softmax(value)
    return None if edits is None else _with_edits(program, edits)


def _output(program: Any) -> _Value:
    weights = jaxprs.bare(program).invars[:-2]
    images, key = _Value(unbounded=True), _Value()
    return _follow(program, [*(_Value() for _ in weights), images, key], ())[0]


def _follow(program: Any, arguments: Sequence[_Value], within: _Place) -> list[_Value]:
    bare = jaxprs.bare(program)
    values = dict(zip(bare.invars, arguments, strict=True))

    def read(var: Any) -> _Value:
        if isinstance(var, core.Literal):
            return _Value(constant=float(np.real(var.val)) if np.ndim(var.val) == 0 else None)
        return values.get(var) or _Value()

    for position, equation in enumerate(bare.eqns):
        name, inputs, place = equation.primitive.name, tuple(map(read, equation.invars)), (*within, position)
        if name == "jit":
            values |= zip(equation.outvars, _follow(equation.params["jaxpr"], inputs, place), strict=True)
            continue
        if name == "convert_element_type" and not jnp.issubdtype(equation.params["new_dtype"], jnp.floating):
            name = "round"
        constant = inputs[0].constant if name in _MOVES else None
        unbounded = name in jaxprs.PRODUCTS or (
            name in _MOVES | _JOINS | _ARITHMETIC and any(value.unbounded for value in inputs)
        )
        values |= {
            var: _Value(name, inputs, equation, place, constant, unbounded) for var in equation.outvars
        }
    return list(map(read, bare.outvars))


def _straightening(value: _Value) -> _Edits | None:
    """If every entry of `value` is the sigmoid of some z, the edits that make it 1/2 + z/2."""
    offset, scale, value = _as_affine(value)
    if value.operation == "tanh" and (offset, abs(scale)) == (0.5, 0.5):
        return {value.place: lambda half_z: 2 * half_z}
    if (offset, scale) not in ((0, 1), (1, -1)):
        return None
    if value.operation == "logistic":
        return {value.place: lambda z: (1 + z) / 2}
    if value.operation in _JOINS:
        parts = [edits for part in value.inputs if (edits := _straightening(part))]
        whole = {place: edit for edits in parts for place, edit in edits.items()}
        return whole if len(parts) == len(value.inputs) else None
    if (clipped := _clipped_operand(value)) is not None:
        edits = _straightening(value.inputs[clipped])
        return edits and edits | {value.place: lambda *operands: _unchanged(operands[clipped])}
    is_pair = value.equation is not None and value.equation.outvars[0].aval.shape[1:] == (2,)
    return _straightened_fraction(value) or (_straightened_softmax(value) if is_pair else None)


def _straightened_fraction(value: _Value) -> _Edits | None:
    """For 1 / (1 + exp(-z)) and exp(z) / (1 + exp(z))."""
    is_reciprocal = value.operation == "integer_pow" and value.equation.params["y"] == -1
    if not (is_reciprocal or value.operation == "div"):
        return None
    above, (offset, scale, below) = value.inputs[0], _as_affine(value.inputs[-1])
    if (offset, scale, below.operation) == (1, 1, "exp"):
        if is_reciprocal or above.constant == 1:
            return {below.place: _unchanged, value.place: lambda *operands: 1 - operands[-1] / 2}
        if above is below:
            return {below.place: _unchanged, value.place: lambda z, _: (1 + z) / 2}
    return None


def _straightened_softmax(value: _Value) -> _Edits | None:
    if value.operation == "custom_jvp_call" and jaxprs.is_softmax_call(value.equation):
        return {value.place: lambda logits: logits + (1 - logits.sum(-1, keepdims=True)) / logits.shape[-1]}
    if value.operation != "div":
        return None
    above, (offset, scale, below) = value.inputs[0], _as_affine(value.inputs[1])
    if (above.operation, offset, scale, below.operation) != ("exp", 0, 1, "reduce_sum"):
        return None
    if below.inputs[0] is not above or tuple(below.equation.params["axes"]) != (1,):
        return None
    return {
        above.place: _unchanged,
        value.place: lambda logits, total: logits + (1 - total) / logits.shape[1],
    }


def _as_affine(value: _Value) -> tuple[float, float, _Value]:
    """The value as offset + scale · inner, however its entries have been moved."""
    offset, scale = 0.0, 1.0
    while value.inputs:
        name, first, last = value.operation, value.inputs[0], value.inputs[-1]
        known, other = (first.constant, last) if last.constant is None else (last.constant, first)
        if name in _MOVES or name == "neg":
            scale, other = -scale if name == "neg" else scale, first
        elif known is None:
            break
        elif name == "add":
            offset += scale * known
        elif name == "sub" and other is first:
            offset -= scale * known
        elif name == "sub":
            offset, scale = offset + scale * known, -scale
        elif name == "mul":
            scale *= known
        elif name == "div" and other is first and known:
            scale /= known
        else:
            break
        value = other
    return offset, scale, value


def _clipped_operand(value: _Value) -> int | None:
    """Which operand this keeps away from 0 or 1, if that is all it does. No prediction depends on that."""
    limits = [operand.constant for operand in value.inputs]
    if value.operation not in ("max", "min", "clamp") or limits.count(None) != 1:
        return None
    known = [limit for limit in limits if limit is not None]
    is_floor = {"max": [True], "min": [False], "clamp": [True, False]}[value.operation]
    return limits.index(None) if [limit < 0.5 for limit in known] == is_floor and 0.5 not in known else None


def _unchanged(array: jax.Array) -> jax.Array:
    return array * 1  # JAX would drop the output of a call that only returns its argument


def _with_edits(program: Any, edits: _Edits) -> Any:
    equations = list(program.eqns)
    for position in {place[0] for place in edits}:
        equation = equations[position]
        if (position,) in edits:
            types = [var.aval for var in equation.invars]
            (call,) = jax.make_jaxpr(jax.jit(edits[position,]))(*types).eqns
            equations[position] = call.replace(invars=equation.invars, outvars=equation.outvars)
        else:
            inner = {place[1:]: edit for place, edit in edits.items() if place[0] == position}
            body = _with_edits(equation.params["jaxpr"], inner)
            equations[position] = equation.replace(params={**equation.params, "jaxpr": body})
    return jaxprs.edited(program, eqns=equations)
