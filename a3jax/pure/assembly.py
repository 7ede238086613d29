"""Traces the models and builds the search for a batch, on one device or across a mesh."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.adapters import classifier_for
from a3jax.core import losses
from a3jax.core.classifier import Model
from a3jax.core.conditions import check_goal, check_surrogate
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, Rule
from a3jax.core.images import check_label_range
from a3jax.kernels import Task
from a3jax.pure.inputs import PureInputs, widened
from a3jax.pure.model import PureModel, Traced, trace
from a3jax.pure.search import PureSearch
from a3jax.transforms import meshes
from a3jax.transforms.speed.precision import Precision
from a3jax.transforms.user_functions import GoalFunction

T = TypeVar("T")


def trace_and_search(
    search: Callable[[PureSearch, PureInputs], T],
    goal_function: Callable[..., Any] | None,
    functions: Sequence[losses.LossFunction],
    draws: int,
    model: Model,
    surrogate: Model | None,
    inputs: PureInputs,
    precision: Precision,
) -> T:
    """Traces the models for the batch, and calls `search`. No gradient flows through the result.

    Args:
        search: Its result must have a row for each image.
        functions: The user's losses.
        draws: How many keys each pass averages over, if the model is randomised.
    """
    clean, key, whole_output = inputs.clean, inputs.key, goal_function is not None
    models = [each for each in (model, surrogate) if each is not None]
    classifiers: list[Any] = [classifier_for(each, clean.shape[1:], whole_output) for each in models]
    whole = [trace(classifier, clean, key, whole_output) for classifier in classifiers]
    if goal_function is None:
        classes = [jaxpr.outvars[0].aval.shape[1] for jaxpr, _ in whole]
        check_surrogate(classes[-1], classes[0])
        check_classes(inputs, classes[0])
    else:
        layout = classifiers[0].apply.output_layout
        check_surrogate(classifiers[-1].apply.output_layout, layout)
        given = jax.tree.map(jnp.asarray, inputs.goal.given)
        rule = Rule(function=GoalFunction.of(goal_function, layout, given))
        inputs = inputs._replace(goal=Goal(inputs.goal.label, None, given, rule))

    inputs = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, inputs)
    arrays = jax.tree.leaves((inputs, [weights for _, weights in whole]))
    array_meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    mesh = next((each for each in array_meshes if not each.empty), jax.sharding.get_abstract_mesh())

    def run_search(whole: list[Traced], inputs: PureInputs) -> T:
        def trace_for(points: jax.Array) -> list[Traced]:
            # Under `shard_map`, a jaxpr also records how its arguments vary among the devices.
            if len(points) == len(clean) and not mesh.manual_axes:
                return whole
            return [trace(classifier, points, inputs.key, whole_output) for classifier in classifiers]

        def takes_groups(size: int) -> bool:
            if set(mesh.axis_names) != set(mesh.manual_axes):  # images would travel between devices
                return False
            try:
                trace_for(inputs.clean[:size])
            except InputError:  # the model may close over an array with a row for each image
                return False
            return True

        pure = PureModel(trace_for, functions, mesh.empty, precision, draws, whole_output)
        return search(_search_of(pure, inputs, takes_groups), inputs)

    if not mesh.explicit_axes:
        return jax.lax.stop_gradient(run_search(whole, inputs))

    # Sorting and `vmap` would need every array's sharding spelled out, so the compiler chooses them.
    def placed_freely(weights: list[Any], inputs: PureInputs) -> T:
        programs = (meshes.without_placements(jaxpr) for jaxpr, _ in whole)
        return run_search(list(zip(programs, weights, strict=True)), inputs)

    by_rows = jax.NamedSharding(mesh, jax.P(*jax.typeof(clean).sharding.spec[:1]))
    freed = jax.sharding.auto_axes(placed_freely, axes=mesh.explicit_axes, out_sharding=by_rows)
    return jax.lax.stop_gradient(freed([weights for _, weights in whole], inputs))


def check_classes(inputs: PureInputs, classes: int) -> None:
    if isinstance(inputs.goal.label, np.ndarray):
        check_label_range(inputs.goal.label, classes)
    check_goal(inputs.goal, classes)


def _search_of(model: PureModel, inputs: PureInputs, takes_groups: Callable[[int], bool]) -> PureSearch:
    clean, goal, threat, mask, key, *_ = inputs
    logits = model.logits(clean, key)
    logits = logits[:, : goal.rule.classes(logits.shape[1])]
    label, has_classes = _classes_behind(goal.given, logits) if goal.label is None else (goal.label, True)
    label, target = jax.tree.map(lambda array: jnp.asarray(array, jnp.int32), (label, goal.target))
    goal = Goal(label, target, jax.tree.map(jnp.asarray, goal.given), goal.rule)
    # Until a pass ranks the wrong classes, any class will do for them.
    rivals = jnp.repeat((label if target is None else target)[:, None], logits.shape[1] - 1, axis=1)
    task = Task.of(clean, goal, rivals, None if mask is None else jnp.broadcast_to(mask, clean.shape))
    threat = type(threat)(jnp.asarray(threat.eps, jnp.float32), widened(threat, clean))
    falses = (jnp.zeros_like(array, bool, ()) for array in jax.tree.leaves((task, threat, key, logits)))
    varies = functools.reduce(jnp.logical_or, falses)
    can_break = has_classes | (target is not None)
    # Keys that differ in one bit, as jax.random.key(0) and key(1) do, must not meet in a kernel's draws.
    key = key * np.uint32(0x9E3779B1)
    return PureSearch(model, task, threat, jnp.arange(len(clean)), key, can_break, varies, takes_groups)


def _classes_behind(given: Any, logits: jax.Array) -> tuple[jax.Array, Any]:
    """The classes that a loss function's labels stand for, and whether the labels really are classes.

    Scores, such as clean logits, stand for their largest entry, and anything else for the clean prediction.
    """
    if getattr(given, "shape", None) == logits.shape:
        return jnp.argmax(given, axis=1), jnp.all((given == 0) | (given == 1))
    if getattr(given, "size", None) != len(logits):
        return logits.argmax(axis=1), False
    numbers = jnp.ravel(given)
    are_whole = jnp.all((numbers == jnp.round(numbers)) & (numbers >= 0) & (numbers < logits.shape[1]))
    return jnp.where(are_whole, numbers, logits.argmax(axis=1)), are_whole
