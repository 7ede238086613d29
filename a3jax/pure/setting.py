"""Puts a model and a batch together, wherever they are placed, and hands them to a search."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.adapters import classifier_for
from a3jax.core import losses
from a3jax.core.bounds import Bounds
from a3jax.core.classifier import Model
from a3jax.core.conditions import check_goal
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, Rule
from a3jax.core.images import check_label_range
from a3jax.core.threat import TOLERANCE, Threat
from a3jax.engine.devices import Devices
from a3jax.kernels import Query, Task
from a3jax.kernels.observation import Observation
from a3jax.pure.inputs import Inputs, widened
from a3jax.pure.model import PureModel, Traced, trace
from a3jax.pure.restarts import Given, PureSearch
from a3jax.transforms import meshes
from a3jax.transforms.goals import GoalFunction
from a3jax.transforms.precision import Precision

T = TypeVar("T")
# It must return arrays with a row for each image.
Search = Callable[[PureSearch, PureModel, Inputs], T]

# About the most by which each precision moves a margin, as a share of the largest logit.
_DOUBT = {Precision.BFLOAT16: 0.02, Precision.TF32: 0.003, Precision.FLOAT32: 0}


def fastest_precision(precision: str, allows_bfloat16: bool) -> Precision:
    return Devices.local().platform.allowed(precision, allows_bfloat16)[0]


def run(
    search: Search[T],
    model: Model,
    surrogate: Model | None,
    inputs: Inputs,
    goal_function: Callable[..., Any] | None,
    functions: Sequence[losses.LossFunction],
    precision: Precision,
    draws: int = 1,
) -> T:
    """`search`'s result, as a constant for differentiation."""
    clean, key, whole_output = inputs.clean, inputs.key[-2:], goal_function is not None
    models = [each for each in (model, surrogate) if each is not None]
    classifiers: list[Any] = [classifier_for(each, clean.shape[1:], whole_output) for each in models]
    whole = [trace(classifier, clean, key, whole_output) for classifier in classifiers]
    if goal_function is None:
        classes, *others = (jaxpr.outvars[0].aval.shape[1] for jaxpr, _ in whole)
        if others not in ([], [classes]):
            raise InputError(f"The surrogate has {others[0]} classes, and the model {classes}.")
        check_classes(inputs, classes)
    else:
        layout, *others = (classifier.apply.output_layout for classifier in classifiers)
        if others not in ([], [layout]):
            raise InputError("The surrogate returns other arrays than the model does.")
        given = jax.tree.map(jnp.asarray, inputs.goal.given)
        rule = Rule(function=GoalFunction.of(goal_function, layout, given))
        inputs = inputs._replace(goal=Goal(inputs.goal.label, None, given, rule))

    inputs = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, inputs)
    arrays = jax.tree.leaves((inputs, [weights for _, weights in whole]))
    placed = [mesh for array in arrays if not (mesh := jax.typeof(array).sharding.mesh).empty]
    mesh = next(iter(placed), jax.sharding.get_abstract_mesh())

    def within(whole: list[Traced], inputs: Inputs) -> T:
        def trace_for(points: jax.Array) -> list[Traced]:
            if len(points) == len(clean) and not mesh.manual_axes:
                return whole
            return [trace(classifier, points, inputs.key[-2:], whole_output) for classifier in classifiers]

        def takes_groups(size: int) -> bool:
            if set(mesh.axis_names) != set(mesh.manual_axes):  # images would travel between devices
                return False
            try:
                trace_for(inputs.clean[:size])
            except InputError:  # the model may close over an array with a row for each image
                return False
            return True

        pure = PureModel(trace_for, functions, mesh.empty, precision, draws, whole_output)
        return search(_batch(pure, inputs, functions, takes_groups, _DOUBT[precision]), pure, inputs)

    if not mesh.explicit_axes:
        return jax.lax.stop_gradient(within(whole, inputs))

    # Sorting and `vmap` would need every array's sharding spelled out, so the compiler chooses them.
    def placed_freely(weights: list[Any], inputs: Inputs) -> T:
        programs = (meshes.without_placements(jaxpr) for jaxpr, _ in whole)
        return within(list(zip(programs, weights, strict=True)), inputs)

    by_rows = jax.NamedSharding(mesh, jax.P(*jax.typeof(clean).sharding.spec[:1]))
    freed = jax.sharding.auto_axes(placed_freely, axes=mesh.explicit_axes, out_sharding=by_rows)
    return jax.lax.stop_gradient(freed([weights for _, weights in whole], inputs))


def check_classes(inputs: Inputs, classes: int) -> None:
    if isinstance(inputs.goal.label, np.ndarray):
        check_label_range(inputs.goal.label, classes)
    check_goal(inputs.goal, classes)


def rounded_inwards(batch: PureSearch, points: jax.Array) -> jax.Array:
    """Around 255, a pixel plus eps can round a hundred times as far outside the ball as it does in [0, 1]."""

    def one(threat: Threat, point: jax.Array, clean: jax.Array) -> jax.Array:
        outside = threat.length(point - clean) > threat.eps + TOLERANCE
        return jnp.where(outside, jnp.nextafter(point, clean), point)

    return batch.for_each_image(one, points, batch.given.task.clean)


def _batch(
    model: PureModel,
    inputs: Inputs,
    functions: Sequence[losses.LossFunction],
    takes_groups: Callable[[int], bool],
    doubt: float,
) -> PureSearch:
    clean, goal, threat, mask, key, _ = inputs
    logits = model.logits(clean, key[-2:])
    logits = logits[:, : goal.rule.classes(logits.shape[1])]
    has_classes: Any = True
    if goal.label is None:
        label, has_classes = _classes_behind(goal.given, logits)
        goal = dataclasses.replace(goal, label=label)
    label, target = jax.tree.map(lambda array: jnp.asarray(array, jnp.int32), (goal.label, goal.target))
    goal = Goal(label, target, jax.tree.map(jnp.asarray, goal.given), goal.rule)

    def observe(query: Query, goal: Goal, key: jax.Array, gradient: bool, smooth: bool) -> Observation:
        seen = model.observe(query, goal, key, gradient, smooth)
        if doubt:  # later restarts skip a broken image, so it has to be broken in float32 too
            is_sure = seen.margin > doubt * jnp.abs(seen.logits.max(axis=1))
            seen = seen._replace(misclassified=seen.misclassified * is_sure)
        if functions:  # the worst point is then the one with the highest loss
            seen = seen._replace(margin=jax.vmap(losses.own_loss(functions[0]))(seen.logits, goal)[0])
        return seen._replace(misclassified=seen.misclassified * (has_classes | (target is not None)))

    # Until a pass ranks the wrong classes, any class will do for them.
    rivals = jnp.broadcast_to(
        (label if target is None else target)[:, None], (len(clean), logits.shape[1] - 1)
    )
    mask = None if mask is None else jnp.broadcast_to(mask, clean.shape)
    axes = type(threat)(0 if jnp.ndim(threat.eps) else None, Bounds(0, 0, None))
    threat = type(threat)(jnp.asarray(threat.eps, jnp.float32), widened(threat, clean))
    rows = Given(Task.of(clean, goal, rivals, mask), threat)
    return PureSearch(observe, rows, axes, key, functions, takes_groups, logits)


def _classes_behind(given: Any, logits: jax.Array) -> tuple[jax.Array, Any]:
    """The classes that a loss function's labels stand for, and whether they are classes in earnest.

    Scores, such as clean logits, stand for their largest entry, and anything else for the clean prediction.
    """
    if getattr(given, "shape", None) == logits.shape:
        return jnp.argmax(given, axis=1), jnp.all((given == 0) | (given == 1))
    if getattr(given, "size", None) != len(logits):
        return logits.argmax(axis=1), False
    numbers = jnp.ravel(given)
    are_whole = jnp.all((numbers == jnp.round(numbers)) & (numbers >= 0) & (numbers < logits.shape[1]))
    return jnp.where(are_whole, numbers, logits.argmax(axis=1)), are_whole
