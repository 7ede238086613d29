"""Reads the arguments of `perturb` and `pgd`. It refuses what `evaluate` does, unless a value is traced."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.bounds import Bounds, check_bounds_shape, read_bounds, rounding_of
from a3jax.core.conditions import read_mask, read_rows, read_targets
from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch
from a3jax.core.goal import Goal, Rule
from a3jax.core.images import Images, as_array, pixel_divisor, read_labels
from a3jax.core.losses import refuse_loss_beside_goal
from a3jax.core.outputs import as_tree
from a3jax.core.threat import NormChoice, Threat, make_threat, norm_named

_ROUNDING = 1e-3  # a pixel this near to the bounds was meant to lie within them


class PureInputs(NamedTuple):
    clean: jax.Array
    goal: Goal  # its label is None if a loss function's labels are not plainly classes
    threat: Threat
    mask: Any
    key: jax.Array
    # Only `pgd` has these.
    start: Any = None
    step_size: Any = None


def read_inputs(
    images: Any,
    labels: Any,
    key: Any,
    norm: NormChoice,
    eps: Any,
    bounds: Any,
    mask: Any,
    targets: Any,
    rule: Rule,
    own_loss: bool,
) -> PureInputs:
    """Checks and converts the arguments. With `own_loss` or a goal function, labels may be any arrays."""
    refuse_loss_beside_goal(rule, own_loss)
    bounds = read_bounds(bounds)
    clean = _read_images(without_torch(images), bounds)
    count, given = len(clean), None
    if rule.function is not None:
        label, given = np.zeros(count, np.int32), read_rows(as_tree(labels), count)
    elif own_loss and labels is not None:
        given = read_rows(labels, count)
        label = _classes_in(given, count)
    else:
        label = _read_classes(labels, count, "label")
    if targets is not None:
        known = label if isinstance(label, np.ndarray) else None
        seen = _can_be_seen(targets)
        targets = read_targets(targets, known, count) if seen else _read_classes(targets, count, "target")
    threat = _read_threat(norm, without_torch(eps), bounds, count)
    # A goal function is added later, once the model's output is known. It may be a new lambda at each call.
    goal = Goal(label, targets, given, dataclasses.replace(rule, function=None))
    return PureInputs(clean, goal, threat, read_mask(mask, clean.shape), _read_key(key))


def _can_be_seen(values: Any) -> bool:
    return not isinstance(values, jax.core.Tracer) and getattr(values, "is_fully_addressable", True)


def _read_images(images: Any, bounds: Bounds | None) -> jax.Array:
    checkable = all(map(_can_be_seen, bounds or ()))
    if _can_be_seen(images) and checkable:
        Images(images, bounds)
    images = jnp.asarray(images)
    if images.ndim < 2 or not images.size:
        raise InputError(f"The images are shaped {images.shape}. Pass a batch of one or more.")
    check_bounds_shape(bounds, images.shape[1:])
    if images.dtype == np.uint8 and not checkable:
        raise InputError("With traced bounds the scale of uint8 images is unknown. Pass them as floats.")
    return images.astype(jnp.float32) / pixel_divisor(images.dtype, bounds if checkable else None)


def _read_classes(labels: Any, count: int, noun: str) -> Any:
    if _can_be_seen(labels):
        return read_labels(labels, count, noun)
    if labels.shape[:1] != (count,) or labels.ndim > 2:
        raise InputError(f"Pass one {noun} for each of {count} images, not an array shaped {labels.shape}.")
    return (labels.reshape(count) if labels.size == count else labels.argmax(axis=1)).astype(jnp.int32)


def _classes_in(labels: Any, count: int) -> Any:
    """The labels as classes if they are one integer or boolean for each image, and otherwise None."""
    is_classes = getattr(labels, "size", None) == count and labels.dtype.kind in "biu"
    return _read_classes(labels, count, "label") if is_classes else None


def _read_threat(norm: NormChoice, eps: Any, bounds: Bounds | None, count: int) -> Threat:
    if _can_be_seen(eps) and not np.ndim(eps):
        return make_threat(norm, eps, bounds)
    radii = as_array(eps, "radii in eps") if _can_be_seen(eps) else eps
    if radii.shape not in ((), (count,)):
        raise InputError(
            f"eps must be one number, or one for each of {count} images, not shaped {radii.shape}."
        )
    if _can_be_seen(eps):
        for extreme in (radii.min(), radii.max()):
            make_threat(norm, extreme.item(), bounds)
    return norm_named(norm)(jnp.asarray(radii, jnp.float32), bounds)


def _read_key(key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and not shape:
        return jax.random.key_data(key)[-2:]
    if dtype != np.uint32 or shape not in ((2,), (4,)):
        raise InputError(f"key must be one JAX random key, such as jax.random.key(0), and is {key!r}.")
    return jnp.asarray(key)[-2:]


def widened(threat: Threat, clean: jax.Array) -> Bounds:
    """Each image's bounds, lifted for any pixel that lies outside them, as one can under `jit`."""
    excess = jnp.maximum(threat.low - clean, clean - threat.high)
    scale = 1 if threat.bounds is None else rounding_of(threat.low, threat.high, clean)
    outside = excess > _ROUNDING * scale
    low, high = jnp.minimum(threat.low, clean), jnp.maximum(threat.high, clean)
    return Bounds(jnp.where(outside, -math.inf, low), jnp.where(outside, math.inf, high), threat.span)
