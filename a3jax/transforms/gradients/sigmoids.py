"""Reads how a traced model ends, and undoes a final sigmoid for the search.

A sigmoid saturates: in float32 it is exactly 1 from z = 17 on, and its gradient is then 0. The search
replaces it with the line 1/2 + z/2. That turns `[1 - p, p]` into two logits whose difference is z.
"""

from collections.abc import Callable
from typing import Any

from a3jax.transforms import graph, jaxprs, unstable
from a3jax.transforms.graph import Value

# The functions that take the place of some equations.
_Edits = dict[Any, Callable[..., Any]]

_JOINS = {"concatenate", "stack"}
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "reduce_sum", "reduce_max"}


def has_one_output(program: Any) -> bool:
    """Whether the model itself returns one number for each image, which tracing has made into two logits."""
    return bool(program.eqns) and program.eqns[-1].params.get("name") == "as_two_logits"


def output_is_sigmoid(program: Any) -> bool:
    """Whether a model with one output ends in a sigmoid."""
    return _straightening(_with_one_output(program).outputs[0]) is not None


def output_is_unbounded(program: Any) -> bool:
    """Whether a model's one output follows from a linear layer, or from the images, by arithmetic alone."""
    values, (output,) = _with_one_output(program)
    needed = {output}
    for value in reversed(values):
        if value in needed and (_is_move(value) or value.made_by in _JOINS | _ARITHMETIC):
            needed.update(value.inputs)
    return any(value.made_by in jaxprs.PRODUCTS or (value.varies and not value.inputs) for value in needed)


def without_sigmoid(program: Any) -> Any | None:
    """The program with its final sigmoid undone, or None if it shows none."""
    return _undone(program, _straightening)


def without_sigmoid_or_softmax(program: Any) -> Any | None:
    """Like `without_sigmoid`, but it also undoes a softmax, which leaves the logits plus a constant."""
    return _undone(program, lambda end: _straightening(end) or _straightened_softmax(end.origin(graph.CASTS)))


def _with_one_output(program: Any) -> graph.Graph:
    return graph.read(_opened(jaxprs.edited(program, outvars=program.eqns[-1].invars)))


def _opened(program: Any) -> Any:
    return jaxprs.inlined(program, lambda equation: equation.primitive.name == "jit")


def _undone(program: Any, edits_for: Callable[[Value], _Edits | None]) -> Any | None:
    program = _opened(program)
    if not (edits := edits_for(graph.read(program).outputs[0])):
        return None

    def step(equation: Any, inputs: list[Any]) -> list[Any]:
        return [edits[equation](*inputs)] if equation in edits else jaxprs.apply(equation, inputs)

    return jaxprs.retraced(program, step, opens=None)


def _straightening(value: Value) -> _Edits | None:
    """The edits that turn `value` into 1/2 + z/2, or None unless each entry is the sigmoid of some z."""
    offset, scale, value = _as_affine(value)
    if value.made_by == "tanh" and (offset, abs(scale)) == (0.5, 0.5):
        return {value.equation: lambda half_z: 2 * half_z}
    if (offset, scale) not in ((0, 1), (1, -1)):
        return None
    if value.made_by == "logistic":
        return {value.equation: lambda z: (1 + z) / 2}
    if value.made_by in _JOINS:
        parts = [edits for part in value.inputs if (edits := _straightening(part))]
        whole = {equation: edit for edits in parts for equation, edit in edits.items()}
        return whole if len(parts) == len(value.inputs) else None
    if (clipped := _clipped_operand(value)) is not None:
        edits = _straightening(value.inputs[clipped])
        return edits and edits | {value.equation: lambda *operands: operands[clipped]}
    is_pair = value.aval.shape[1:] == (2,)
    return _straightened_fraction(value) or (_straightened_softmax(value) if is_pair else None)


def _straightened_fraction(value: Value) -> _Edits | None:
    """`_straightening` for a sigmoid that is spelled 1 / (1 + exp(-z)) or exp(z) / (1 + exp(z))."""
    is_reciprocal = value.made_by == "integer_pow" and value.equation.params["y"] == -1
    if not (is_reciprocal or value.made_by == "div"):
        return None
    above, (offset, scale, below) = value.inputs[0], _as_affine(value.inputs[-1])
    if (offset, scale, below.made_by) == (1, 1, "exp"):
        if is_reciprocal or above.constant == 1:
            return {below.equation: lambda z: z, value.equation: lambda *operands: 1 - operands[-1] / 2}
        if above is below:
            return {below.equation: lambda z: z, value.equation: lambda z, _: (1 + z) / 2}
    return None


def _straightened_softmax(value: Value) -> _Edits | None:
    """The edits that turn a softmax over the classes into its logits, shifted to sum to 1, or None."""

    def shifted(logits: Any, total: Any) -> Any:
        return logits + (1 - total) / logits.shape[-1]

    # From JAX 0.12, `jax.nn.softmax` is one call with its own derivative rule.
    source = unstable.source_of(jaxprs.body(value.equation)) if value.made_by == "custom_jvp_call" else ""
    if source.startswith("_softmax "):
        return {value.equation: lambda logits: shifted(logits, logits.sum(-1, keepdims=True))}
    if (softmax := graph.softmax_behind(value)) and softmax[1] == (1,):
        return {value.inputs[0].equation: lambda z: z, value.equation: shifted}
    return None


def _is_move(value: Value) -> bool:
    """Whether the value was only moved, or cast to another float. A cast to integers would round it."""
    return value.made_by in graph.MOVES and value.is_float


def _as_affine(value: Value) -> tuple[float, float, Value]:
    """Writes the value as offset + scale · inner, looking through moves, and returns those three."""
    offset, scale = 0.0, 1.0
    while value.inputs:
        name, first, last = value.made_by, value.inputs[0], value.inputs[-1]
        known, other = (first.constant, last) if last.constant is None else (last.constant, first)
        if _is_move(value):
            other = first
        elif name == "neg":
            scale, other = -scale, first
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


def _clipped_operand(value: Value) -> int | None:
    """If this only clips an operand away from 0 or 1, which changes no prediction, that operand's number."""
    limits = [operand.constant for operand in value.inputs]
    if value.made_by not in ("max", "min", "clamp") or limits.count(None) != 1:
        return None
    known = [limit for limit in limits if limit is not None]
    is_floor = {"max": [True], "min": [False], "clamp": [True, False]}[value.made_by]
    return limits.index(None) if [limit < 0.5 for limit in known] == is_floor and 0.5 not in known else None
