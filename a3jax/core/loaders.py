"""Which images a PyTorch `DataLoader` yields, and in what order. PyTorch is not imported."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of

_LOADER = "torch.utils.data.dataloader.DataLoader"
_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
_STREAM = "torch.utils.data.dataset.IterableDataset"
_BATCH_SAMPLER = "torch.utils.data.sampler.BatchSampler"
_SUBSET_SAMPLER = "torch.utils.data.sampler.SubsetRandomSampler"
_DISTRIBUTED_SAMPLER = "torch.utils.data.distributed.DistributedSampler"


def is_loader(source: Any) -> bool:
    return _LOADER in ancestors_of(source)


def in_order(loader: Any) -> Any:
    """A copy that yields each image once, in the data set's order. It keeps the loader's class."""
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


def shuffles_within(source: Any) -> bool:
    """Whether a loader that `source` wraps is shuffled. Only the wrapper can read it, so it can't be mended.

    Raises:
        InputError: That loader leaves images out or repeats them.
    """
    shuffles = False
    for sampler, dataset in _wrapped_loaders(source):
        drawn, meant = _drawn(sampler, dataset), _meant(sampler, dataset)
        if sorted(drawn) != sorted(meant):
            raise InputError(
                f"The {type(source).__name__} reads a DataLoader that yields {len(set(drawn)):,} of its "
                f"{len(meant):,} images, in {len(drawn):,} draws. Make that loader with drop_last=False "
                "and no sampler."
            )
        shuffles |= drawn != meant
    return shuffles


def _wrapped_loaders(source: Any) -> Iterator[tuple[Any, Any]]:
    """The sampler and data set of each loader that a generator or another object holds."""
    is_generator = inspect.isgenerator(source)
    held = inspect.getgeneratorlocals(source) if is_generator else getattr(source, "__dict__", {})
    for value in (source, *held.values()):
        if is_loader(value):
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
    """What stands in for the sampler: single indices or batches of them, as it yields."""
    indices = _meant(sampler, dataset)
    first = next(iter(sampler), indices)  # drop_last leaves no batch at all of a small set
    if not (indices and _is_batch(first)):
        return indices
    return [indices[start : start + len(first)] for start in range(0, len(indices), len(first))]


def _meant(sampler: Any, dataset: Any) -> list[Any]:
    """The indices that the user listed, or else the whole data set's."""
    ancestors = ancestors_of(sampler)
    if _BATCH_SAMPLER in ancestors and hasattr(sampler, "sampler"):
        return _meant(sampler.sampler, dataset)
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
