"""Reading and editing traced programs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

from a3jax.transforms import unstable

T = TypeVar("T")
# Gives a function that computes what the equation does, or None to leave the equation alone.
Rule = Callable[[Any], Callable[..., Any] | None]

PRODUCTS = ("conv_general_dilated", "dot_general")
CALLS = {"jit", "closed_call", "remat2", "checkpoint"}
RULES = {"custom_jvp_call", "custom_vjp_call"}


def _is_program(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def bare(program: Any) -> Any:
    """The jaxpr itself. Some versions of JAX wrap a jaxpr and its constants."""
    return getattr(program, "jaxpr", program)


def plain_type(aval: Any) -> jax.ShapeDtypeStruct:
    """The type of a value, less its sharding."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def inner_programs(equation: Any) -> list[Any]:
    """The bodies of a call, loop or branch."""
    values = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [item for value in values for item in value if _is_program(item)]


def equations(program: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in program.eqns:
        yield equation
        for inner in inner_programs(equation):
            yield from equations(inner)


def scan_operands(equation: Any, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
    """A scan's constants, its carry, and its stacks, which have one more axis outside it than within."""
    body = bare(inner_programs(equation)[0])
    stacked = sum(a.aval.shape != b.aval.shape for a, b in zip(equation.invars, body.invars, strict=True))
    carried = sum(a.aval.shape == b.aval.shape for a, b in zip(equation.outvars, body.outvars, strict=True))
    first, last = len(inputs) - stacked - carried, len(inputs) - stacked
    return inputs[:first], inputs[first:last], inputs[last:]


def multiplications(program: Any) -> int:
    """Those of its convolutions and matrix products. A loop's body counts once."""

    def count(equation: Any) -> int:
        left, right = (var.aval for var in equation.invars)
        numbers = equation.params["dimension_numbers"]
        if equation.primitive.name == "dot_general":
            return int(equation.outvars[0].aval.size * math.prod(left.shape[axis] for axis in numbers[0][0]))
        return int(equation.outvars[0].aval.size * right.size // right.shape[numbers.rhs_spec[0]])

    return sum(count(equation) for equation in equations(program) if equation.primitive.name in PRODUCTS)


def edited(program: Any, **changes: Any) -> Any:
    """A program with other equations or outputs."""
    if isinstance(program, core.Jaxpr):
        return program.replace(**changes)
    return program.replace(jaxpr=program.jaxpr.replace(**changes))


def pruned(program: Any) -> Any:
    """Without the equations whose results nothing reads."""
    needed = {var for var in bare(program).outvars if not isinstance(var, core.Literal)}
    kept = []
    for equation in reversed(program.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(var for var in equation.invars if not isinstance(var, core.Literal))
            kept.append(equation)
    return edited(program, eqns=kept[::-1])


def without_constants(program: Any) -> Any:
    """A bare jaxpr that takes the program's constants as its first arguments."""
    jaxpr = bare(program)
    return unstable.new_jaxpr([*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects)


def rewrite(program: Any, rule: Rule) -> Any:
    """Applies `rule` to every equation, at any depth."""

    def rewrite_equation(equation: Any) -> Any:
        replacement = rule(equation)
        return (replacement and as_call(equation, replacement)) or rewrite_within(equation, rule)

    return edited(program, eqns=[rewrite_equation(equation) for equation in program.eqns])


def rewrite_within(equation: Any, rule: Rule) -> Any:
    return with_inner_programs(equation, lambda program: rewrite(program, rule))


def with_inner_programs(equation: Any, change: Callable[[Any], Any]) -> Any:
    def rewrite_parameter(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(_is_program, value)):
            return tuple(map(rewrite_parameter, value))
        return change(value) if _is_program(value) else value

    if not inner_programs(equation):
        return equation
    return equation.replace(params={name: rewrite_parameter(v) for name, v in equation.params.items()})


def as_call(equation: Any, function: Callable[..., Any]) -> Any | None:
    """An equation that calls `function` in this one's place, if their types agree."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in equation.invars)).eqns
    # Types can also carry a sharding, which the function may change.
    if _types(call) != _types(equation):
        return None
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _types(equation: Any) -> list[Any]:
    return [var.aval for var in (*equation.invars, *equation.outvars)]


def interpret(
    program: Any,
    inputs: Sequence[Any],
    step: Callable[[Any, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """A program's outputs, with `step(equation, inputs)` for each equation. `constant` wraps constants."""
    jaxpr = bare(program)
    values = dict(zip(jaxpr.constvars, map(constant, getattr(program, "consts", ())), strict=True))
    values |= zip(jaxpr.invars, inputs, strict=True)

    def read(var: Any) -> Any:
        return constant(var.val) if isinstance(var, core.Literal) else values[var]

    for equation in jaxpr.eqns:
        values |= zip(equation.outvars, step(equation, list(map(read, equation.invars))), strict=True)
    return list(map(read, jaxpr.outvars))


def inlined(program: Any) -> Any:
    """A program without constants, with its calls opened."""
    return reinterpreted(program, functools.partial(_opening, lambda _: True))


def with_constants_outermost(closed: Any) -> Any:
    """Opens the calls that hold constants, as a jitted closure holds its weights."""

    def holds_constants(call: Any) -> bool:
        (body,) = inner_programs(call)
        calls = (equation for equation in body.eqns if equation.primitive.name in CALLS)
        return bool(getattr(body, "consts", ())) or any(map(holds_constants, calls))

    if not any(equation.primitive.name in CALLS and holds_constants(equation) for equation in closed.eqns):
        return closed
    step = functools.partial(_opening, holds_constants)
    return jax.make_jaxpr(lambda *inputs: interpret(closed, inputs, step))(*closed.in_avals)


def _opening(opens: Callable[[Any], bool], equation: Any, inputs: list[Any]) -> list[Any]:
    if equation.primitive.name in CALLS and opens(equation):
        return interpret(inner_programs(equation)[0], inputs, functools.partial(_opening, opens))
    return apply(equation, inputs)


def reinterpreted(program: Any, step: Callable[[Any, list[Any]], Sequence[Any]]) -> Any:
    """A program without constants, traced again with `step` for each equation. See `interpret`."""
    types = [plain_type(var.aval) for var in program.invars]
    closed = jax.make_jaxpr(lambda *inputs: interpret(program, inputs, step))(*types)
    return program if closed.consts else without_constants(closed)


def apply(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of one equation."""
    bound = {
        var: x for var, x in zip(equation.invars, inputs, strict=True) if not isinstance(var, core.Literal)
    }
    outputs = [core.Var(var.aval) for var in equation.outvars]
    alone = unstable.new_jaxpr(list(bound), outputs, [equation.replace(outvars=outputs)], equation.effects)
    return unstable.evaluate(alone, *bound.values())


def rewritten(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """`function`, with `rule` applied to whatever it traces to."""

    def call(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(rewrite(program, rule))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def is_softmax_call(rule: Any) -> bool:
    """From JAX 0.12, `jax.nn.softmax` is one call with its own derivative rule."""
    return _source_of(rule).startswith("_softmax ")


def is_users_rule(equation: Any) -> bool:
    """Whether this is a derivative rule that is not JAX's own, as that of `jax.nn.relu` is."""
    return equation.primitive.name in RULES and jax.__path__[0] not in _source_of(equation)


def _source_of(call: Any) -> str:
    return unstable.source_of(inner_programs(call)[0])
