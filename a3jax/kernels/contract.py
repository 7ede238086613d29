"""Calls a kernel's methods, and names the mistake if what it returns can't be used."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys, losses
from a3jax.core.errors import InputError, first_line
from a3jax.core.threat import Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task


class _KeyData(NamedTuple):
    """A random key in a kernel's state, as an array that can be stored and saved."""

    data: jax.Array


def check_kernel(kernel: object, threat: Threat, classes: int, attack: str) -> None:
    """Refuses a kernel for any mistake that shows without tracing it."""
    if not isinstance(kernel, Kernel):
        raise InputError(f"The attack {attack!r} has {kernel!r} where a kernel belongs, such as Pgd(10).")
    name = type(kernel).__name__
    if jax.tree_util.all_leaves([kernel]):
        raise InputError(f"The kernel {name} needs the decorator @a3jax.kernels.traced_fields.")
    for field in dataclasses.fields(kernel):  # type: ignore[arg-type]
        for value in jax.tree.leaves(getattr(kernel, field.name)):
            if field.name == "loss" or callable(value) or (isinstance(value, str) and value in losses.NAMES):
                losses.read_loss(value)
            elif not isinstance(value, numbers.Real | np.bool_ | np.ndarray | jax.Array):
                raise InputError(f"{name}.{field.name} must be a number, an array or a loss, not {value!r}.")
    passes = kernel.passes(classes)
    if not isinstance(passes, list | tuple) or not set(map(type, passes)) <= {bool, np.bool_}:
        raise InputError(f"{name}.passes must return a list of booleans, such as [True] * steps + [False].")
    if not passes and type(kernel).step is not Kernel.step:
        raise InputError(f"{name} has a step that would never be called. Say how often in {name}.passes.")
    if not kernel.suits(threat):
        raise InputError(
            f"The attack {attack!r} is not defined for {threat.name}, which {name}.norms doesn't name. "
            "Use 'a3-plus' or 'pgd', which take any norm."
        )


def checked_step(
    kernel: Kernel, threat: Threat, task: Task, query: Query, state: Any, reply: Reply, index: jax.Array
) -> tuple[Query, Any]:
    with_keys = jax.tree.map(lambda x: keys.fold(x.data) if _is_data(x) else x, state, is_leaf=_is_data)
    query, after = checked_call(kernel, "step", threat, task, query, with_keys, reply, index)
    structure: Any = jax.tree.structure(state)
    if structure != jax.tree.structure(after) or not jax.tree.all(jax.tree.map(_fits, after, state)):
        raise InputError(
            f"{type(kernel).__name__}.step returns the state {_types(after)}, and init gave {_types(state)}. "
            "They must agree, so start with zeros of the right shape and type, such as jnp.zeros_like(start)."
        )
    return query, after


def checked_call(kernel: Kernel, method: str, threat: Threat, task: Task, *others: Any) -> tuple[Query, Any]:
    """The result of `init` or `step`, with a point that the threat allows and a state that can be saved."""
    name = f"{type(kernel).__name__}.{method}"
    try:
        return _usable(name, kernel, threat, task, getattr(kernel, method)(threat, task, *others))
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        hint = ""
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError) or "Tracer" in str(error):
            hint = (
                "\nIts arguments and fields are traced, so use jax.numpy, and jnp.where in place of `if`. "
                "For the size of an array, write a class constant without an annotation."
            )
        raise InputError(f"{name} fails on one image, with {first_line(error)}{hint}") from error


def _usable(name: str, kernel: Kernel, threat: Threat, task: Task, result: Any) -> tuple[Query, Any]:
    if type(result) is not tuple or len(result) != 2 or not isinstance(result[0], Query):
        raise InputError(f"{name} must return (Query(point, objective), state). The state may be None.")
    query, state = result
    if not isinstance(query.objective, losses.Objective):
        raise InputError(f"The query of {name} needs an objective from task.aim(loss).")
    if jnp.shape(query.point) != task.clean.shape or not _is_float(query.point):
        raise InputError(f"{name} gives the point {_types(query.point)}, for an image {_types(task.clean)}.")
    if not kernel.projects:
        inside = threat.clip(query.point)
        query = query._replace(point=inside if kernel.leaves_ball else threat.project(inside, task.clean))
    return query, jax.tree.map(lambda x: _KeyData(jax.random.key_data(x)) if _is_key(x) else x, state)


def _fits(new: Any, old: jax.Array) -> bool:
    return jnp.shape(new) == old.shape and (_is_float(old) or not _is_float(new))


def _is_data(node: Any) -> bool:
    return isinstance(node, _KeyData)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value), jnp.floating))


def _types(tree: Any) -> str:
    return str(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)).replace("'", "")
