"""Large networks with random weights, on images of noise. They need no download."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from flax import nnx

import a3jax
from a3jax import models
from experiments.reference import Setting

# At a tiny radius the search would reject every fast precision. So the timings take a usual one, and this
# bias on the logit of class 0 keeps every image from falling.
_LABEL_BIAS = 30.0
# What a CPU runs in an accelerator's place: a family's settings that leave one block, for 32×32 images.
_CUT_DOWN: dict[str, dict[str, Any]] = {
    "wrn-28-10, cut down": {"widths": (8,), "depths": (1,)},
    "resnet50, cut down": {"widths": (16,), "depths": (1,)},
    "vit-s, cut down": {"width": 64, "depths": (1,)},
}
_VIT_PATCH = 16


@dataclasses.dataclass(frozen=True)
class Untrained(Setting):
    """A setting whose `model` is a family with random weights. With `from_torch`, a3jax gets the module."""

    eps: str = "8/255"
    from_torch: bool = False

    @property
    def _family(self) -> models.Architecture:
        return models.find_architecture(self.model.removesuffix(", cut down"))

    @property
    def _side(self) -> int:
        return 32 if self.model in _CUT_DOWN else self._family.input_shape[0]

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        images = np.random.default_rng(0).integers(0, 256, (self.n, self._side, self._side, 3), np.uint8)
        return images, np.zeros(self.n, int)

    def load(self) -> Any:
        if self.from_torch:
            return a3jax.from_torch(self.module(), (self._side, self._side, 3))
        classes, changes = 10 if self._side == 32 else 1000, _CUT_DOWN.get(self.model, {})
        # NumPy draws the weights, since Flax would compile a program for each of their shapes.
        graph, shapes = nnx.split(nnx.eval_shape(lambda: self._family.build(nnx.Rngs(0), classes, **changes)))
        rng = np.random.default_rng(0)

        def weight(path: Any, array: Any) -> np.ndarray:
            names = [getattr(entry, "key", None) for entry in path]
            if "kernel" in names:
                return rng.standard_normal(array.shape, np.float32) / math.sqrt(array.size / array.shape[-1])
            values = np.full(array.shape, "scale" in names or "var" in names, np.float32)
            if names[:2] == ["fc", "bias"]:
                values[0] = _LABEL_BIAS
            return values[:, : (self._side // _VIT_PATCH) ** 2 + 1] if "pos_embed" in names else values

        return nnx.merge(graph, jax.tree.map_with_path(weight, shapes))

    def module(self) -> Any:
        import torch

        from experiments import torch_networks

        torch.manual_seed(0)
        module = torch_networks.build(self.model)
        *_, last_bias = module.parameters()
        last_bias.data[0] = _LABEL_BIAS
        return module
