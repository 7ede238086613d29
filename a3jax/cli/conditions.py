"""The flags for bounds, a mask, the goal and a surrogate model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from absl import flags

from a3jax.cli import options, sources, subjects
from a3jax.cli.command import Flag
from a3jax.core.bounds import read_bounds
from a3jax.core.errors import InputError
from a3jax.core.goal import GoalChoice, Rule
from a3jax.data.arrays import map_npy
from a3jax.data.paths import local_path
from a3jax.data.text import parse_fraction

_HELP = {
    "bounds": "The inputs' range, as in -1,1 or -inf,inf, or an .npy file of [low, high]. By default 0,1.",
    "mask": "An .npy file of booleans that broadcast to the images. Only these pixels may change.",
    "targets": "An .npy file with a class for each image. An image is broken only if it is given that.",
    "goal": "top-5, or a function goal(output, label) that is positive at a break, as in goals.py:drifted.",
    "goal_labels": "An .npy file with a row for each image, which a goal function gets as its label.",
    "surrogate": "A model whose gradients lead the search, as in --surrogate='wrn-28-10 --checkpoint=a.pt'.",
}
FLAGS: dict[str, Flag] = {name: (flags.DEFINE_string, None, text) for name, text in _HELP.items()}
FLAGS["reject_class"] = (flags.DEFINE_integer, None, "The class that means rejected, which is no break.")


def read(values: flags.FlagValues) -> dict[str, Any]:
    """The arguments that need no model, so that they are refused before any is loaded."""
    given: dict[str, Any] = {
        name: _array(name, values[name].value) for name in ("mask", "targets") if values[name].value
    }
    given |= {"goal": sources.load_goal(values.goal), "reject_class": values.reject_class}
    Rule.read(given["goal"], values.reject_class, "targets" in given)
    text = values.bounds or "0,1"
    return given | {
        "bounds": read_bounds(_array("bounds", text) if text.lower().endswith(".npy") else _pair(text))
    }


def reads_whole_output(goal: GoalChoice) -> bool:
    return Rule.read(goal, None, False).function is not None


def goal_labels(values: flags.FlagValues, whole_output: bool) -> np.ndarray | None:
    if values.goal_labels and not whole_output:
        raise InputError("--goal_labels is for a goal function. Add --goal=FILE.py:function.")
    return _array("goal_labels", values.goal_labels) if values.goal_labels else None


def surrogate(values: flags.FlagValues, whole_output: bool) -> Callable[[tuple[int, ...]], Any]:
    """A function from one image's shape to the surrogate model, or to None."""
    if not values.surrogate:
        return lambda _: None
    try:
        source = sources.pick(subjects.own_settings(values.surrogate), (*options.MODEL, "dataset"))
        sources.check_model(source)
    except InputError as error:
        raise InputError(f"In --surrogate, which names a model as --model does: {error}") from error
    return lambda image_shape: sources.load_model(source, image_shape, whole_output)


def _pair(text: str) -> tuple[float, float]:
    try:
        low, high = map(parse_fraction, text.split(","))
    except ValueError as error:
        raise InputError(f"--bounds={text} must be two numbers, as in -1,1, or an .npy file.") from error
    return low, high


def _array(flag: str, path: str) -> np.ndarray:
    try:
        return map_npy(local_path(path))
    except InputError as error:
        raise InputError(f"In --{flag}: {error}") from error
