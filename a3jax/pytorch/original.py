"""A converted model, which can still be called in PyTorch: for the verdict, and from the host's loop."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from a3jax.core.original import Original
from a3jax.core.outputs import OutputLayout
from a3jax.pytorch import choices
from a3jax.pytorch.inputs import Inputs
from a3jax.pytorch.runner import Runner

# A backward pass and cuDNN's workspace take about as much again as the tensors that the forward pass saves.
_BYTES_PER_SAVED_BYTE = 2.5


@dataclasses.dataclass(frozen=True, eq=False)
class TorchOriginal(Original):
    function: Callable[..., jax.Array]
    in_evaluation: Callable[..., jax.Array]
    weights: list[Any]
    runner: Runner
    inputs: Inputs
    is_translated: bool = False
    is_probability: bool = False
    keeps_ending: bool = False

    def __call__(self, params: Any, images: Any, key: jax.Array | None = None) -> jax.Array:
        return self.function(params, images, *() if key is None else (key,))

    def has(self, params: Any) -> bool:
        leaves = jax.tree.leaves(params)
        return len(leaves) == len(self.weights) and all(map(operator.is_, leaves, self.weights))

    def for_evaluation(self) -> Original:
        return dataclasses.replace(self, function=self.in_evaluation)

    def as_pair(self, function: Callable[..., jax.Array]) -> Original:
        return dataclasses.replace(self, function=function, in_evaluation=function, is_probability=True)

    def for_goal_function(self) -> Original:
        return dataclasses.replace(self, keeps_ending=True)

    def outputs(self, points: np.ndarray, seed: int, draws: int) -> np.ndarray:
        def work() -> np.ndarray:
            images = as_tensor(points, self.runner.loan.device)
            return torch.stack([self._outputs(images) for _ in range(draws)]).numpy(force=True)

        return self.runner.repeatable(seed, work)

    def search_pass(
        self, points: Any, seed: int, precision: str, slopes_of: Callable[[Any], Any] | None
    ) -> tuple[Any, Any]:
        runner, device = self.runner, self.runner.loan.device
        has_gradient = slopes_of is not None and not runner.why_no_gradient

        def work(precision: str) -> tuple[Any, Any]:
            with runner.running(seed, precision):
                images = as_tensor(points, device).requires_grad_(has_gradient)
                outputs = self._outputs(images, self.searches_logits)
                found = as_array(outputs, points)
                if slopes_of is None:
                    return found, None
                slopes = as_tensor(slopes_of(found), device)
                return found, as_array(runner.gradient(images, outputs, slopes), points)

        return runner.in_working_precision(precision, work)

    def rows_that_fit(self, host_bytes: float) -> float:
        device, free = self.runner.loan.device, host_bytes
        if device.type == "cuda":  # JAX has claimed its share, and PyTorch can reuse what it has reserved
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
        return free / (_BYTES_PER_SAVED_BYTE * self.runner.saved_bytes())

    @property
    def output_layout(self) -> OutputLayout:
        return self.runner.output_layout

    @property
    def is_on_host(self) -> bool:
        return self.runner.loan.device.type == "cpu"

    @property
    def precisions(self) -> set[str]:
        return self.runner.precisions

    @property
    def fails_in_bfloat16(self) -> bool:
        return bool(self.runner.autocast_failure)

    @property
    def late_notes(self) -> list[str]:
        runner, notes = self.runner, []
        if runner.autocast_failure:
            notes.append(
                f"The module failed under torch.autocast ({runner.autocast_failure}), so from then on the "
                "search used tf32 in place of bfloat16."
            )
        if runner.changed_late:
            note = "The module changes its own state on some inputs, and each change was undone."
            if runner.one_at_a_time:
                note += " From the first change on, it was called on one image at a time."
            notes.append(note)
        return notes

    @property
    def searches_logits(self) -> bool:
        return self.runner.ends_in_probabilities and not self.keeps_ending

    @property
    def coarse_rounding(self) -> float:
        return self.runner.coarse_rounding

    def makes_hard_choices(self) -> bool:
        return choices.makes_hard_choices(self.runner)

    @property
    def kept_training(self) -> list[str]:
        return self.runner.loan.kept_training

    def _outputs(self, images: torch.Tensor, behind_ending: bool = False) -> torch.Tensor:
        images = images.reshape(len(images), *self.inputs.shape)  # greyscale may have no channel axis
        outputs = self.runner(images if self.inputs.channels_first else images.movedim(-1, 1), behind_ending)
        if outputs.shape[1] > 1:
            return outputs
        if self.is_probability and not behind_ending:
            return torch.cat([1 - outputs, outputs], 1)
        return torch.cat([-outputs / 2, outputs / 2], 1)


def as_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """On that device, and without a copy if the array is there already."""
    if isinstance(array, jax.Array) and len(array.devices()) == 1 and _are_alike(array, device):
        return torch.from_dlpack(array).to(device)
    return torch.from_numpy(np.array(array)).to(device)


def as_array(tensor: torch.Tensor, like: Any) -> Any:
    """Placed as `like` is. Between two GPU libraries nothing passes through the host."""
    tensor = tensor.detach().contiguous()
    if tensor.is_cuda and isinstance(like, jax.Array) and _are_alike(like, tensor.device):
        with torch.cuda.device(tensor.device):  # PyTorch exports only from the current device
            return jax.device_put(jnp.from_dlpack(tensor), like.sharding)
    return tensor.numpy(force=True)


def _are_alike(array: jax.Array, device: torch.device) -> bool:
    return bool(next(iter(array.devices())).platform == {"cuda": "gpu"}.get(device.type, device.type))
