"""Runs a traced function with its loops on the host, so that it can call PyTorch from within them.

Such a call is a *request*. A JAX callback would copy its arguments to the host and back. Here the equations
between two requests are compiled as one piece, and a request gets its arrays on their own device.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from a3jax.transforms import jaxprs, unstable

# Answers a request: takes its name and arguments, and returns its results.
Answer = Callable[..., Sequence[Any]]
# Runs a part of a program: takes an `Answer` and the inputs, and returns the outputs.
_Stage = Callable[[Answer, Sequence[Any]], Sequence[Any]]

_request = core.Primitive("a3jax_request")
_request.multiple_results = True
_request.def_abstract_eval(lambda *_, name, results: [jax.core.ShapedArray(*each) for each in results])


def request(name: Hashable, results: Sequence[jax.ShapeDtypeStruct], *arrays: jax.Array) -> Sequence[Any]:
    """Asks the host for arrays of the types `results`. Call it within a function that `staged` traces."""
    return _request.bind(*arrays, name=name, results=tuple((each.shape, each.dtype) for each in results))


def staged(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Traces `function` on the examples. The result is called as `call(answer, *arguments)`."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # XLA won't see a whole loop, so it can't drop the state that nothing reads.
    run = _program(unstable.without_dead_code(jaxprs.without_constants(program)))

    def call(answer: Answer, *arguments: Any) -> Any:
        results = run(answer, [*program.consts, *jax.tree.leaves(arguments)])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _program(program: Any) -> _Stage:
    """Makes a stage of a whole program, in which each stretch without a request is compiled as one."""
    stages: dict[Any, _Stage] = {}
    needed = set(jaxprs.variables(program.outvars))
    for asks, group in itertools.groupby(reversed(program.eqns), _asks):
        backwards = list(group)
        part = {e: _equation(e) for e in backwards} if asks else _compiled(program, backwards[::-1], needed)
        needed.update(var for equation in part for var in jaxprs.variables(equation.invars))
        stages |= part
    outline = jaxprs.edited(program, eqns=list(reversed(stages)))

    def run(answer: Answer, arguments: Sequence[Any]) -> list[Any]:
        return jaxprs.interpret(outline, arguments, lambda e, inputs: stages[e](answer, inputs), opens=None)

    return run


def _asks(equation: Any) -> bool:
    return any(each.primitive is _request for each in jaxprs.with_nested(equation))


def _compiled(program: Any, stretch: list[Any], needed: set[Any]) -> dict[Any, _Stage]:
    """One equation that stands for the whole stretch, and the stage that runs it under `jit`."""
    made = dict.fromkeys(var for equation in stretch for var in equation.outvars)
    read = dict.fromkeys(var for equation in stretch for var in jaxprs.variables(equation.invars))
    inputs, outputs = [var for var in read if var not in made], [var for var in made if var in needed]
    jaxpr = jaxprs.without_constants(program).replace(invars=inputs, outvars=outputs, eqns=stretch)
    function = jax.jit(functools.partial(unstable.evaluate, jaxpr))
    return {stretch[0].replace(invars=inputs, outvars=outputs): lambda _, arrays: function(*arrays)}


def _equation(equation: Any) -> _Stage:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is _request:
        return lambda answer, inputs: answer(params["name"], *inputs)
    if name == "while":
        return _while(params)
    bodies = list(map(_program, jaxprs.inner_programs(equation)))
    if name == "cond":
        return lambda answer, inputs: bodies[int(inputs[0])](answer, inputs[1:])
    if name == "scan":
        return lambda answer, inputs: jaxprs.unrolled(equation, inputs, functools.partial(bodies[0], answer))
    return bodies[0]


def _while(params: dict[str, Any]) -> _Stage:
    goes_on, body = _program(params["cond_jaxpr"]), _program(params["body_jaxpr"])
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(answer: Answer, inputs: Sequence[Any]) -> Sequence[Any]:
        carried = inputs[last:]
        while goes_on(answer, [*inputs[:first], *carried])[0]:
            carried = body(answer, [*inputs[first:last], *carried])
        return carried

    return run
