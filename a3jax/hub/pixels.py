"""Splits a library's image transform in two: resizing, which comes before the attack, and normalising."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from a3jax.core.errors import InputError

_PROBE_SIDE = 256
_PRIMARIES = ((255, 0, 0), (0, 255, 0), (0, 0, 255))
_ANY_COLOUR = (51, 153, 102)


class Pixels:
    """Called on an image, it resizes and crops as `transform` does, and stops short of normalising.

    The normalisation is measured on plain colours, so it holds however a library's settings spell it.

    Attributes:
        size: The height and width of the result.
        order: Which colour each of the model's channels holds.
        mean, std: For each of those channels, in the units of [0, 1].
    """

    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self._transform = transform
        black = self._transformed(Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE)))
        if black.ndim != 3 or len(black) != 3:
            raise InputError(f"Its preprocessing gives arrays shaped {black.shape}, and not one RGB image.")
        self.size: tuple[int, ...] = black.shape[1:]
        origin = _centre(black)
        slopes = np.stack([self._response(colour) - origin for colour in _PRIMARIES], axis=1)
        self.order = np.abs(slopes).argmax(axis=1)
        std = 1 / slopes[range(3), self.order]
        self.mean, self.std = _as_written(-origin * std), _as_written(std)
        restored = self._restored(self._response(_ANY_COLOUR))
        if not np.allclose(restored, _ANY_COLOUR, atol=0.01):
            raise InputError("Its preprocessing does more to colours than to normalise them.")

    def __call__(self, image: Image.Image) -> Image.Image:
        levels = self._restored(np.moveaxis(self._transformed(image.convert("RGB")), 0, -1))
        return Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8))

    def __str__(self) -> str:
        colours = "".join("RGB"[colour] for colour in self.order)
        return f"It normalises {colours} with the means {self.mean} and the deviations {self.std}."

    @property
    def normalises(self) -> bool:
        return (self.order.tolist(), self.mean, self.std) != ([0, 1, 2], [0] * 3, [1] * 3)

    def _transformed(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self._transform(image)).astype(np.float64)

    def _response(self, colour: tuple[int, int, int]) -> np.ndarray:
        return _centre(self._transformed(Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE), colour)))

    def _restored(self, inputs: np.ndarray) -> np.ndarray:
        """Levels from 0 to 255 in RGB order, from the model's inputs with their channels last."""
        return np.asarray(255 * (inputs * self.std + self.mean)[..., np.argsort(self.order)])


def _centre(image: np.ndarray) -> np.ndarray:
    return image[:, image.shape[1] // 2, image.shape[2] // 2]


def _as_written(constants: np.ndarray) -> list[float]:
    """Rounds off float32's error, which differs between releases and machines."""
    return [float(f"{round(constant, 9) + 0.0:.6g}") for constant in constants]
