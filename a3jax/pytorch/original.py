"""A converted model, which can still be called in PyTorch: for the verdict, and from the host's loop."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from a3jax.core.errors import InputError
from a3jax.core.original import Original
from a3jax.core.outputs import OutputLayout
from a3jax.pytorch.callback import as_array, as_tensor
from a3jax.pytorch.probing import ROUNDING, SEEDS_TRIED, gap
from a3jax.pytorch.runner import Runner, gradient_of
from a3jax.pytorch.watchers import ChoiceWatcher

# A backward pass and cuDNN's workspace take about as much again as the tensors that the forward pass saves.
_BYTES_PER_SAVED_BYTE = 2.5


@dataclasses.dataclass(frozen=True, eq=False)
class TorchOriginal(Original):
    """Implements `Original` for PyTorch. Calling it runs `function`, which is the model in JAX.

    `for_evaluation` puts `in_evaluation` in the place of `function`.
    """

    function: Callable[..., jax.Array]
    in_evaluation: Callable[..., jax.Array]
    weights: list[Any]
    runner: Runner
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
        runner, states = self.runner, self.runner.snapshot.generators.states

        def all_draws() -> np.ndarray:
            images = as_tensor(points, runner.snapshot.device)
            return torch.cat([self._outputs(images) for _ in range(draws)]).numpy(force=True)

        with runner.running(seed):
            before, outputs = states(), all_draws()
            is_suspect = not runner.is_random and states() != before
        # Some networks draw a number at every call and never use it, so they get only one more seed.
        for other in range(1, 2 if runner.draws else SEEDS_TRIED) if is_suspect else ():
            with runner.running(seed + other):
                if gap(all_draws(), outputs) > ROUNDING:
                    raise InputError(
                        "The module is random on some inputs, though it was not on the first few, so it has "
                        "to be evaluated as a randomised model. Pass `a3jax.from_torch(module, "
                        "images.shape[1:], channels_first=True, stochastic=True)`, and a new folder if the "
                        "run is saved."
                    )
        return outputs.reshape(draws, len(points), outputs.shape[1])

    def search_pass(
        self, points: Any, seed: int, precision: str, slopes_of: Callable[[Any], Any] | None
    ) -> tuple[Any, Any]:
        runner, device = self.runner, self.runner.snapshot.device
        has_gradient = slopes_of is not None and not runner.why_no_gradient

        def work(precision: str) -> tuple[Any, Any]:
            with runner.running(seed, precision):
                images = as_tensor(points, device).requires_grad_(has_gradient)
                outputs = self._outputs(images, self.searches_logits)
                found = as_array(outputs, points)
                if slopes_of is None:
                    return found, None
                slopes = as_tensor(slopes_of(found), device)
                return found, as_array(gradient_of(outputs, images, slopes), points)

        return runner.in_working_precision(precision, work)

    def rows_that_fit(self, host_bytes: float) -> float:
        runner, device, free = self.runner, self.runner.snapshot.device, host_bytes
        if device.type == "cuda":  # JAX has claimed its share, and PyTorch can reuse what it has reserved
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
        images = torch.from_numpy(runner.inputs.noise()[:2]).requires_grad_(not runner.why_no_gradient)
        saved_bytes = {images.data_ptr(): images.nbytes}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            is_weight = (tensor if tensor._base is None else tensor._base).is_leaf
            if not is_weight and tensor.layout == torch.strided:
                saved_bytes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        # `torch.func` forbids these hooks. The batch is then halved if it turns out not to fit.
        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with contextlib.suppress(RuntimeError), runner.running(0), hooks:
            runner(images)
        return free / (_BYTES_PER_SAVED_BYTE * sum(saved_bytes.values()) / len(images))

    def makes_hard_choices(self) -> bool:
        images = torch.from_numpy(self.runner.inputs.noise())
        with self.runner.running(0), ChoiceWatcher(images) as watcher:
            self.runner(images)
        return watcher.saw_choice

    @property
    def output_layout(self) -> OutputLayout:
        return self.runner.output_layout

    @property
    def is_on_host(self) -> bool:
        return self.runner.snapshot.device.type == "cpu"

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
        return self.runner.seen.coarse_rounding

    @property
    def kept_training(self) -> list[str]:
        return self.runner.snapshot.kept_training

    def _outputs(self, images: torch.Tensor, behind_ending: bool = False) -> torch.Tensor:
        shape, channels_first = self.runner.inputs
        images = images.reshape(len(images), *shape)  # greyscale may have no channel axis
        outputs = self.runner(images if channels_first else images.movedim(-1, 1), behind_ending)
        if outputs.shape[1] > 1:
            return outputs
        if self.is_probability and not behind_ending:
            return torch.cat([1 - outputs, outputs], 1)
        return torch.cat([-outputs / 2, outputs / 2], 1)
