"""Turns image files, encoded bytes and arrays into one set of a single shape."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from a3jax.core.errors import InputError
from a3jax.data.lazy import LazyImages
from a3jax.data.preprocessing import Preprocessing, Transform

Picture = Path | bytes | np.ndarray

# The last three can't be read. They are listed so that they get a refusal, and aren't silently left out.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
}
# Not every format that Pillow knows: it reads EPS by running it.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF")
_MODES = {1: "L", 3: "RGB"}
_QUARTER_TURNS = (5, 6, 7, 8)  # of the EXIF orientations


def decode(
    pictures: Sequence[Picture] | np.ndarray,
    preprocessing: str | Transform | None,
    channels: int,
    upright: Callable[[Any], bool] = lambda _: False,
) -> LazyImages:
    """`upright` says which pictures are turned as their EXIF orientation asks."""
    transform = Preprocessing.named(preprocessing)
    if channels not in _MODES:
        raise InputError(f"channels is {channels!r}. Give 1 for greyscale or 3 for RGB.")

    def pixels(index: int) -> np.ndarray:
        with _opened(pictures[index], index) as image:
            if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
                raise ValueError(
                    "it has more than 8 bits a pixel. Save such images as floats in an .npy file"
                )
            if upright(pictures[index]):
                _turn_upright(image)
            image.info.pop("transparency", None)
            return np.atleast_3d(np.asarray(transform(image.convert(_MODES[channels]))))

    first = pixels(0)

    def alike(index: int) -> np.ndarray:
        image = pixels(index) if index else first
        if image.shape != first.shape:
            raise InputError(
                f"The images differ in size: {_name(pictures[index], index)} is shaped {image.shape}, and "
                f"the first {first.shape}. Give the model's preprocessing, as in "
                "--preprocessing=Res256Crop224."
            )
        return image

    return LazyImages(len(pictures), alike)


def _turn_upright(image: Image.Image) -> None:
    # Pillow keeps the tags once they are read. With their bytes gone, it doesn't write them out again,
    # which fails on the malformed tags of some cameras.
    image.getexif()
    image.info.pop("exif", None)
    ImageOps.exif_transpose(image, in_place=True)


def reshaped(images: np.ndarray, preprocessing: str | Transform | None, channels: int | None) -> Any:
    """uint8 NHWC images, left as they are where nothing is asked."""
    if Preprocessing.named(preprocessing) == Preprocessing() and channels in (None, images.shape[-1]):
        return images
    return decode(images, preprocessing, images.shape[-1] if channels is None else channels)


def all_grey(paths: Iterable[Path]) -> bool:
    def is_grey(path: Path) -> bool:
        with _opened(path, 0) as image:
            return Image.getmodebase(image.mode) == "L"

    return all(map(is_grey, paths))


def all_one_size(paths: Sequence[Path], upright: Callable[[Path], bool]) -> bool:
    def size(path: Path) -> tuple[int, ...]:
        with _opened(path, 0) as image:
            # Pillow gives a TIFF file's size as it will be once it is upright.
            may_turn = upright(path) and image.format != "TIFF"
            turns = may_turn and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            return image.size[::-1] if turns else image.size

    first = size(paths[0])
    return all(size(path) == first for path in paths)


@contextlib.contextmanager
def _opened(picture: Picture, index: int) -> Iterator[Image.Image]:
    try:
        if isinstance(picture, np.ndarray):
            yield Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        else:
            # Given a path, Pillow maps a plain TIFF file into memory, and scrambles one that is turned.
            with (
                io.BytesIO(picture) if isinstance(picture, bytes) else picture.open("rb") as file,
                Image.open(file, formats=_FORMATS) as image,
            ):
                yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"Can't read {_name(picture, index)}: it is none of {', '.join(_FORMATS)}. Convert or remove it."
        ) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"Can't read {_name(picture, index)}: {error}.") from error


def _name(picture: Picture, index: int) -> str:
    return str(picture) if isinstance(picture, Path) else f"image {index}"
