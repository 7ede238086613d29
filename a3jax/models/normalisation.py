"""What a network does to an image in [0, 1] before its first layer."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.models.layers import Layer, identity


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """Per-channel constants that a network was trained with."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: jax.Array) -> jax.Array:
        return (images - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


def per_image(images: jax.Array) -> jax.Array:
    """Standardises each image by its own mean and deviation, with a floor, as in Ding et al. (2020)."""
    variance = jnp.maximum(images.var((1, 2, 3), ddof=1, keepdims=True), 1 / math.prod(images.shape[1:]))
    return (images - images.mean((1, 2, 3), keepdims=True)) * jax.lax.rsqrt(variance)


NORMALISATIONS: dict[str, Layer] = {
    "none": identity,
    "half": Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "per-image": per_image,
    "cifar10": Normalisation((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar10-narrow": Normalisation((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar10-rounded": Normalisation((0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    "cifar10-exact": Normalisation(
        (0.49139976, 0.48215856, 0.44653091), (0.24703225, 0.24348516, 0.26158784)
    ),
    "cifar100": Normalisation((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "cifar100-alt": Normalisation((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "cifar100-exact": Normalisation(
        (0.50707516, 0.48654887, 0.44091784), (0.26733429, 0.25643846, 0.27615047)
    ),
    "imagenet": Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
FROM_FILE = "file"


def parse_normalisation(text: str, channels: int) -> Layer | None:
    """Parses a name, or means and deviations as in "0.5,0.4,0.4/0.2". "file" gives None."""
    if text == FROM_FILE:
        return None
    if named := NORMALISATIONS.get(text):
        return checked(named.mean, named.std, channels, text) if isinstance(named, Normalisation) else named
    try:
        mean, std = ([float(number) for number in part.split(",")] for part in text.split("/"))
    except ValueError:
        raise InputError(
            f"Unknown normalisation {text!r}. Give means and deviations, as in +0.5,0.5,0.4/0.2,0.2,0.3, or "
            f"one of: {', '.join(NORMALISATIONS)}, {FROM_FILE}."
        ) from None
    return checked(mean, std, channels, text)


def checked(mean: Sequence[float], std: Sequence[float], channels: int, origin: str) -> Normalisation:
    if not {len(mean), len(std)} <= {1, channels} or not (np.isfinite([*mean, *std]).all() and min(std) > 0):
        raise InputError(
            f"The normalisation {origin} has the means {list(mean[:5])} and the deviations {list(std[:5])}. "
            f"Each must be one finite number, or one for each of {channels} channels, and deviations above 0."
        )
    return Normalisation(tuple(mean), tuple(std))
