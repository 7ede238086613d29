"""The RobustBench zoo: published defences by name, as Flax models."""

import os
from typing import TYPE_CHECKING

from a3jax import hub
from a3jax.zoo.catalogue import Entry, entries, find_entry

if TYPE_CHECKING:
    from a3jax.zoo.loading import ZooModel

__all__ = ["Entry", "entries", "find_entry", "load_model"]


def load_model(
    name: str,
    *,
    dataset: str | None = None,
    threat_model: str | None = None,
    model_dir: str | os.PathLike[str] = "models",
) -> "ZooModel | hub.HubModel":
    """Loads a published model in inference mode. It maps NHWC floats in [0, 1] to logits.

    Args:
        name: RobustBench's name, such as "Carmon2019Unlabeled". Or "timm/NAME" or "hf/OWNER/NAME" for a
            model on the Hugging Face hub, to which the other arguments don't apply.
        dataset: Picks among entries of the same name. By default CIFAR-10's is preferred.
        threat_model: "Linf", "L2" or "corruptions", for the same purpose. By default Linf is preferred.
        model_dir: The folder of checkpoints, in RobustBench's layout. A missing one is downloaded there.

    Returns:
        A Flax NNX module with its `entry`, one image's `input_shape` and its `published_accuracy` on clean
        images. For a model on the hub, an `a3jax.hub.HubModel`.

    Raises:
        InputError: The entry is unknown or has no Flax network, or its file can't be fetched or read.
    """
    if hub.is_name(name):
        return hub.load_model(name)
    entry = find_entry(name, dataset, threat_model)

    from a3jax.zoo.loading import load_entry  # only here, since importing Flax takes a second

    return load_entry(entry, model_dir)
