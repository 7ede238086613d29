"""How an evaluation departs from the standard one: other bounds, a mask, or another goal."""

import dataclasses
import hashlib
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.bounds import Bounds, check_broadcast
from a3jax.core.errors import InputError
from a3jax.core.goal import ANY_WRONG_CLASS, Goal, Rule
from a3jax.core.images import as_array, has_channels_first, read_labels
from a3jax.core.outputs import OutputLayout, as_tree

_MOST_CLASSES = 1 << 16  # a goal function's labels that go beyond this are not class numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Conditions:
    """The bounds, mask and goal of an evaluation. The defaults are those of a standard one.

    Attributes:
        mask: The pixels that may change. It has as many axes as the images, some of length 1.
        goal_labels: What a goal function gets for each image, as a tree of arrays.
    """

    bounds: Bounds | None = None
    mask: np.ndarray | None = None
    targets: np.ndarray | None = None
    rule: Rule = ANY_WRONG_CLASS
    goal_labels: Any = None

    def of(self, ids: np.ndarray | slice) -> Self:
        """The conditions of these images alone."""
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[ids]
        targets, goal_labels = jax.tree.map(lambda rows: rows[ids], (self.targets, self.goal_labels))
        return dataclasses.replace(self, mask=mask, targets=targets, goal_labels=goal_labels)

    def goal(self, labels: np.ndarray) -> Goal:
        own = labels if self.rule.function is None else np.zeros_like(labels)
        return Goal(own, self.targets, self.goal_labels, self.rule)

    def masks(self, ids: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray | None:
        """A whole mask for each of these images."""
        mask = self.of(ids).mask
        return None if mask is None else np.broadcast_to(mask, (len(ids), *image_shape))

    def digests(self, image_shape: tuple[int, ...] = ()) -> dict[str, str]:
        """A hash of each condition that is set. Given `image_shape`, it ignores where the channels lie."""
        bounds: Any = self.bounds and self.bounds[:2]
        mask = self.mask
        if has_channels_first(image_shape):
            bounds = bounds and tuple(_with_channels_last(side, len(image_shape)) for side in bounds)
            mask = None if mask is None else np.moveaxis(mask, 1, -1)
        parts = {"bounds": bounds, "mask": mask, "targets": self.targets, "goal_labels": self.goal_labels}
        return {name: _digest(part) for name, part in parts.items() if part is not None}


def read_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    """The mask as booleans with as many axes as the images. A traced mask's values can't be checked."""
    if mask is None:
        return None
    if not isinstance(mask, jax.core.Tracer):
        mask = as_array(mask, "mask's values")
        if mask.dtype != bool and (mask.dtype.kind not in "iuf" or not np.isin(mask, (0, 1)).all()):
            raise InputError("The mask must hold booleans, or 0 and 1. True marks a pixel that may change.")
    check_broadcast("The mask", mask.shape, shape, "the images'")
    return mask.astype(bool).reshape((1,) * (len(shape) - mask.ndim) + mask.shape)


def read_targets(targets: Any, labels: np.ndarray | None, count: int) -> np.ndarray | None:
    if targets is None:
        return None
    targets = read_labels(targets, count, "target")
    if labels is not None and (same := targets == labels).any():
        raise InputError(
            f"The target at index {same.argmax()} equals its label, {targets[same.argmax()]}, as do "
            f"{same.sum():,} in all. Give each image a wrong class, such as (labels + 1) % classes."
        )
    return targets


def read_rows(labels: Any, count: int) -> Any:
    """The labels of a user's goal or loss function: any tree of arrays with a row for each image."""

    def rows(values: Any) -> Any:
        array = values if isinstance(values, jax.Array) else as_array(values, "labels")
        if array.shape[:1] != (count,):
            raise InputError(
                f"The labels need a row for each of {count} images, and are shaped {array.shape}."
            )
        if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.floating):
            raise InputError(f"The labels are {array.dtype}. Pass real numbers or booleans.")
        return array

    return jax.tree.map(rows, labels, is_leaf=lambda node: isinstance(node, list))  # a list is one array


def read_goal_labels(labels: Any, count: int) -> tuple[np.ndarray, Any]:
    """Reads a goal function's labels.

    Returns class numbers for the report, which are all 0 if the labels are not classes, and the labels.
    """

    def narrowed(rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        narrow = rows.astype({"b": bool, "i": np.int32, "u": np.int32}.get(rows.dtype.kind, np.float32))
        if narrow.dtype == np.int32 and (narrow != rows).any():
            raise InputError("The labels hold whole numbers that don't fit in 32 bits. Renumber them.")
        return narrow

    rows = jax.tree.map(narrowed, read_rows(as_tree(labels), count))
    is_vector = isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype == np.int32
    are_classes = is_vector and 0 <= rows.min() <= rows.max() < _MOST_CLASSES
    return rows if are_classes else np.zeros(count, np.int32), rows


def check_goal(goal: Goal, classes: int) -> None:
    """Refuses a goal that doesn't fit a model with so many classes. Traced labels can't be checked."""
    numbering = f"the model's classes are numbered 0 to {classes - 1}"
    reject, top = goal.rule.reject_class, goal.rule.top_k
    if isinstance(goal.target, np.ndarray) and goal.target.max() >= classes:
        raise InputError(
            f"The target at index {goal.target.argmax()} is {goal.target.max()}, but {numbering}."
        )
    if top >= classes:
        raise InputError(f"The model has {classes} classes, so every label is always among its top {top}.")
    if reject is None:
        return
    if reject >= classes:
        raise InputError(
            f"reject_class is {reject}, but {numbering}. The model must return a logit for that class too."
        )
    for noun, given in (("label", goal.label), ("target", goal.target)):
        if isinstance(given, np.ndarray) and (same := given == reject).any():
            raise InputError(
                f"reject_class is {reject}, which is also the {noun} of {same.sum():,} images, from index "
                f"{same.argmax()}. The class that means \"rejected\" can't be any image's {noun}."
            )
    if classes < 3:
        raise InputError("Beside the reject class the model has only one, so no image could be broken.")


def check_surrogate(surrogates: int | OutputLayout, models: int | OutputLayout) -> None:
    """Refuses a surrogate whose number of classes, or layout of outputs, differs from the model's."""
    if surrogates != models and isinstance(models, int):
        raise InputError(f"The surrogate has {surrogates} classes, and the model {models}.")
    if surrogates != models:
        raise InputError("The surrogate returns other arrays than the model does.")


def _with_channels_last(bound: np.ndarray, axes: int) -> np.ndarray:
    """Moves a bound's channels last and drops its leading axes of length 1, as a user would write it."""
    moved = np.moveaxis(bound.reshape((1,) * (axes - bound.ndim) + bound.shape), 0, -1)
    return moved.reshape(tuple(itertools.dropwhile(lambda size: size == 1, moved.shape)))


def _digest(arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
