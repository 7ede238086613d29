"""Traces a user's own goal function or threat, to find its mistakes before any work."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.conditions import Conditions, check_goal
from a3jax.core.errors import InputError, first_line
from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.core.threat import Threat
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import measure_goal
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.user_functions import NO_GRADIENT, GoalFunction


def with_traced_goal(conditions: Conditions, model: TracedModel, labels: np.ndarray) -> Conditions:
    """Traces any goal function for this model's output. Other goals are checked against its classes."""
    rule = conditions.rule
    if rule.function is None:
        check_goal(conditions.goal(labels), model.classes)
        return conditions
    function = GoalFunction.of(rule.function, model.output_layout, conditions.goal_labels).frozen()
    return dataclasses.replace(conditions, rule=dataclasses.replace(rule, function=function))


def refuse_flat_goal(goal: Goal, model: TracedModel, images: Images) -> None:
    """Refuses a goal such as max(score, 0), which has a gradient only where the attack has already won."""
    ids = images.spaced_ids(model.authority_size)
    values, _, has_slope = measure_goal(model.outputs(images[ids])[0], goal[ids])
    if (unmet := values <= 0).any() and not has_slope[unmet].any():
        raise InputError(NO_GRADIENT.format(name=goal.rule.function.name, where=" near the clean outputs"))


@outside_mesh()
def try_threat(threat: Threat, image_shape: tuple[int, ...]) -> None:
    """Traces a user's `length` and `project` on one image, and refuses an error or a wrong shape."""
    name, image = type(threat).__name__, jax.ShapeDtypeStruct(image_shape, np.float32)

    def both(threat: Threat, point: jax.Array, clean: jax.Array) -> tuple[jax.Array, jax.Array]:
        threat = threat.around(clean, None)
        return threat.length(point), threat.project(point, clean)

    try:
        length, projected = jax.eval_shape(both, threat, image, image)
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"{name}.length or {name}.project fails on one image, with {first_line(error)}\n"
            "They run under jit, where eps is a traced float, so use jax.numpy."
        ) from error
    if length.shape or projected.shape != image_shape or not jnp.issubdtype(projected.dtype, jnp.floating):
        raise InputError(
            f"{name}.length must return one number, and {name}.project floats shaped {image_shape}. They "
            f"return the shape {length.shape}, and {projected.dtype} shaped {projected.shape}."
        )
