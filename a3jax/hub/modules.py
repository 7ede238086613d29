"""The PyTorch module that wraps a library's network with its normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of


def is_from_transformers(module: Any) -> bool:
    return "transformers.modeling_utils.PreTrainedModel" in ancestors_of(module)


def is_from_timm(module: Any) -> bool:
    return isinstance(vars(module).get("pretrained_cfg"), dict)


class Normalised(nn.Module):
    """Takes RGB in [0, 1] with channels first, and returns logits or one embedding for each image."""

    def __init__(self, network: nn.Module, mean: Any, std: Any, order: Sequence[int] = (0, 1, 2)) -> None:
        super().__init__()
        weight = next(network.parameters())
        mean, std = (torch.as_tensor(x).to(weight.device, torch.float32).view(-1, 1, 1) for x in (mean, std))
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise InputError("The means and the deviations must be finite, and the deviations above 0.")
        # The wrapper copies the network's mode, so that `set_modes` treats the layers as it would unwrapped.
        self.network, self.training = network, network.training
        self.order = None if list(order) == [0, 1, 2] else list(order)
        self.changes_pixels = bool(mean.any() or (std != 1).any())
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.order:
            images = images[:, self.order]
        images = ((images - self.mean) / self.std).to(images.dtype)
        if not is_from_transformers(self.network):
            return self.network(images)
        run = getattr(self.network, "get_image_features", self.network)  # CLIP's forward needs a text too
        return _vectors(run(pixel_values=images))


def _vectors(outputs: Any) -> torch.Tensor:
    if isinstance(outputs, torch.Tensor):
        return outputs
    for name in ("logits", "image_embeds", "pooler_output"):
        if (vectors := getattr(outputs, name, None)) is not None:
            return vectors.flatten(1)
    return outputs.last_hidden_state[:, 0]  # the class token
