"""Running and editing traced programs.

A *program* is a jaxpr, with or without constants. A model's program takes its weights, the images and a key.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from a3jax.transforms import unstable

T = TypeVar("T")
# Takes an equation and its inputs, and returns its results.
Step = Callable[[Any, list[Any]], Sequence[Any]]
# Says whether to *open* an equation, which means to treat its body as part of the outer program.
Opens = Callable[[Any], bool]
# Gives a function that computes what the equation does, or None to leave the equation alone.
Rule = Callable[[Any], Callable[..., Any] | None]

PRODUCTS = ("conv_general_dilated", "dot_general")
CALLS = {"jit", "closed_call", "remat2", "checkpoint"}
DERIVATIVE_RULES = {"custom_jvp_call", "custom_vjp_call"}


def is_call(equation: Any) -> bool:
    return equation.primitive.name in CALLS


def is_users_rule(equation: Any) -> bool:
    """Whether this is a `custom_jvp` or `custom_vjp` from outside JAX, unlike that of `jax.nn.relu`."""
    is_rule = equation.primitive.name in DERIVATIVE_RULES
    return is_rule and jax.__path__[0] not in unstable.source_of(body(equation))


def inner_programs(equation: Any) -> list[Any]:
    """The bodies of a call, loop or branch."""
    values = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [item for value in values for item in value if _is_program(item)]


def body(equation: Any) -> Any:
    return inner_programs(equation)[0]


def equations(program: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in program.eqns:
        yield from with_nested(equation)


def with_nested(equation: Any) -> Iterator[Any]:
    """This equation and those within it, at any depth."""
    yield equation
    for inner in inner_programs(equation):
        yield from equations(inner)


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The variables among an equation's or a program's inputs or outputs, without the literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def plain_type(aval: Any) -> jax.ShapeDtypeStruct:
    """The type of a value, less its sharding."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def input_types(program: Any) -> list[jax.ShapeDtypeStruct]:
    return [plain_type(var.aval) for var in program.invars]


def apply(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Runs one equation on these inputs, and returns a list of its results."""
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
    return list(results) if equation.primitive.multiple_results else [results]


def interpret(
    program: Any,
    inputs: Sequence[Any],
    step: Step,
    opens: Opens | None = is_call,
    constant: Callable[[Any, Any], Any] = lambda _, value: value,
) -> list[Any]:
    """Runs a program by calling `step` for each equation. `constant(variable, value)` wraps each constant."""
    constants = zip(program.constvars, getattr(program, "consts", ()), strict=True)
    values = {var: constant(var, value) for var, value in constants}
    values |= zip(program.invars, inputs, strict=True)

    def read(var: Any) -> Any:
        return constant(var, var.val) if isinstance(var, core.Literal) else values[var]

    for equation in program.eqns:
        operands = list(map(read, equation.invars))
        if opens and opens(equation):
            results: Sequence[Any] = interpret(body(equation), operands, step, opens, constant)
        else:
            results = step(equation, operands)
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, program.outvars))


def retraced(program: Any, step: Step, opens: Opens | None = is_call) -> Any:
    """Traces `interpret` to a new program, in which each equation has become whatever `step` does."""
    types = [var.aval for var in program.invars]
    return jax.make_jaxpr(lambda *inputs: interpret(program, inputs, step, opens))(*types)


def inlined(program: Any, opens: Opens = is_call) -> Any:
    """Replaces each call with the equations of its body. This is far quicker than tracing again."""
    flat, constants = [], {}

    def copy(equation: Any, inputs: list[Any]) -> list[Any]:
        flat.append(equation.replace(invars=inputs, outvars=[core.Var(var.aval) for var in equation.outvars]))
        return flat[-1].outvars

    def constant(var: Any, value: Any) -> Any:
        if isinstance(var, core.Var):
            constants[var] = value
        return var

    outputs = interpret(program, program.invars, copy, opens, constant)
    jaxpr = unstable.bare(program).replace(constvars=list(constants), outvars=outputs, eqns=flat)
    is_bare = isinstance(program, core.Jaxpr) and not constants
    return jaxpr if is_bare else core.ClosedJaxpr(jaxpr, list(constants.values()))


def scan_operands(equation: Any, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """Splits a scan's inputs into its constants, its carry and the stacked arrays that it scans over."""
    turn = body(equation)
    stacked = sum(a.aval.shape != b.aval.shape for a, b in zip(equation.invars, turn.invars, strict=True))
    carried = sum(a.aval.shape == b.aval.shape for a, b in zip(equation.outvars, turn.outvars, strict=True))
    first, last = len(inputs) - stacked - carried, len(inputs) - stacked
    return inputs[:first], inputs[first:last], inputs[last:]


def unrolled(scan: Any, inputs: Sequence[Any], turn: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
    """Runs a scan as a Python loop, in which `turn` runs the body once."""
    constants, carry, stacks = scan_operands(scan, inputs)
    direction = -1 if scan.params["reverse"] else 1
    outputs = []
    for index in range(scan.params["length"])[::direction]:
        results = turn([*constants, *carry, *(stack[index] for stack in stacks)])
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])
    return [*carry, *map(jnp.stack, zip(*outputs[::direction], strict=True))]


def edited(program: Any, **changes: Any) -> Any:
    """A program with other inputs, equations or outputs."""
    jaxpr = unstable.bare(program).replace(**changes)
    return jaxpr if isinstance(program, core.Jaxpr) else program.replace(jaxpr=jaxpr)


def pruned(program: Any) -> Any:
    """Drops the equations whose results nothing reads, unless they have side effects."""
    needed, kept = set(variables(program.outvars)), []
    for equation in reversed(program.eqns):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(variables(equation.invars))
            kept.append(equation)
    return edited(program, eqns=kept[::-1])


def without_constants(program: Any) -> Any:
    """A bare jaxpr that takes the program's constants as its first arguments."""
    return unstable.bare(program).replace(constvars=[], invars=[*program.constvars, *program.invars])


def rewrite(program: Any, rule: Rule) -> Any:
    """Applies `rule` to every equation, at any depth."""

    def rewritten_equation(equation: Any) -> Any:
        replacement = rule(equation)
        call = replacement and as_call(equation, replacement)
        return call or with_inner_programs(equation, lambda inner: rewrite(inner, rule))

    return edited(program, eqns=list(map(rewritten_equation, program.eqns)))


def rewritten(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    """Wraps `function` so that each call traces it, applies `rule` to the program, and runs the result."""

    def call(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = unstable.evaluate(rewrite(program, rule), *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def with_inner_programs(equation: Any, change: Callable[[Any], Any]) -> Any:
    def changed(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(_is_program, value)):
            return tuple(map(changed, value))
        return change(value) if _is_program(value) else value

    return equation.replace(params={name: changed(value) for name, value in equation.params.items()})


def as_call(equation: Any, function: Callable[..., Any]) -> Any | None:
    """An equation that calls `function` in place of this one, or None if their types disagree."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in equation.invars)).eqns
    # Types can also carry a sharding, which the function may change.
    new, old = ([var.aval for var in (*each.invars, *each.outvars)] for each in (call, equation))
    return call.replace(invars=equation.invars, outvars=equation.outvars) if new == old else None


def named(name: str, function: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
    """Like `functools.partial`, with a name. Once it is jitted, its equation has `params["name"] == name`."""

    def call(*arguments: Any) -> Any:
        return function(*settings, *arguments)

    call.__name__ = name
    return call


def _is_program(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)
