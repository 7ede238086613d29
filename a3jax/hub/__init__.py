"""Models from the Hugging Face hub, built by timm or transformers. Neither is imported until it is needed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from a3jax.core.classifier import Classifier
from a3jax.data.preprocessing import Transform
from a3jax.hub.repository import Repository, explaining_failure, is_name
from a3jax.pytorch import from_torch

if TYPE_CHECKING:
    from a3jax.hub.libraries import Blueprint

__all__ = ["HubModel", "is_name", "load_model", "normalised"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class HubModel(Classifier):
    """Takes NHWC floats in [0, 1] and normalises them. It returns logits, or an encoder's embedding.

    Attributes:
        name: The name under which it was loaded.
        input_shape: One image's (H, W, C).
        preprocessing: The model's own resizing and cropping, for `a3jax.data`'s loaders.
        class_names: One for each class, or None if the model has none.
        classes: Class numbers by name and by WordNet id, for `a3jax.data.load_files`.
        is_encoder: Whether it returns an embedding.
        module: The same model in PyTorch, which takes NCHW. Its `network` is the library's own.
    """

    name: str
    input_shape: tuple[int, ...]
    preprocessing: Transform
    class_names: tuple[str, ...] | None
    classes: Mapping[str, int] | None
    is_encoder: bool
    module: Any

    def __repr__(self) -> str:
        return f"HubModel({self.name!r}, input_shape={self.input_shape})"


def look_up(name: str) -> "Blueprint":
    """What the hub says of a model, without its weights."""
    repository = Repository(name)
    with explaining_failure(name):
        from a3jax.hub import libraries

        return libraries.look_up(repository)


def load_model(
    name: str, input_shape: Sequence[int] | None = None, *, channels_first: bool = False
) -> HubModel:
    """Loads "timm/NAME" or "hf/OWNER/NAME". No code from the hub is run.

    Args:
        input_shape: One image's (H, W, C), for another size than the model's own.
        channels_first: Whether `input_shape` and the batches are NCHW instead.
    """
    published = look_up(name)
    with explaining_failure(name):
        module = published.load()
    module.is_encoder = published.is_encoder
    size = published.pixels.size
    shape = tuple(input_shape or ((3, *size) if channels_first else (*size, 3)))
    notes = [f"The model is {published.repository}. {published.pixels}"]
    if (shape[1:] if channels_first else shape[:-1]) != size:
        notes.append(f"The model's own preprocessing gives images of {size[0]}×{size[1]}, and these differ.")
    converted = from_torch(module, shape, channels_first=channels_first)
    return HubModel(
        converted.apply,
        converted.params,
        converted.stochastic,
        (*notes, *converted.notes),
        name=name,
        input_shape=shape,
        preprocessing=published.pixels,
        class_names=published.class_names,
        classes=published.classes,
        is_encoder=published.is_encoder,
        module=module,
    )


def normalised(
    module: Any, mean: float | Sequence[float] | None = None, std: float | Sequence[float] | None = None
) -> Any:
    """A timm or transformers module behind its normalisation, as a module that takes NCHW in [0, 1].

    By default the constants are those of timm's `pretrained_cfg`, or of the image processor that was saved
    with a transformers model. For a module that was trained without any, give `mean=0, std=1`.
    """
    from a3jax.hub import libraries

    return libraries.normalised(module, mean, std)
