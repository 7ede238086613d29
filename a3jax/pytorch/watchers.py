"""Watches each PyTorch function that a module calls, to learn what its outputs don't show."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_GRADIENT_EDITS = {
    "detach": "detach()",
    "detach_": "detach_()",
    "register_hook": "a gradient hook",
    "gumbel_softmax": "gumbel_softmax",
}

_TINY = torch.finfo(torch.float32).tiny
_Function = Callable[[torch.Tensor], torch.Tensor]
# An *ending* is a model's last softmax or sigmoid. Each is given with its inverse, as far as rounding allows.
_ENDINGS: dict[str, tuple[_Function, _Function]] = {
    "softmax": (lambda z: z.softmax(1), lambda p: p.clamp(_TINY).log()),
    "sigmoid": (torch.sigmoid, lambda p: p.clamp(_TINY).log() - (1 - p).clamp(_TINY).log()),
}
_HALF_PRECISION = 0.01  # the share by which its rounding may move an output

_LAYERS = "conv", "linear", "mm", "matmul", "einsum", "attention", "lstm", "gru", "rnn"
_RANKINGS = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue"}
_READS = {"bool", "item", "tolist", "float", "int", "index", "setitem"}
_GUARDS = {"isnan", "isinf", "isfinite", "isneginf", "isposinf"}
_MOST_THRESHOLDS = 32  # for each image. More are a layer's activations


class Watcher(TorchFunctionMode):
    """Notes what a module does on the way to its logits.

    Attributes:
        edits: The ways in which it alters its gradient, such as `detach()`.
        coarse_rounding: The relative spacing of its numbers if it computes in less than float32, and else 0.
        reads_values: Whether it reads a tensor's value in Python.
        normalises: Whether it uses batch statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.edits: set[str] = set()
        self.coarse_rounding = 0.0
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
            if result.element_size() < 4:
                self.coarse_rounding = max(self.coarse_rounding, torch.finfo(result.dtype).eps)
            self.autocasts |= torch.is_autocast_enabled("cuda" if result.is_cuda else "cpu")
        return result


def custom_functions(logits: torch.Tensor) -> set[str]:
    """Names each `autograd.Function` on the way to the logits. These define their own gradients."""
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {f"the autograd.Function {n._forward_cls.__name__}" for n in seen if hasattr(n, "_forward_cls")}


class LastLayer(TorchFunctionMode):
    """Notes a call's last softmax, sigmoid or linear layer, so that a search can reach the logits there."""

    name = ""
    logits: torch.Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if args and name in (*_ENDINGS, "linear"):
            self.name, self.logits = name, result if name == "linear" else args[0]
        return result

    def ending(self, outputs: torch.Tensor, rounding: float) -> str | None:
        """The noted layer's name, if it gave these outputs. "linear" means that a lone output is a logit."""
        if not self.name or (self.name == "softmax") == (outputs.shape[1] == 1):
            return None
        return self.name if self._explains(outputs, rounding).all() else None

    def behind(self, outputs: torch.Tensor, ending: str) -> torch.Tensor:
        """The logits behind the ending. Rows that the module made in another way go through its inverse."""
        undone = _ENDINGS[ending][1](outputs)
        if self.name != ending or self.logits.numel() != outputs.numel():
            return undone
        return torch.where(self._explains(outputs, _HALF_PRECISION), self._shaped_like(outputs), undone)

    def _explains(self, outputs: torch.Tensor, rounding: float) -> torch.Tensor:
        """For each row, whether the noted layer gave these outputs, to within `rounding`."""
        if self.logits.numel() != outputs.numel():
            return outputs.new_zeros((), dtype=torch.bool)
        logits = self._shaped_like(outputs).detach()
        ended = _ENDINGS[self.name][0](logits) if self.name in _ENDINGS else logits
        return torch.isclose(ended, outputs, rounding, _TINY).all(1, keepdim=True)

    def _shaped_like(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.logits.reshape(outputs.shape).to(outputs)


class _Stage(enum.IntEnum):
    """What a tensor comes from."""

    CONSTANT = 0
    PIXELS = 1  # a branch on these only guards or scales the input
    FEATURES = 2
    CHOICE = 3


class ChoiceWatcher(TorchFunctionMode):
    """Notes whether an index, a mask or a Python branch from a layer's output goes on to matter."""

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
