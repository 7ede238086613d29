"""Reads a test set that comes in pieces, such as a `DataLoader`, into two arrays. PyTorch is not imported."""

import copy
import inspect
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.images import as_array

_DATASET = "torch.utils.data.dataset.Dataset"
_LOADER = "torch.utils.data.dataloader.DataLoader"
_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
_STREAM = "torch.utils.data.dataset.IterableDataset"
_BATCH_SAMPLER = "torch.utils.data.sampler.BatchSampler"
_SUBSET_SAMPLER = "torch.utils.data.sampler.SubsetRandomSampler"
_DISTRIBUTED_SAMPLER = "torch.utils.data.distributed.DistributedSampler"

_BATCHES_READ_AGAIN = 8
_PAIRS = 'Pass pairs, as in ((batch["image"], batch["label"]) for batch in batches).'
_PAIRS_FROM_A_LOADER = (
    "Make the DataLoader yield pairs, with "
    '`collate_fn=lambda rows: torch.utils.data.default_collate([(r["image"], r["label"]) for r in rows])`.'
)


def gathered(images: Any, labels: Any, beside: Sequence[Any] = ()) -> tuple[Any, Any]:
    """The images and labels of a `Dataset` or an iterable of batches. Arrays pass through.

    A `DataLoader` is read whole and in its data set's order. `beside` holds the mask and the targets. If they
    have a row for each image, images that can't be read in a fixed order are refused.
    """
    is_dataset, is_loader = _DATASET in ancestors_of(images), _LOADER in ancestors_of(images)
    if not (is_dataset or _is_stream(images)):
        return images, labels
    if labels is not None:
        if isinstance(images, list | tuple):  # nested lists of pixels
            return images, labels
        raise InputError(
            f"The images are a {type(images).__name__}, and labels were given as well. Pass a NumPy or JAX "
            "array with the labels, or an iterable of (images, labels) batches and no labels."
        )
    source, shuffled = images, False
    is_indexed = is_loader and not isinstance(source.dataset, Iterable)
    if is_loader:
        source = _in_order(source)
    elif is_dataset and not isinstance(source, Iterable):
        source = map(source.__getitem__, range(len(source)))
    else:
        shuffled = _shuffles_within(source)
    images, labels = _read(_batches(source, is_dataset))
    has_rows = any(np.shape(x)[:1] == images.shape[:1] and np.ndim(x) in (1, images.ndim) for x in beside)
    if has_rows and not is_indexed and (shuffled or not _reads_alike_again(source, is_dataset, images)):
        raise InputError(
            "The images come shuffled, or differ each time that they are read, so they can't be matched with "
            "the rows of the mask or the targets. Turn the shuffling and any augmentation off."
        )
    return images, labels


def _reads_alike_again(source: Iterable[Any], are_examples: bool, images: np.ndarray) -> bool:
    """Whether reading `source` again starts with the same images. A used-up iterator passes."""
    start = 0
    for batch, _ in itertools.islice(_batches(source, are_examples), _BATCHES_READ_AGAIN):
        if not np.array_equal(batch, images[start : start + len(batch)], equal_nan=True):
            return False
        start += len(batch)
    return True


def _is_stream(images: Any) -> bool:
    first = images[0] if isinstance(images, list | tuple) and images else images
    is_collection = isinstance(images, Iterable) and not isinstance(images, str | Mapping)
    return is_collection and not hasattr(first, "shape")


def _batches(pieces: Iterable[Any], are_examples: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for number, piece in enumerate(pieces):
        if isinstance(piece, Mapping):
            remedy = _PAIRS_FROM_A_LOADER if _LOADER in ancestors_of(pieces) else _PAIRS
            raise InputError(f"Batch {number} is a mapping with the keys {list(piece)}. {remedy}")
        if not (isinstance(piece, tuple | list) and len(piece) == 2):
            parts = f" of {len(piece)} parts" if isinstance(piece, tuple | list) else ""
            raise InputError(
                f"Batch {number} is a {type(piece).__name__}{parts}, not a pair (images, labels)."
            )
        # They are copied, since a loader may fill the same buffer again.
        images = as_array(piece[0], f"images of batch {number}").copy()
        labels = as_array(piece[1], f"labels of batch {number}").copy()
        if are_examples or labels.ndim == 0:
            images, labels = images[None], labels[None]
        if images.shape[:1] != labels.shape[:1]:
            raise InputError(
                f"Batch {number} has images shaped {images.shape} and labels shaped {labels.shape}. "
                "It needs one label for each image."
            )
        yield images, labels


def _read(batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    image_parts, label_parts, room = [], [], host_memory_bytes() / 2
    for images, labels in batches:
        image_parts.append(images)
        label_parts.append(labels)
        room -= images.nbytes
        if room < 0:
            raise InputError(
                f"The first {len(image_parts):,} batches fill half of this machine's memory. If they repeat "
                "for ever, pass one epoch. Otherwise pass the images as a memory-mapped array."
            )
    if not image_parts:
        raise InputError("There are no images: the iterable is empty. An iterator can be read only once.")
    return _joined(image_parts, "images"), _joined(label_parts, "labels")


def host_memory_bytes() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _joined(parts: list[np.ndarray], name: str) -> np.ndarray:
    """Concatenates the batches. It empties `parts` as it goes, so that the set is not held twice."""
    shape, dtype = parts[0].shape[1:], parts[0].dtype
    for number, part in enumerate(parts):
        if (part.shape[1:], part.dtype) != (shape, dtype):
            raise InputError(
                f"The {name} of batch {number} are each {part.dtype} shaped {part.shape[1:]}, and those of "
                f"batch 0 are {dtype} shaped {shape}. All must have one type and one shape."
            )
    end = sum(map(len, parts))
    whole = np.empty((end, *shape), dtype)
    while parts:
        part = parts.pop()
        whole[end - len(part) : end] = part
        end -= len(part)
    return whole


def _in_order(loader: Any) -> Any:
    """A copy of the loader, of the same class, that yields each image once and in the data set's order."""
    settings: dict[str, Any] = {"drop_last": False, "in_order": True, "persistent_workers": False}
    if _STREAM in ancestors_of(loader.dataset):
        # Several workers would each repeat the stream, or else interleave its parts.
        settings["num_workers"] = min(loader.num_workers, 1)
        if loader.batch_sampler is not None:
            settings["batch_sampler"] = copy.copy(loader.batch_sampler)
            vars(settings["batch_sampler"])["drop_last"] = False
    else:
        name = _sampler_name(loader)
        settings[name] = _orderly_draws(getattr(loader, name), loader.dataset)
    ordered = copy.copy(loader)
    vars(ordered).update(settings)  # a DataLoader refuses to have these assigned
    return ordered


def _shuffles_within(source: Any) -> bool:
    """Whether a loader that `source` wraps is shuffled. Only the wrapper can read it, so it can't be mended.

    Raises:
        InputError: That loader leaves images out or repeats them.
    """
    shuffles = False
    for sampler, dataset in _wrapped_loaders(source):
        drawn, intended = _drawn(sampler, dataset), _intended(sampler, dataset)
        if sorted(drawn) != sorted(intended):
            raise InputError(
                f"The {type(source).__name__} reads a DataLoader that yields {len(set(drawn)):,} of its "
                f"{len(intended):,} images, in {len(drawn):,} draws. Make that loader with drop_last=False "
                "and no sampler."
            )
        shuffles |= drawn != intended
    return shuffles


def _wrapped_loaders(source: Any) -> Iterator[tuple[Any, Any]]:
    """The sampler and data set of each loader that a generator or another object holds."""
    is_generator = inspect.isgenerator(source)
    held = inspect.getgeneratorlocals(source) if is_generator else getattr(source, "__dict__", {})
    for value in (source, *held.values()):
        if _LOADER in ancestors_of(value):
            sampler, dataset = getattr(value, _sampler_name(value)), value.dataset
        elif _ITERATOR in ancestors_of(value):
            sampler, dataset = value._index_sampler, value._dataset
        else:
            continue
        if _STREAM not in ancestors_of(dataset):
            yield sampler, dataset


def _sampler_name(loader: Any) -> str:
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def _orderly_draws(sampler: Any, dataset: Any) -> list[Any]:
    """A list to use in place of the sampler: the indices in order, in batches if it yields batches."""
    indices = _intended(sampler, dataset)
    first = next(iter(sampler), indices)  # drop_last leaves no batch at all of a small set
    if not (indices and _is_batch(first)):
        return indices
    return [indices[start : start + len(first)] for start in range(0, len(indices), len(first))]


def _intended(sampler: Any, dataset: Any) -> list[Any]:
    """The indices that a sampler is meant to cover: those that the user listed, or the whole data set's."""
    ancestors = ancestors_of(sampler)
    if _BATCH_SAMPLER in ancestors and hasattr(sampler, "sampler"):
        return _intended(sampler.sampler, dataset)
    if _SUBSET_SAMPLER in ancestors:
        return _flattened(sampler.indices)
    if isinstance(sampler, list | tuple | range) or hasattr(sampler, "shape"):
        return _flattened(sampler)
    everything = list(range(len(dataset)))
    if _DISTRIBUTED_SAMPLER not in ancestors and sorted(drawn := _drawn(sampler, dataset)) != everything:
        raise InputError(
            f"The DataLoader's {type(sampler).__name__} yields {len(set(drawn)):,} of the data set's "
            f"{len(dataset):,} images, in {len(drawn):,} draws. Pass `loader.dataset` for all of them, or "
            "`torch.utils.data.Subset(loader.dataset, indices)` for some."
        )
    return everything


def _drawn(sampler: Any, dataset: Any) -> list[Any]:
    return _flattened(itertools.islice(sampler, len(dataset) + 1))  # a sampler may go on for ever


def _flattened(draws: Any) -> list[Any]:
    indices = itertools.chain.from_iterable(draw if _is_batch(draw) else [draw] for draw in draws)
    return [index.item() if hasattr(index, "item") else index for index in indices]


def _is_batch(draw: Any) -> bool:
    return isinstance(draw, list | range) or getattr(draw, "ndim", 0) > 0
