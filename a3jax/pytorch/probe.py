"""Runs a module in PyTorch on a few images, to learn what an exported graph would leave out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from a3jax.pytorch.generators import Generators

# Logits that should be equal may differ by this share of their size.
ROUNDING = 1e-5

# A draw that picks a branch can come out the same a few times running.
SEEDS_TRIED = 30
_GRADIENT_EDITS = {
    "detach": "detach()",
    "detach_": "detach_()",
    "register_hook": "a gradient hook",
    "gumbel_softmax": "gumbel_softmax",
}


def noise_images(shape: tuple[int, ...]) -> np.ndarray:
    """Three, of which one has many pixels at 0 and 1."""
    noise, ranges = np.random.default_rng(0), [(0, 1), (-0.5, 1.5), (0.1, 0.5)]
    return np.array([noise.uniform(*limits, shape).clip(0, 1) for limits in ranges], np.float32)


class Probe:
    """Noise images, and the module's answers to them. `call` leaves the seeding to this class."""

    def __init__(
        self, call: Callable[[torch.Tensor], torch.Tensor], generators: Generators, shape: tuple[int, ...]
    ) -> None:
        self._call, self._generators, self.images = call, generators, noise_images(shape)
        self.logits, before, after = self._watching_generators(self.images, 0)
        self.draws = before != after
        self.is_random = self.draws and any(
            gap(self.run(self.images, seed), self.logits) for seed in range(1, SEEDS_TRIED)
        )
        # A module that seeds the generator by itself leaves it in the same state, whatever it found.
        self.export_records_draws = (
            self.draws
            and before[1] == after[1]
            and self._watching_generators(self.images, 1)[2][0] != after[0]
        )

    def run(self, images: np.ndarray, seed: int = 0) -> np.ndarray:
        with self._generators.seeded(seed):
            return self._call(torch.from_numpy(images)).numpy(force=True)

    def repeats(self) -> bool:
        """Whether the same images and seed give the same logits."""
        return gap(self.run(self.images), self.logits) <= ROUNDING

    def takes_one_image(self) -> bool:
        try:
            self.run(self.images[:1])
        except Exception:  # as after a bare squeeze(), which drops the batch axis too
            return False
        return True

    def batch_effect(self) -> float:
        """How far other images in the batch move an image's logits, as a share of their size."""
        first, logits = self.images[:1], self.logits[:1]
        neighbours = [first, 0.02 * first, 1 - 0.02 * first]
        gaps = [gap(self.run(np.concatenate([first, other, other]))[:1], logits) for other in neighbours]
        if self.draws and not self.is_random:  # noise from a fixed seed goes by the place in the batch
            gaps.append(gap(self.run(self.images[::-1].copy())[-1:], logits))
        return max(gaps)

    def _watching_generators(self, images: np.ndarray, seed: int) -> tuple[np.ndarray, Any, Any]:
        with self._generators.seeded(seed):
            before = self._generators.states()
            return self._call(torch.from_numpy(images)).numpy(force=True), before, self._generators.states()


def pulled_back(logits: torch.Tensor, images: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor | None:
    """The gradient of the logits, weighted by `slopes`, or None if no path leads back to the images."""
    if logits.requires_grad:
        # Naming the inputs spares the weights' gradients, but a reentrant checkpoint forbids it.
        is_checkpointed = any(name.endswith("CheckpointFunction") for name in custom_functions(logits))
        logits.backward(slopes.to(logits.device), inputs=None if is_checkpointed else [images])
    return images.grad


def gap(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the row's size, which a class masked with -1e9 doesn't set."""
    finite = np.isfinite(expected)
    if not np.array_equal(
        np.where(np.isfinite(found), 0, found), np.where(finite, 0, expected), equal_nan=True
    ):
        return np.inf
    found, expected = np.where(finite, found, 0), np.where(finite, expected, 0)
    typical = np.maximum(np.abs(expected.max(1)), np.median(np.abs(expected), 1))
    return float(
        np.max(np.abs(found - expected) / np.maximum(np.abs(expected), typical[:, None]).clip(1e-30))
    )


class Watcher(TorchFunctionMode):
    """Notes what a module does on the way to its logits.

    Attributes:
        edits: What it does to a gradient's path, other than computing along it.
        resolution: The relative spacing of the coarsest floating-point numbers that it computes.
        reads_values: Whether it reads a tensor's value in Python.
        normalises: Whether it uses batch statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.edits: set[str] = set()
        self.resolution = 0.0
        self.autocasts = self.reads_values = self.normalises = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), kwargs or {}
        self.reads_values |= name in ("__bool__", "__float__", "__int__", "item")
        self.normalises |= name == "batch_norm" and bool(options.get("training"))
        if any(isinstance(x, torch.Tensor) and x.requires_grad for x in args):
            if function == torch.Tensor.data.__get__:
                self.edits.add(".data")
            elif edit := _GRADIENT_EDITS.get(name):
                self.edits.add(edit)
            elif not torch.is_grad_enabled():
                self.edits.add("no_grad()")
        result = function(*args, **options)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.resolution = max(self.resolution, torch.finfo(result.dtype).eps)
            self.autocasts |= torch.is_autocast_enabled("cuda" if result.is_cuda else "cpu")
        return result


def custom_functions(logits: torch.Tensor) -> set[str]:
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {f"the autograd.Function {n._forward_cls.__name__}" for n in seen if hasattr(n, "_forward_cls")}
