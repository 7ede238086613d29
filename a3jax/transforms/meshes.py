"""Frees a model from the mesh of a sharded training job. An evaluation gives each device the whole model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from a3jax.transforms import jaxprs

_PLACEMENTS = {"sharding_constraint", "reshard"}
_SHARDING_PARAMETERS = {"sharding", "out_sharding"}


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Leaves the caller's `jax.set_mesh`. It is also a decorator."""
    with jax.set_mesh(None):
        yield


def for_one_device(trace: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Calls `trace`, and returns its jaxpr without any mesh, and the constants, which that takes first."""
    try:
        with outside_mesh():
            closed = trace()
        tied = not all(jax.typeof(array).sharding.mesh.empty for array in closed.consts)
    except (ValueError, RuntimeError):
        if jax.sharding.get_abstract_mesh().empty:
            raise
        closed, tied = trace(), True  # the model names the axes of the caller's mesh
    jaxpr = jaxprs.without_constants(closed)
    with outside_mesh():
        return (without_placements(jaxpr) if tied else jaxpr), list(closed.consts)


def without_placements(jaxpr: Any) -> Any:
    """Frees a jaxpr that has no constants from its mesh. Unlike `for_one_device`, it works within a trace."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jaxprs.without_constants(_retraced(jaxpr))


def _retraced(program: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_run, program))(*jaxprs.input_types(program))


def _run(program: Any, *inputs: Any) -> list[Any]:
    return jaxprs.interpret(program, inputs, _without_placement, opens=None)


def _without_placement(equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    if equation.primitive.name in _PLACEMENTS:
        return inputs
    if jaxprs.is_users_rule(equation):
        return jaxprs.apply(equation, inputs)
    if equation.primitive.name in jaxprs.CALLS | jaxprs.DERIVATIVE_RULES:
        # The call keeps its name, which `sigmoids.has_one_output` looks for.
        call = jaxprs.named(equation.params.get("name", "call"), _run, jaxprs.body(equation))
        return jax.jit(call)(*inputs)
    params = jaxprs.with_inner_programs(equation, _retraced).params
    results = equation.primitive.bind(*inputs, **params | dict.fromkeys(_SHARDING_PARAMETERS & params.keys()))
    return results if equation.primitive.multiple_results else [results]
