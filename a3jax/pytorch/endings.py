"""Reaches the logits behind a module's final softmax or sigmoid, while it runs in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TINY = torch.finfo(torch.float32).tiny
_Function = Callable[[torch.Tensor], torch.Tensor]
# Each ending, and what undoes it as far as rounding allows.
_ENDINGS: dict[str, tuple[_Function, _Function]] = {
    "softmax": (lambda z: z.softmax(1), lambda p: p.clamp(_TINY).log()),
    "sigmoid": (torch.sigmoid, lambda p: p.clamp(_TINY).log() - (1 - p).clamp(_TINY).log()),
}
_HALF_PRECISION = 0.01


class LastLayer(TorchFunctionMode):
    """Notes a call's last softmax, sigmoid or linear layer, and the logits there."""

    name = ""
    logits: torch.Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if args and name in (*_ENDINGS, "linear"):
            self.name, self.logits = name, result if name == "linear" else args[0]
        return result

    def ending(self, outputs: torch.Tensor, rounding: float) -> str | None:
        """Its name, if that layer gave these outputs. A linear layer tells that one output is a logit."""
        if not self.name or (self.name == "softmax") == (outputs.shape[1] == 1):
            return None
        return self.name if self._explains(outputs, rounding).all() else None

    def behind(self, outputs: torch.Tensor, ending: str) -> torch.Tensor:
        """The logits. A module may return some rows in another way, as when it rejects an image."""
        undone = _ENDINGS[ending][1](outputs)
        if self.name != ending or self.logits.numel() != outputs.numel():
            return undone
        return torch.where(self._explains(outputs, _HALF_PRECISION), self._shaped_like(outputs), undone)

    def _explains(self, outputs: torch.Tensor, rounding: float) -> torch.Tensor:
        if self.logits.numel() != outputs.numel():
            return outputs.new_zeros((), dtype=torch.bool)
        logits = self._shaped_like(outputs).detach()
        ended = _ENDINGS[self.name][0](logits) if self.name in _ENDINGS else logits
        return torch.isclose(ended, outputs, rounding, _TINY).all(1, keepdim=True)

    def _shaped_like(self, outputs: torch.Tensor) -> torch.Tensor:
        return self.logits.reshape(outputs.shape).to(outputs)
