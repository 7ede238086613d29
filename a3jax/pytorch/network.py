"""A user's model as a module from images to a float32 matrix of logits."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from a3jax.core.errors import InputError
from a3jax.core.outputs import OutputLayout, WholeOutput, as_tree

CPU = torch.device("cpu")
_CASTS = {getattr(torch.Tensor, name) for name in ("half", "bfloat16", "double", "to", "type")}


class Network(nn.Module):
    """`module` may be any function of a tensor. Of a `WholeOutput`, the matrix holds all that it returns.

    Attributes:
        others: The modules that it calls and has not registered, so that an export knows their weights.
        widened: The types of the weights that have been turned into float32.
        output_layout: That of what the last call took from the module.
    """

    others: nn.ModuleList

    def __init__(self, module: Any, on_cpu: bool) -> None:
        super().__init__()
        self._is_whole = isinstance(module, WholeOutput)
        self.module, self._on_cpu = module.model if self._is_whole else module, on_cpu
        self.output_layout: Any = None
        self.widened: frozenset[torch.dtype] = frozenset()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with contextlib.ExitStack() as modes:
            if self._on_cpu or self.widened:
                modes.enter_context(_Float32(self.widened))
            if self._on_cpu:
                modes.enter_context(_OnCpu())
                modes.enter_context(_TraceableData())
            outputs = self.module(images.clone())  # the module may work in place
            logits = (self._flattened if self._is_whole else self._matrix)(outputs, len(images))
        # An older export records even a needless cast, which would hide a final softmax.
        return logits if logits.dtype == torch.float32 else logits.float()

    def _matrix(self, outputs: Any, count: int) -> torch.Tensor:
        logits = _logits(outputs)
        is_vector = logits.numel() == count and logits.ndim < 2
        if logits.ndim < 2 and count == 1:  # after a bare squeeze()
            logits = logits[None] if logits.ndim else logits[None, None]
        elif logits.shape == (count,):
            logits = logits[:, None]
        if logits.ndim != 2 or len(logits) != count or not logits.is_floating_point():
            raise InputError(
                f"For {count} images the module returns {logits.dtype} shaped {tuple(logits.shape)}. "
                f"It must return floating-point logits shaped ({count}, classes)."
            )
        self.output_layout = OutputLayout.of(logits[:, 0] if is_vector else logits, count)
        return logits

    def _flattened(self, outputs: Any, count: int) -> torch.Tensor:
        outputs = as_tree(outputs)
        self.output_layout = OutputLayout.of(outputs, count)
        return torch.cat([part.reshape(count, -1).float() for part in jax.tree.leaves(outputs)], 1)


def _logits(outputs: Any) -> torch.Tensor:
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    if isinstance(logits, tuple | list) and len(logits) == 1:
        (logits,) = logits
    if not isinstance(logits, torch.Tensor):
        first = next(iter(outputs), 0) if isinstance(outputs, Mapping) else 0
        raise InputError(
            f"The module returns a {type(outputs).__name__}, and a3jax can't tell which part is the logits. "
            f"Pick them out, as in `lambda x: model(x)[{first!r}]`, or evaluate the module with a goal."
        )
    return logits.dequantize() if logits.is_quantized else logits


class _Float32(TorchFunctionMode):
    """Skips casts to the types that the weights had.

    Any mode also turns off PyTorch's fused attention, which has no decomposition.
    """

    def __init__(self, widened: frozenset[torch.dtype]) -> None:
        super().__init__()
        self._widened = widened

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _CASTS and isinstance(result, torch.Tensor) and result.dtype in self._widened:
            return args[0].float() if result.device == args[0].device else args[0].float().to(result.device)
        return result


class _OnCpu(TorchFunctionMode):
    """Skips moves to a GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        options = {name: _on_cpu(value) for name, value in (kwargs or {}).items()}
        return function(*map(_on_cpu, args), **options)


def _on_cpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] in ("cuda", "mps")
    return CPU if is_gpu else value


class _TraceableData(TorchFunctionMode):
    """Respells `.data` during the export, which can't follow it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_exporting():
            if function == torch.Tensor.data.__get__:
                return args[0].detach()
            if function == torch.Tensor.data.__set__:
                if not isinstance(args[0], nn.Parameter):
                    raise NotImplementedError("assigning to .data is supported only for parameters")
                args[0].detach().copy_(args[1])
                return None
        return function(*args, **kwargs or {})
