"""Resizing and cropping, under RobustBench's names and with torchvision's rounding."""

import dataclasses
import re
from collections.abc import Callable

from PIL import Image

from a3jax.core.errors import InputError

Transform = Callable[[Image.Image], Image.Image]

AS_STORED = "ToTensor"
IMAGENET_DEFAULT = "Res256Crop224"
_NAME = re.compile(r"(?:(Bicubic)?Res([1-9]\d{0,3}))?(?:Crop([1-9]\d{0,3}))?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    resize: int = 0  # the short side if a crop follows, else both sides
    crop: int = 0
    bicubic: bool = False

    @classmethod
    def named(cls, name: str | Transform | None) -> Transform:
        """Parses a name such as "Res256Crop224". A function, such as a hub model's, is returned as it is."""
        if callable(name):
            return name
        if name in (None, AS_STORED):
            return cls()
        if not (parts := _NAME.fullmatch(str(name))):
            raise InputError(
                f"Unknown preprocessing {name!r}. Write it like Res256Crop224, BicubicRes256Crop224, Res224 "
                f"or Crop288, with sizes up to 9999, or {AS_STORED} for none."
            )
        return cls(int(parts[2] or 0), int(parts[3] or 0), bool(parts[1]))

    def __call__(self, image: Image.Image) -> Image.Image:
        if self.resize:
            width, height = (
                self.resize * side // min(image.size) if self.crop else self.resize for side in image.size
            )
            method = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            image = image.resize((width, height), method)
        if self.crop:
            # A margin below zero pads with black.
            left, top = (
                round((side - self.crop) / 2) if side >= self.crop else -((self.crop - side) // 2)
                for side in image.size
            )
            image = image.crop((left, top, left + self.crop, top + self.crop))
        return image
