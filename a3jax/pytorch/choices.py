"""Watches a module that runs in PyTorch for hard choices, which the search can't force there."""

import enum
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from a3jax.pytorch.probe import noise_images
from a3jax.pytorch.runner import Runner

_LAYERS = "conv", "linear", "mm", "matmul", "einsum", "attention", "lstm", "gru", "rnn"
_RANKINGS = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue"}
_READS = {"bool", "item", "tolist", "float", "int", "index", "setitem"}
_GUARDS = {"isnan", "isinf", "isfinite", "isneginf", "isposinf"}
_MOST_THRESHOLDS = 32  # for each image. More are a layer's activations


class _Stage(enum.IntEnum):
    CONSTANT = 0
    PIXELS = 1  # a branch on these only guards or scales the input
    FEATURES = 2
    CHOICE = 3


def makes_hard_choices(runner: Runner) -> bool:
    """Whether an index, a mask or a Python branch that comes from a layer's output goes on to matter."""
    images = torch.from_numpy(noise_images(runner.shape))
    watcher = _Watcher(images)
    with runner.running(0), watcher:
        runner(images)
    return watcher.saw_choice


class _Watcher(TorchFunctionMode):
    def __init__(self, images: torch.Tensor) -> None:
        super().__init__()
        # It holds each tensor, so that no other takes its id.
        self._stages = {id(images): (_Stage.PIXELS, images)}
        self._few, self.saw_choice = _MOST_THRESHOLDS * len(images), False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").strip("_")
        known = [self._stages[id(x)][0] for x in tree_leaves((args, kwargs)) if id(x) in self._stages]
        stage = max(known, default=_Stage.CONSTANT)
        if stage is _Stage.PIXELS and any(layer in name for layer in _LAYERS):
            stage = _Stage.FEATURES
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if name in _READS and not outputs:
            self.saw_choice |= stage is _Stage.CHOICE or (stage is _Stage.FEATURES and name != "setitem")
        for output in outputs if stage and name not in _GUARDS else ():
            if output.is_floating_point() or output.is_complex():
                self.saw_choice |= stage is _Stage.CHOICE
            elif stage is _Stage.FEATURES and (name in _RANKINGS or output.numel() <= self._few):
                self._stages[id(output)] = _Stage.CHOICE, output
                continue
            self._stages[id(output)] = stage, output
        return result
