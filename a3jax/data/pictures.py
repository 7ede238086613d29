"""Turns image files, encoded bytes and arrays into one set of a single shape, which is decoded on demand."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from a3jax.core.errors import InputError, listed, shortened
from a3jax.data.preprocessing import Preprocessing, Transform

Picture = Path | bytes | np.ndarray
# Images, as an array or as `LazyImages`, and their labels.
Labelled = tuple[Any, np.ndarray]

# Enough for ImageNet's 5,000 images at 288 pixels.
CACHE_BYTES = 1250 * 10**6
# The last three can't be read. They are listed so that they get a refusal, and aren't silently left out.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
}
# Not every format that Pillow knows: it reads EPS by running it.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF")
_MODES = {1: "L", 3: "RGB"}
_QUARTER_TURNS = (5, 6, 7, 8)  # of the EXIF orientations


class LazyImages:
    """A set of images that is indexed like a uint8 array, and decoded only as it is read.

    The loaders return one for image files, and `evaluate` takes it in place of an array. `decode(i)` returns
    image i. The first 1.25 GB of images are cached once decoded, and the rest are decoded at each read.
    """

    dtype = np.dtype(np.uint8)
    reads_on_demand = True  # tells `evaluate` not to make one array of it

    def __init__(self, count: int, decode: Callable[[int], np.ndarray]) -> None:
        first = decode(0)
        self.shape: tuple[int, ...] = (count, *first.shape)
        self.ndim = len(self.shape)
        self._decode = decode
        # An attack reads each image many times. The pages of `empty` cost nothing until they are written.
        self._cache = np.empty((min(count, CACHE_BYTES // first.size), *first.shape), self.dtype)
        self._cached = np.zeros(count, bool)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyImages(shape={self.shape})"

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *within = index if isinstance(index, tuple) else (index,)
        if rows is Ellipsis or rows is None:
            return self[:][index]
        ids = np.asarray(np.arange(len(self))[rows])
        images = np.empty((*ids.shape, *self.shape[1:]), self.dtype)
        for position, image in np.ndenumerate(ids):
            images[position] = self._image(int(image))
        return images[*[slice(None)] * ids.ndim, *within]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _image(self, image: int) -> np.ndarray:
        if image >= len(self._cache):
            return self._decode(image)
        if not self._cached[image]:
            self._cache[image] = self._decode(image)
            self._cached[image] = True
        return self._cache[image]


class Listing(NamedTuple):
    """Labelled pictures before they are decoded. Each kind of data set has a function that lists them."""

    pictures: Sequence[Picture] | np.ndarray
    labels: np.ndarray
    channels: int = 3  # as the pictures are stored
    is_turned_upright: Callable[[Any], bool] = lambda _: False  # whether to apply EXIF orientation

    def decode(self, preprocessing: str | Transform | None, channels: int | None = None) -> Labelled:
        """Returns `LazyImages` and the labels. An array that needs no change is returned as it is."""
        transform = Preprocessing.named(preprocessing)
        channels = self.channels if channels is None else channels
        changes_nothing = transform == Preprocessing() and channels == self.channels
        if isinstance(self.pictures, np.ndarray) and changes_nothing:
            return self.pictures, self.labels
        if channels not in _MODES:
            raise InputError(f"channels is {channels!r}. Give 1 for greyscale or 3 for RGB.")
        first = self._pixels(0, transform, channels)

        def alike(index: int) -> np.ndarray:
            image = self._pixels(index, transform, channels) if index else first
            if image.shape != first.shape:
                raise InputError(
                    f"The images differ in size: {_name(self.pictures[index], index)} is shaped "
                    f"{image.shape}, and the first {first.shape}. Give the model's preprocessing, as in "
                    "--preprocessing=Res256Crop224."
                )
            return image

        return LazyImages(len(self.labels), alike), self.labels

    def _pixels(self, index: int, transform: Transform, channels: int) -> np.ndarray:
        picture = self.pictures[index]
        with _opened(picture, index) as image:
            if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
                raise ValueError(
                    "it has more than 8 bits a pixel. Save such images as floats in an .npy file"
                )
            if self.is_turned_upright(picture):
                # Pillow keeps the tags once they are read. With their bytes gone, it doesn't write them out
                # again, which fails on the malformed tags of some cameras.
                image.getexif()
                image.info.pop("exif", None)
                ImageOps.exif_transpose(image, in_place=True)
            image.info.pop("transparency", None)
            return np.atleast_3d(np.asarray(transform(image.convert(_MODES[channels]))))


def require_files(paths: list[Path], remedy: str) -> None:
    # Unlike Path.is_file, this doesn't raise on a name that is too long.
    if missing := [shortened(path, 200) for path in paths if not os.path.isfile(path)]:  # noqa: PTH113
        count = f"{len(missing):,} of the {len(paths):,}"
        raise InputError(f"{count} listed images can't be found: {listed(missing, 3)}. {remedy}")


def is_grey(path: Path) -> bool:
    with _opened(path) as image:
        return Image.getmodebase(image.mode) == "L"


def size_of(path: Path, is_turned_upright: bool) -> tuple[int, ...]:
    with _opened(path) as image:
        # Pillow gives a TIFF file's size as it will be once it is upright.
        may_turn = is_turned_upright and image.format != "TIFF"
        turns = may_turn and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return image.size[::-1] if turns else image.size


@contextlib.contextmanager
def _opened(picture: Picture, index: int = 0) -> Iterator[Image.Image]:
    try:
        if isinstance(picture, np.ndarray):
            yield Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        else:
            # Given a path, Pillow maps a plain TIFF file into memory, and scrambles one that is turned.
            file = io.BytesIO(picture) if isinstance(picture, bytes) else picture.open("rb")
            with file, Image.open(file, formats=_FORMATS) as image:
                yield image
    except Exception as error:  # each of Pillow's decoders fails in its own way
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}. Convert or remove it" if is_unknown else error
        raise InputError(f"Can't read {_name(picture, index)}: {reason}.") from error


def _name(picture: Picture, index: int) -> str:
    return str(picture) if isinstance(picture, Path) else f"image {index}"
