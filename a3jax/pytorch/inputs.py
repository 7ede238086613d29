"""The shape and layout of the images that a converted module is given."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.pytorch.layout import Tensor, channels_last


class InputLayout(NamedTuple):
    shape: tuple[int, ...]  # of one image, as the classifier takes it
    channels_first: bool

    @classmethod
    def checked(cls, input_shape: Any, channels_first: bool) -> "InputLayout":
        try:
            shape = tuple(map(operator.index, input_shape))
        except TypeError:
            shape = ()
        if not shape or min(shape) < 1:
            raise InputError(
                f"input_shape is {input_shape!r}. Give one image's (H, W, C) with no batch axis, such as "
                "(32, 32, 3) or (28, 28, 1), or (D,) for a module that takes flat vectors."
            )
        # A module that flattens its input would take these without complaint, and see scrambled pixels.
        if not channels_first and len(shape) > 1 and shape[-1] == shape[-2] > 4:
            if len(shape) == 2:
                raise InputError(
                    f"input_shape is {shape}, which looks like a greyscale image with no channel axis. Give "
                    f"(H, W, C): {(*shape, 1)}. If the module takes it as it is, add channels_first=True."
                )
            if shape[0] in (1, 3):
                raise InputError(
                    f"input_shape is {shape}, which has PyTorch's layout, channels first. Give (H, W, C): "
                    f"{(*shape[1:], shape[0])}. To keep PyTorch's layout, add channels_first=True."
                )
        return cls(shape, channels_first)

    @property
    def order(self) -> tuple[int, ...]:
        """PyTorch's number for each axis of a batch."""
        rank = len(self.shape) + 1
        return tuple(range(rank)) if self.channels_first else channels_last(rank)

    @property
    def module_shape(self) -> tuple[int, ...]:
        """One image's shape as the module takes it."""
        return self.shape if self.channels_first else (self.shape[-1], *self.shape[:-1])

    def noise(self) -> np.ndarray:
        """Three noise images in the module's own layout. One has many pixels at exactly 0 and 1."""
        rng, ranges = np.random.default_rng(0), [(0, 1), (-0.5, 1.5), (0.1, 0.5)]
        return np.array([rng.uniform(*limits, self.module_shape).clip(0, 1) for limits in ranges], np.float32)

    def read(self, images: jax.Array) -> Tensor:
        if not self.channels_first and (*images.shape[1:], 1) == self.shape:  # no channel axis
            images = images[..., None]
        if images.shape[1:] != self.shape or not jnp.issubdtype(images.dtype, jnp.floating):
            sizes = ", ".join(map(str, self.shape))
            raise InputError(
                f"This model was converted for floats in [0, 1] shaped (N, {sizes}), and got {images.dtype} "
                f"shaped {images.shape}. For another size, call from_torch again."
            )
        return Tensor(images.astype(jnp.float32), self.order)
