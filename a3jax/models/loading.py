"""An architecture and a checkpoint, joined into a classifier."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from a3jax.convert import load_weights, read_checkpoint
from a3jax.errors import InputError
from a3jax.models.architectures import Architecture, find_architecture


class ImageModel(nnx.Module):
    """A network behind its normalisation: NHWC floats in [0, 1] to logits."""

    def __init__(self, network: nnx.Module, architecture: Architecture) -> None:
        self.network = network
        self.input_shape = architecture.input_shape
        self.normalisation = architecture.normalisation

    def __call__(self, images: jax.Array) -> jax.Array:
        images = jnp.asarray(images)
        # Flax would run on bytes, and a network that ends in an average on any image size.
        if images.shape[1:] != self.input_shape or not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(
                f"This model takes floats in [0, 1] shaped (N, {', '.join(map(str, self.input_shape))}), "
                f"not {images.dtype} shaped {images.shape}. Check the data set and its layout."
            )
        if self.normalisation:
            mean, std = np.array([self.normalisation.mean, self.normalisation.std], np.float32)
            images = (images - mean) / std
        return self.network(images)


def load_checkpoint(architecture: str, path: str | os.PathLike[str], *, key: str | None = None) -> ImageModel:
    """A model in inference mode, from NHWC float images in [0, 1] to logits.

    Args:
        architecture: A name in `ARCHITECTURES`.
        path: A PyTorch checkpoint with exactly that network's tensors.
        key: Which weights to take from a file that has several sets, such as "ema".

    Raises:
        InputError: The name is unknown, the file can't be read, or its tensors don't fit.
    """
    entry = find_architecture(architecture)
    mismatch = f"The checkpoint {path} doesn't fit {architecture}. Check that the two belong together."
    return ImageModel(load_weights(entry.build, read_checkpoint(path, key=key), mismatch=mismatch), entry)
