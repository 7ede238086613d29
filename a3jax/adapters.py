"""Turns any model that a user may pass, in JAX or in PyTorch, into a `Classifier`."""

import sys
from typing import Any

from a3jax.core.classifier import Classifier, Model, as_classifier, is_torch_module
from a3jax.core.foreign import ancestors_of
from a3jax.pytorch import from_torch


def classifier_for(model: Model, image_shape: tuple[int, ...]) -> Classifier:
    """A PyTorch model is given the images as they are."""
    if is_pytorch(model, image_shape):
        return from_torch(model, image_shape, channels_first=True)
    return as_classifier(model)


def is_pytorch(model: Any, image_shape: tuple[int, ...]) -> bool:
    """Whether it is a module, or a function of tensors, such as a lambda around a module."""
    if is_torch_module(model):
        return True
    is_jax = isinstance(model, Classifier) or any(name.startswith("flax.") for name in ancestors_of(model))
    if is_jax or not (sys.modules.get("torch") and callable(model)):
        return False
    from a3jax.pytorch.conversion import takes_tensors

    return takes_tensors(model, image_shape)
