"""Fits a goal to the model that it is for, and refuses one that could not lead a search."""

import dataclasses

import numpy as np

from a3jax.core.conditions import Conditions, check_goal
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import measure_goal
from a3jax.transforms.goals import NO_GRADIENT, GoalFunction


def fitted(conditions: Conditions, model: TracedModel, labels: np.ndarray) -> Conditions:
    """With any goal function traced for this model's output."""
    rule = conditions.rule
    if rule.function is None:
        check_goal(conditions.goal(labels), model.classes)
        return conditions
    function = GoalFunction.of(rule.function, model.output_layout, conditions.goal_labels).frozen()
    return dataclasses.replace(conditions, rule=dataclasses.replace(rule, function=function))


def refuse_flat(goal: Goal, model: TracedModel, images: Images) -> None:
    """A goal such as max(score, 0) has a gradient only where the attack has already won."""
    ids = np.linspace(0, len(images) - 1, model.authority_size).astype(int)
    values, _, has_slope = measure_goal(model.outputs(images[ids])[0], goal[ids])
    if (unmet := values <= 0).any() and not has_slope[unmet].any():
        raise InputError(NO_GRADIENT.format(name=goal.rule.function.name, where=" near the clean outputs"))
