"""Decides whether a binary model's one output is a logit or a probability."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.bounds import limits
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.images import Images
from a3jax.engine.model import TracedModel
from a3jax.transforms.gradients import sigmoids

_SAMPLE, _EXTREME_IMAGES = 64, 16
_ROUNDING = 1e-5  # a mean of probabilities can lie this far outside [0, 1]

_SAY_WHICH = "Say which by returning two columns. For a logit, pass `{}`. For a probability, pass `{}`."
SAY_WHICH = _SAY_WHICH.format(
    "lambda x: model(x).reshape(-1, 1) * jnp.array([-0.5, 0.5])",
    "lambda x: model(x).reshape(-1, 1) * jnp.array([-1, 1]) + jnp.array([1, 0])",
)
_SAY_WHICH_IN_TORCH = _SAY_WHICH.format(
    "lambda x: torch.cat([-(z := model(x).reshape(-1, 1) / 2), z], 1)",
    "lambda x: torch.cat([1 - (p := model(x).reshape(-1, 1)), p], 1)",
)


def say_which(model: TracedModel) -> str:
    return _SAY_WHICH_IN_TORCH if model.original else SAY_WHICH


def with_two_classes(model: TracedModel, images: Images) -> TracedModel:
    """Traces a model again if its one output is a probability, since tracing takes that for a logit."""
    if not sigmoids.has_one_output(model.program.jaxpr):
        return model
    is_probability, evidence = _read_output(model, images)
    if is_probability:
        as_logit, pair = model, as_two_probabilities(model.classifier)
        model = TracedModel(pair, model.image_shape, model.seed, exact=not model.wants_stand_in)
        model.meter = as_logit.meter
    kind, threshold = ("probability", 0.5) if is_probability else ("logit", 0)
    model.add_note(
        f"The model returns one number for each image. It was read as the {kind} of class 1, because "
        f"{evidence}. So the model predicts class 1 above {threshold}, and otherwise class 0."
    )
    return model


def _read_output(model: TracedModel, images: Images) -> tuple[bool, str]:
    """Whether the output is a probability, and the evidence."""
    if sigmoids.output_is_sigmoid(model.program.jaxpr):
        return True, "it comes from a sigmoid"
    values = 2 * model.outputs(_probes(images))[..., 1]
    values = values[~np.isnan(values)]
    if not values.size:  # the clean pass refuses such a model, and says why
        return False, "it was NaN on every image tried"
    low, high = float(values.min()), float(values.max())
    fits_probability = low >= -_ROUNDING * high and high <= 1 + _ROUNDING
    is_unbounded = sigmoids.output_is_unbounded(model.program.jaxpr)
    if not fits_probability and low < 0 < high:
        return False, "it takes both signs"
    if not fits_probability and is_unbounded:
        return False, "it comes from a linear layer and leaves [0, 1]"
    # Read as a logit, it would give one class to every image, noise included.
    if fits_probability and not is_unbounded and low < 0.5 < high:
        return True, "it stays in [0, 1] even on noise, and lies on both sides of 0.5"
    raise InputError(
        "The model returns one number for each image, and it is unclear whether that is a logit, a "
        f"probability or something else: on test images and noise it ranges from {low:.3g} to {high:.3g}. "
        + say_which(model)
    )


def _probes(images: Images) -> np.ndarray:
    """Test images, and corners of the pixel range from black to white, which drive a logit far from 0."""
    rng = np.random.default_rng(0)
    corners = [rng.random(images.shape[1:]) < white for white in np.linspace(0, 1, _EXTREME_IMAGES)]
    sample, (low, high) = images[images.spaced_ids(min(len(images), _SAMPLE))], limits(images.bounds)
    low, high = np.where(np.isinf(low), sample.min(), low), np.where(np.isinf(high), sample.max(), high)
    return np.concatenate([sample, np.where(corners, high, low).astype(np.float32)])


def as_two_probabilities(classifier: Classifier) -> Classifier:
    """Makes a model whose one output is the probability p of class 1 return [1 - p, p]."""

    def apply(params: Any, images: jax.Array, *key: Any) -> jax.Array:
        probability = jnp.asarray(classifier.apply(params, images, *key), jnp.float32).reshape(len(images), 1)
        return jnp.concatenate([1 - probability, probability], axis=1)

    original = classifier.original
    return dataclasses.replace(classifier, apply=original.as_pair(apply) if original else apply)
