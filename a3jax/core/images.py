"""Checks a user's images and labels, and reads them without copying the whole set."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from a3jax.core.bounds import Bounds, check_bounds_shape, limits, rounding_of
from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch

_CHUNK_PIXELS = 4 << 20
# Undoing a normalisation in float32 can leave a pixel this share of the range outside it. It is clipped.
_ROUNDING = 1e-6
_MOST_CHANNELS = 4


class Images:
    """A test set that stays where and as it is, and hands out float32 images within the bounds."""

    def __init__(self, images: Any, bounds: Bounds | None = None) -> None:
        self._stored = images if _is_lazy(images) else as_array(images, "images")
        self.bounds, self._clips = bounds, False
        self._reading = threading.Lock()  # a lazy set may not be safe to read from two threads
        self.shape: tuple[int, ...] = tuple(self._stored.shape)
        if len(self.shape) < 2 or 0 in self.shape:
            problem = "There are no images" if 0 in self.shape else "The images need a batch axis"
            raise InputError(f"{problem}: their shape is {self.shape}. Pass an array shaped (N, H, W, C).")
        check_bounds_shape(bounds, self.shape[1:])
        self._as_stored = pixel_divisor(self._stored.dtype, bounds) == 1
        if self._stored.dtype != np.uint8 or bounds is not None:
            self._check_range()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return as_pixels(self.compact(index))

    def compact(self, index: np.ndarray | slice) -> np.ndarray:
        """These images as uint8 if they are stored so and mean value/255, and otherwise as float32."""
        with self._reading:
            stored = np.asarray(self._stored[index]).reshape(-1, *self.shape[1:])
        if self._as_stored:
            stored = stored.astype(np.float32, copy=False)
        return as_pixels(stored).clip(*limits(self.bounds)) if self._clips else stored

    def spaced_ids(self, count: int) -> np.ndarray:
        """The indices of `count` images, spread evenly over the set."""
        return np.linspace(0, len(self) - 1, count).astype(int)

    def chunks(self) -> Iterator[slice]:
        return chunks(self.shape)

    def fingerprint(self, labels: np.ndarray) -> str:
        """A hash of the images and labels, which is the same whether the channels come first or last."""
        return data_fingerprint(labels, (with_channels_last(self[chunk]) for chunk in self.chunks()))

    def _check_range(self) -> None:
        low, high = math.inf, -math.inf
        for chunk in self.chunks():
            pixels = self[chunk]
            if not np.isfinite(pixels).all():
                image, *pixel = np.argwhere(~np.isfinite(pixels))[0].tolist()
                raise InputError(
                    f"Image {chunk.start + image} holds {pixels[image, *pixel]} at {tuple(pixel)}: a NaN or "
                    "infinite pixel. Mend or remove that image."
                )
            low, high = min(low, float(pixels.min())), max(high, float(pixels.max()))
            if self.bounds is not None:
                self._check_bounds(pixels, chunk.start, self.bounds)
        if self.bounds is not None:
            if _are_levels(self.bounds) and 0 < high <= 1:
                raise InputError("bounds is (0, 255), and no pixel exceeds 1. Leave bounds out, or rescale.")
            return
        if low >= -_ROUNDING and high <= 1 + _ROUNDING:
            self._clips = low < 0 or high > 1
            return
        if low > -1e-3 and high < 1 + 1e-3:
            remedy = "That looks like rounding: use np.clip(images, 0, 1)."
        elif low >= 0 and high > 16:
            remedy = "Divide them by 255, or pass them as uint8."
        else:
            remedy = "They look standardised: pass them as they were before that."
        raise InputError(
            f"Pixels must lie in [0, 1], where eps is measured, and these range from {low:.7g} to "
            f"{high:.7g}. {remedy} Any normalisation belongs inside the model, as in "
            "lambda x: model((x - mean) / std). If your model does take this range, state it in `bounds`."
        )

    def _check_bounds(self, pixels: np.ndarray, first: int, bounds: Bounds) -> None:
        excess = np.maximum(bounds.low - pixels, pixels - bounds.high)
        self._clips |= bool(excess.max() > 0)
        excess -= _ROUNDING * rounding_of(bounds.low, bounds.high, pixels)
        if excess.max() > 0:
            image, *pixel = map(int, np.unravel_index(excess.argmax(), excess.shape))
            raise InputError(
                f"Image {first + image} holds {pixels[image, *pixel]:.7g} at {tuple(pixel)}, which lies "
                f"outside the bounds {bounds}. Give the bounds and eps in the units of the images."
            )


def chunks(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices that cover a set of this shape, each small enough to hold in memory."""
    # A multiple of every batch size of the verdict, so that only the last chunk is padded.
    step = 64 * max(_CHUNK_PIXELS // (64 * math.prod(shape[1:])), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def data_fingerprint(labels: np.ndarray, batches: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(labels.astype("<i8").tobytes())
    for batch in batches:
        digest.update(batch.astype("<f4", copy=False).tobytes())
    return digest.hexdigest()


def has_channels_first(image_shape: tuple[int, ...]) -> bool:
    """Whether the first axis of a picture or a video is its shortest, and so holds the channels."""
    return len(image_shape) >= 3 and image_shape[0] < min(image_shape[1:])


def with_channels_last(images: np.ndarray) -> np.ndarray:
    return np.moveaxis(images, 1, -1) if has_channels_first(images.shape[1:]) else images


def laid_out(images: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """The same images, rearranged to `image_shape`. Flat ones are taken to have their channels last."""
    images = with_channels_last(images)
    if not has_channels_first(image_shape):
        return images.reshape(len(images), *image_shape)
    return np.moveaxis(images.reshape(len(images), *image_shape[1:], image_shape[0]), -1, 1)


def pixel_divisor(dtype: Any, bounds: Bounds | None) -> int:
    """What stored values are divided by to give pixels. It refuses a type whose scale is unknown."""
    if jnp.issubdtype(dtype, jnp.floating) or (dtype == np.uint8 and bounds and _are_levels(bounds)):
        return 1
    if dtype != np.uint8:
        raise InputError(
            f"The images are {dtype}, whose scale is unknown. Pass uint8 for pixels in 0 to 255, "
            "or floats in [0, 1]."
        )
    if bounds and not (np.min(bounds.low) >= 0 and np.max(bounds.high) <= 1):
        raise InputError(
            f"The images are uint8, whose scale within the bounds {bounds} is unknown. Pass them as floats, "
            "in the units that the model takes."
        )
    return 255


def _are_levels(bounds: Bounds) -> bool:
    return bool(np.all(bounds.low == 0) and np.all(bounds.high == 255))


def as_pixels(stored: np.ndarray) -> np.ndarray:
    """A float32 copy, in which uint8 means value/255."""
    pixels = stored.astype(np.float32)
    if stored.dtype == np.uint8:
        pixels /= 255
    return pixels


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Where a picture of this shape has its channels: 2 for (H, W, C), 0 for (C, H, W), or else None."""
    if len(shape) != 3:
        return None
    return next((axis for axis in (2, 0) if shape[axis] <= _MOST_CHANNELS), None)


def read_labels(labels: Any, count: int, noun: str = "label") -> np.ndarray:
    """Class numbers from integers, whole floats, a column or one-hot rows."""
    if labels is None:
        raise InputError("The labels are missing. Pass them, or an iterable of (images, labels) batches.")
    array = as_array(labels, f"{noun}s")
    if array.ndim == 0 or len(array) != count:
        raise InputError(
            f"There are {count} images and {len(array) if array.ndim else 1} {noun}s, shaped {array.shape}. "
            f"Pass one {noun} for each image, and images with a batch axis."
        )
    if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"The {noun}s are {array.dtype}. Pass class numbers, counted from 0.")
    if array.ndim > 2:
        raise InputError(f"The {noun}s are shaped {array.shape}. Pass one class number for each image.")
    if array.ndim == 2 and array.shape[1] != 1:
        one_hot = ((array == 0) | (array == 1)).all(axis=1) & (array.sum(axis=1) == 1)
        if not one_hot.all():
            raise InputError(
                f"The {noun}s are shaped {array.shape}, but row {np.argmin(one_hot)} is not one-hot. "
                "Pass one class number for each image."
            )
        return array.argmax(axis=1).astype(np.int32)
    values = array.reshape(count).astype(np.float64)
    valid = (values == np.round(values)) & (values >= 0) & (values < 2**31)
    if not valid.all():
        index = np.argmin(valid)
        raise InputError(
            f"The {noun} at index {index} is {values[index]:g}. Classes are whole numbers from 0."
        )
    return values.astype(np.int32)


def check_label_range(labels: np.ndarray, classes: int) -> None:
    if labels.max() >= classes:
        index = np.argmax(labels >= classes)
        raise InputError(
            f"The label at index {index} is {labels[index]}, but the model has {classes} classes, numbered "
            f"0 to {classes - 1}. Check that the labels count from 0 and belong to this model. If they count "
            "from 1, give --first_label=1. If the model knows only some of a set's classes, as with WordNet "
            "folders, list those in --classes. See docs/data.md."
        )


def _is_lazy(images: Any) -> bool:
    """Whether this is one of our own sets that are decoded as they are read."""
    return getattr(images, "reads_on_demand", False) is True


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(without_torch(values))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The {name} can't be read as one array: {error}") from error
    if array.dtype == object:
        raise InputError(f"The {name} are a {type(values).__name__}. Pass a NumPy or JAX array, or a tensor.")
    return array
