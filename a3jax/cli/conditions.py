"""The flags for bounds, a mask, the goal and a surrogate model."""

from typing import Any

import numpy as np

from a3jax.cli import options, sources, subjects
from a3jax.cli.command import Values, integer, text
from a3jax.core.bounds import read_bounds
from a3jax.core.errors import InputError, adding
from a3jax.core.goal import Rule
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
FLAGS = {name: text(description) for name, description in _HELP.items()}
FLAGS["reject_class"] = integer("The class that means rejected, which is no break.")


def read(values: Values) -> tuple[dict[str, Any], bool]:
    """Reads all these flags but --surrogate as `evaluate`'s arguments, and says if the goal is a function."""
    arrays = [name for name in ("mask", "targets", "goal_labels") if getattr(values, name, None)]
    given: dict[str, Any] = {name: _array(name, values[name].value) for name in arrays}
    given |= {"goal": sources.load_goal(values.goal), "reject_class": values.reject_class}
    has_function = Rule.read(given["goal"], values.reject_class, "targets" in given).function is not None
    if "goal_labels" in given and not has_function:
        raise InputError("--goal_labels is for a goal function. Add --goal=FILE.py:function.")
    return given | {"bounds": read_bounds(_bounds(values.bounds or "0,1"))}, has_function


def surrogate_source(line: str) -> sources.Source:
    with adding("In --surrogate, which names a model as --model does: "):
        source = sources.pick(subjects.own_settings(line), (*options.MODEL, "dataset"))
        sources.check_model(source)
    return source


def _bounds(bounds: str) -> np.ndarray | tuple[float, float]:
    if bounds.lower().endswith(".npy"):
        return _array("bounds", bounds)
    try:
        low, high = map(parse_fraction, bounds.split(","))
    except ValueError as error:
        raise InputError(f"--bounds={bounds} must be two numbers, as in -1,1, or an .npy file.") from error
    return low, high


def _array(flag: str, path: str) -> np.ndarray:
    with adding(f"In --{flag}: "):
        return map_npy(local_path(path))
