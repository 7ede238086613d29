"""How an evaluation departs from the standard one: other bounds, a mask, or targets."""

import dataclasses
import hashlib
import itertools
from typing import Any, Self

import jax
import numpy as np

from a3jax.core.bounds import Bounds, check_broadcast
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import as_array, has_channels_first, read_labels


@dataclasses.dataclass(frozen=True, eq=False)
class Conditions:
    """Each is None in a standard evaluation. The mask has as many axes as the images, some of length 1."""

    bounds: Bounds | None = None
    mask: np.ndarray | None = None
    targets: np.ndarray | None = None

    def of(self, ids: np.ndarray | slice) -> Self:
        """For some of the images."""
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[ids]
        return dataclasses.replace(
            self, mask=mask, targets=None if self.targets is None else self.targets[ids]
        )

    def goal(self, labels: Any) -> Goal:
        return Goal(labels, self.targets)

    def masks(self, ids: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray | None:
        """A whole mask for each of these images."""
        mask = self.of(ids).mask
        return None if mask is None else np.broadcast_to(mask, (len(ids), *image_shape))

    def digests(self, image_shape: tuple[int, ...] = ()) -> dict[str, str]:
        """A hash of each condition that is set. Given the images' shape, their layout doesn't change it."""
        bounds: Any = self.bounds and self.bounds[:2]
        mask = self.mask
        if has_channels_first(image_shape):
            bounds = bounds and tuple(_with_channels_last(side, len(image_shape)) for side in bounds)
            mask = None if mask is None else np.moveaxis(mask, 1, -1)
        parts = {"bounds": bounds, "mask": mask, "targets": self.targets}
        return {name: _digest(part) for name, part in parts.items() if part is not None}


def read_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    """Booleans with as many axes as the images, or a refusal. A traced mask's values can't be checked."""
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


def check_target_range(targets: Any, classes: int) -> None:
    if isinstance(targets, np.ndarray) and targets.max() >= classes:
        raise InputError(
            f"The target at index {targets.argmax()} is {targets.max()}, but the model's classes are "
            f"numbered 0 to {classes - 1}."
        )


def _with_channels_last(bound: np.ndarray, axes: int) -> np.ndarray:
    """With as few axes as broadcasting needs, as one would write it for such images."""
    moved = np.moveaxis(bound.reshape((1,) * (axes - bound.ndim) + bound.shape), 0, -1)
    return moved.reshape(tuple(itertools.dropwhile(lambda size: size == 1, moved.shape)))


def _digest(arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
