"""Runs a traced function with its loops on the host, so that it can ask another library in their midst.

A callback would copy its arguments to the host and back. Here the stretches between two requests are
compiled one by one, and a request gets the arrays where they lie.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from a3jax.transforms import jaxprs, unstable

# From a request's name and arguments to its results.
Answer = Callable[..., Sequence[Any]]
# From the function that answers, and some inputs, to some outputs.
_Stage = Callable[[Answer, Sequence[Any]], Sequence[Any]]

_request = core.Primitive("a3jax_request")
_request.multiple_results = True
_request.def_abstract_eval(lambda *_, name, results: [jax.core.ShapedArray(*each) for each in results])


def request(name: Hashable, results: Sequence[jax.ShapeDtypeStruct], *arrays: jax.Array) -> Sequence[Any]:
    """Within a function that `staged` traces: the arrays that the host will give for these."""
    return _request.bind(*arrays, name=name, results=tuple((each.shape, each.dtype) for each in results))


def staged(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`function`, for arguments like the examples. It takes an `Answer` before them."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # XLA won't see a whole loop, so it can't drop the state that a loop keeps and nothing reads.
    run = _program(unstable.without_dead_code(jaxprs.without_constants(program)))

    def call(answer: Answer, *arguments: Any) -> Any:
        results = run(answer, [*program.consts, *jax.tree.leaves(arguments)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _program(program: Any) -> _Stage:
    jaxpr = jaxprs.bare(program)
    constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    parts = [
        part
        for asks, group in itertools.groupby(jaxpr.eqns, _asks)
        for part in (([equation] for equation in group) if asks else [list(group)])
    ]
    steps, needed = [], set(_variables(jaxpr.outvars))
    for part in reversed(parts):
        made = [var for equation in part for var in equation.outvars]
        if _asks(part[0]):
            inputs, outputs, stage = part[0].invars, made, _equation(part[0])
        else:
            read, own = _variables([var for equation in part for var in equation.invars]), set(made)
            inputs, outputs = [var for var in read if var not in own], [var for var in made if var in needed]
            stage = _compiled(unstable.new_jaxpr(inputs, outputs, part, jaxpr.effects))
        steps.append((stage, inputs, outputs))
        needed.update(_variables(inputs))

    def run(answer: Answer, arguments: Sequence[Any]) -> list[Any]:
        values = constants | dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [var.val if isinstance(var, core.Literal) else values[var] for var in variables]

        for stage, inputs, outputs in reversed(steps):
            values.update(zip(outputs, stage(answer, read(inputs)), strict=True))
        return read(jaxpr.outvars)

    return run


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


def _asks(equation: Any) -> bool:
    within = (inner for program in jaxprs.inner_programs(equation) for inner in jaxprs.equations(program))
    return any(each.primitive is _request for each in (equation, *within))


def _compiled(jaxpr: Any) -> _Stage:
    function = jax.jit(functools.partial(unstable.evaluate, jaxpr))
    return lambda _, inputs: function(*inputs)


def _equation(equation: Any) -> _Stage:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is _request:
        return lambda answer, inputs: answer(params["name"], *inputs)
    if name == "while":
        return _while(params)
    bodies = list(map(_program, jaxprs.inner_programs(equation)))
    if name == "cond":
        return lambda answer, inputs: bodies[int(inputs[0])](answer, inputs[1:])
    return _scan(equation, bodies[0]) if name == "scan" else bodies[0]


def _while(params: dict[str, Any]) -> _Stage:
    goes_on, body = _program(params["cond_jaxpr"]), _program(params["body_jaxpr"])
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(answer: Answer, inputs: Sequence[Any]) -> Sequence[Any]:
        carried = inputs[last:]
        while goes_on(answer, [*inputs[:first], *carried])[0]:
            carried = body(answer, [*inputs[first:last], *carried])
        return carried

    return run


def _scan(equation: Any, body: _Stage) -> _Stage:
    # What is stacked has one more axis outside the loop than within it.
    inner = jaxprs.bare(jaxprs.inner_programs(equation)[0])
    last = sum(a.aval.shape == b.aval.shape for a, b in zip(equation.invars, inner.invars, strict=True))
    first = last - sum(
        a.aval.shape == b.aval.shape for a, b in zip(equation.outvars, inner.outvars, strict=True)
    )
    direction = -1 if equation.params["reverse"] else 1

    def run(answer: Answer, inputs: Sequence[Any]) -> Sequence[Any]:
        carried, results = inputs[first:last], []
        for turn in range(equation.params["length"])[::direction]:
            outputs = body(answer, [*inputs[:first], *carried, *(stack[turn] for stack in inputs[last:])])
            carried = outputs[: last - first]
            results.append(outputs[last - first :])
        return [*carried, *map(jnp.stack, zip(*results[::direction], strict=True))]

    return run
