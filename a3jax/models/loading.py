"""An architecture and a checkpoint, joined into a classifier."""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from a3jax.convert import load_weights, read_checkpoint
from a3jax.convert.state_dicts import UnknownKey
from a3jax.convert.weights import tensor_names
from a3jax.core.errors import InputError, adding
from a3jax.models import prefixes
from a3jax.models.architectures import Architecture, find_architecture
from a3jax.models.layers import Layer, identity
from a3jax.models.layouts import AS_NAMED, Tensors
from a3jax.models.normalisation import NORMALISATIONS, Normalisation, checked

_USUAL_CLASSES, _MAX_CLASSES = 10, 1_000_000


class ImageModel(nnx.Module):
    """A network with its normalisation in front. It maps NHWC floats in [0, 1] to logits."""

    def __init__(self, network: Layer, input_shape: tuple[int, ...], normalisation: Layer = identity) -> None:
        self.network = network
        self.input_shape = input_shape
        self.normalisation = normalisation
        self.a3jax_notes: tuple[str, ...] = ()  # what loading had to assume, which a report repeats

    def __call__(self, images: jax.Array) -> jax.Array:
        images = jnp.asarray(images)
        # Flax would run on bytes, and a network that ends in an average on any image size.
        if images.shape[1:] != self.input_shape or not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(
                f"This model takes floats in [0, 1] shaped (N, {', '.join(map(str, self.input_shape))}), "
                f"not {images.dtype} shaped {images.shape}. Check the data set and its layout."
            )
        return self.network(self.normalisation(images))


def load_checkpoint(architecture: str, path: str | os.PathLike[str], *, key: str | None = None) -> ImageModel:
    """Loads a checkpoint as a Flax model in inference mode, which maps NHWC floats in [0, 1] to logits.

    Args:
        architecture: A network, with its normalisation and image side if need be: "wrn-28-10+cifar10@64".
        path: A PyTorch or safetensors checkpoint with exactly that network's tensors.
        key: Which weights to take from a file that has several sets: a key in the file such as "ema", a
            prefix of the tensors' names such as "model_ema.", or both as in "state_dict/model_ema.".

    Raises:
        InputError: The name is unknown, the file can't be read, or its tensors don't fit.
    """
    return load_with_tensors(architecture, path, key)[0]


def load_with_tensors(name: str, path: str | os.PathLike[str], key: str | None) -> tuple[ImageModel, Tensors]:
    """Does the work of `load_checkpoint`, and also returns the tensors that the model was made from."""
    architecture = find_architecture(name)
    saved, place, prefix = _read(path, key)
    try:
        tensors = architecture.layout.tidy(saved)
        if prefix in (None, "."):
            return assemble(architecture, tensors, name, path), tensors
        refusal = InputError(f"The checkpoint {path} has no weights for {name} under the key {key!r}.")
    except InputError as error:
        refusal = error
    needed = tensor_names(partial(architecture.build, classes=_USUAL_CLASSES))
    fitting = prefixes.fitting_prefixes(saved, needed, architecture.layout)
    if not fitting or (fitting == [""] and prefix in (None, ".")):
        raise refusal
    with adding(f"Can't read the checkpoint {path}: "):
        chosen, notes = prefixes.select(saved, fitting, place, prefix)
    tensors = architecture.layout.tidy(chosen)
    model = assemble(architecture, tensors, name, path)
    for note in notes:
        _note(model, note)
    return model, tensors


def _read(path: str | os.PathLike[str], key: str | None) -> tuple[Tensors, str | None, str | None]:
    """Reads a state dict. Also splits `key` into its path in the file and a prefix of the tensors' names."""
    try:
        return read_checkpoint(path, key=key), key, "." if key == "." else None
    except UnknownKey as unknown:
        place, _, prefix = str(key).rpartition("/")
        with contextlib.suppress(InputError):
            saved = read_checkpoint(path, key=place or None)
            if prefix == "." or any(name.startswith(f"{prefix.removesuffix('.')}.") for name in saved):
                return saved, place or None, prefix
        raise unknown


def assemble(
    architecture: Architecture,
    tensors: Tensors,
    name: str,
    path: str | os.PathLike[str],
    classes: int | None = None,
    pass_over: Callable[[list[str]], None] | None = None,
) -> ImageModel:
    """Builds a model from the tensors that `Layout.tidy` returned.

    `name` and `path` are for messages. `classes` defaults to the size of the last layer in `tensors`, and
    `pass_over` is as in `load_weights`.
    """
    layout, normalisation, weights = architecture.layout, architecture.normalisation, dict(tensors)
    head = weights.get(layout.saved_name(layout.head))
    rows = len(head) if head is not None and head.ndim else 0
    classes = classes or (rows if 0 < rows <= _MAX_CLASSES else _USUAL_CLASSES)
    yields_to_the_file = isinstance(normalisation, Normalisation | None) or layout is AS_NAMED
    if {"mu", "sigma"} <= set(weights) and yields_to_the_file:
        mean, std = (weights.pop(part).real.astype(float).ravel().tolist() for part in ("mu", "sigma"))
        normalisation = checked(mean, std, architecture.input_shape[2], f"in {path}")
    build = partial(architecture.build, classes=classes)
    misfit = f"The checkpoint {path} doesn't fit {name}. Check that the two belong together."
    network = load_weights(build, weights, mismatch=misfit, saved_name=layout.saved_name, pass_over=pass_over)
    if normalisation:
        return ImageModel(network, architecture.input_shape, normalisation)
    if not (usual := architecture.usual):
        raise InputError(f"{name} takes its normalisation from the file, and {path} has no mu and sigma.")
    if usual == "cifar10" and classes == 100:
        usual = "cifar100"
    model = ImageModel(network, architecture.input_shape, NORMALISATIONS[usual])
    family, at, side = name.partition("@")
    _note(
        model,
        f"The checkpoint doesn't say how its inputs were normalised, so it was loaded as "
        f"{family}+{usual}{at}{side}. If it was trained otherwise, put that normalisation after the +.",
    )
    return model


def _note(model: ImageModel, note: str) -> None:
    """Logs a warning, and keeps it on the model so that each report repeats it."""
    logging.getLogger("a3jax").warning("%s", note)
    model.a3jax_notes += (note,)
