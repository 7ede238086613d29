"""Turns any model that a user may pass, in JAX or in PyTorch, into a `Classifier`."""

import dataclasses
import sys
from typing import Any

from a3jax.core.classifier import Classifier, Model, as_classifier, is_torch_module
from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.outputs import Flattening, WholeOutput
from a3jax.pytorch import from_torch


def classifier_for(model: Model, image_shape: tuple[int, ...], whole_output: bool = False) -> Classifier:
    """Wraps a JAX or PyTorch model. A PyTorch model is given the images in the layout that they have.

    With `whole_output`, the classifier returns all of the model's output as a matrix, for a goal function.
    Once it has been traced, its `apply` has an `output_layout`.
    """
    if is_pytorch(model, image_shape):
        model = from_torch(WholeOutput(model) if whole_output else model, image_shape, channels_first=True)
    classifier = as_classifier(model)
    if not whole_output:
        return classifier
    original = classifier.original
    apply = original.for_goal_function() if original else Flattening(classifier.apply)
    return dataclasses.replace(classifier, apply=apply)


def refuse_encoder(model: Model) -> None:
    """Refuses a model that returns embeddings. Call it before reading a model's outputs as classes."""
    if getattr(model, "is_encoder", False):
        raise InputError(
            "The model is an encoder: it returns an embedding, whose coordinates are not classes. Give a "
            "goal function, which says how an attack must change the embedding. docs/encoders.md shows how."
        )


def is_pytorch(model: Any, image_shape: tuple[int, ...]) -> bool:
    """Whether it is a PyTorch module, or a function of tensors, such as a lambda around a module."""
    if is_torch_module(model):
        return True
    is_jax = isinstance(model, Classifier) or any(name.startswith("flax.") for name in ancestors_of(model))
    if is_jax or not (sys.modules.get("torch") and callable(model)):
        return False
    from a3jax.pytorch.conversion import takes_tensors

    return takes_tensors(model, image_shape)
