"""Drops the work on tokens that nothing reads. A ViT's head takes only one from its last block."""

from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from a3jax.transforms import jaxprs

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "square", "integer_pow", "sqrt", "rsqrt"),
    *("exp", "tanh", "logistic", "erf", "erfc", "convert_element_type", "copy"),
}


class _Token(NamedTuple):
    axis: int
    place: int


def without_unread(program: Any) -> Any:
    """Narrows each equation of which only one token is read, so that it computes that token alone."""
    program = jaxprs.pruned(program)
    # For each variable, the one token that is read from it, or None if more than one is.
    read: dict[Any, _Token | None] = dict.fromkeys(jaxprs.variables(program.outvars))
    narrowed: dict[Any, list[_Token | None]] = {}  # what each equation reads
    for equation in reversed(program.eqns):
        if tokens := _tokens_read(equation, read):
            narrowed[equation] = tokens
        for var, token in zip(equation.invars, tokens or [None] * len(equation.invars), strict=True):
            if isinstance(var, core.Var):
                read[var] = token if read.get(var, token) == token else None
    if not any(equation.primitive.name == "dot_general" for equation in narrowed):
        return program

    def step(equation: Any, inputs: list[Any]) -> list[Any]:
        if equation not in narrowed:
            return jaxprs.apply(equation, inputs)
        for side, token in enumerate(narrowed[equation]):
            if token and inputs[side].shape[token.axis] > 1:
                inputs[side] = lax.index_in_dim(inputs[side], token.place, token.axis)
        if equation.primitive.name == "slice":
            return inputs
        params, token = dict(equation.params), read[equation.outvars[0]]
        if token and "shape" in params:
            params["shape"] = tuple(1 if axis == token.axis else n for axis, n in enumerate(params["shape"]))
        return [equation.primitive.bind(*inputs, **params)]

    return jaxprs.retraced(program, step, opens=None)


def _tokens_read(equation: Any, read: dict[Any, _Token | None]) -> list[_Token | None] | None:
    """The one token that the equation needs of each operand, or None if it can't be narrowed."""
    name, params = equation.primitive.name, equation.params
    shapes = [var.aval.shape for var in equation.invars]
    if name == "slice":
        result = equation.outvars[0].aval.shape
        cut = [axis for axis, length in enumerate(shapes[0]) if result[axis] != length]
        return [_Token(cut[0], params["start_indices"][cut[0]])] if [result[a] for a in cut] == [1] else None
    if len(equation.outvars) != 1 or not (token := read.get(equation.outvars[0])):
        return None
    # For each operand, the axis that becomes each of the result's.
    sources: list[dict[int, int]]
    if name in _ELEMENTWISE:
        sources = [{axis: axis for axis in range(len(shape))} for shape in shapes]
    elif name == "broadcast_in_dim":
        sources = [{axis: own for own, axis in enumerate(params["broadcast_dimensions"])}]
    elif name == "reduce_sum":
        sources = [dict(enumerate(axis for axis in range(len(shapes[0])) if axis not in params["axes"]))]
    elif name == "dot_general" and params["dimension_numbers"] == (((len(shapes[0]) - 1,), (0,)), ((), ())):
        sources = [{axis: axis for axis in range(len(shapes[0]) - 1)}, {}]
        if token.axis not in sources[0]:
            return None
    else:
        return None
    return [
        token._replace(axis=own[token.axis]) if token.axis in own and shape[own[token.axis]] > 1 else None
        for own, shape in zip(sources, shapes, strict=True)
    ]
