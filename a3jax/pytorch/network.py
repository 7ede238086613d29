"""A user's model as a module in inference mode, from images to a float32 matrix of logits."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from a3jax.core.errors import InputError
from a3jax.core.outputs import OutputLayout, WholeOutput, as_tree
from a3jax.pytorch.reach import is_torchscript

CPU = torch.device("cpu")
_CASTS = {getattr(torch.Tensor, name) for name in ("half", "bfloat16", "double", "to", "type")}


class Network(nn.Module):
    """Wraps a module or any function of a tensor. For a `WholeOutput`, the matrix holds all its outputs.

    Saved runs hold a hash of this class's name and of its flags, so those must stay.

    Attributes:
        others: The modules that it calls and has not registered, so that an export knows their weights.
        widened: The types of the weights that have been turned into float32.
        output_layout: The structure and shapes of what the last call took from the module.
    """

    others: nn.ModuleList

    def __init__(self, module: Any, on_cpu: bool) -> None:
        super().__init__()
        self._is_whole = isinstance(module, WholeOutput)
        self.module, self._on_cpu = module.model if self._is_whole else module, on_cpu
        self.output_layout: Any = None
        self.widened: frozenset[torch.dtype] = frozenset()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        has_moved = self._on_cpu or self.widened
        with _FollowingWeights(self._on_cpu, self.widened) if has_moved else contextlib.nullcontext():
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


class _FollowingWeights(TorchFunctionMode):
    """Adapts a module's code to weights that were turned into float32, or moved to the CPU.

    Casts to the weights' old types are skipped, as are moves to a GPU if the weights are on the CPU. Like
    any mode, it also turns off PyTorch's fused attention, which has no decomposition.
    """

    def __init__(self, on_cpu: bool, widened: frozenset[torch.dtype]) -> None:
        super().__init__()
        self._on_cpu, self._widened = on_cpu, widened

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_exporting():  # which can't follow `.data`
            if function == torch.Tensor.data.__get__:
                return args[0].detach()
            if function == torch.Tensor.data.__set__:
                if not isinstance(args[0], nn.Parameter):
                    raise NotImplementedError("assigning to .data is supported only for parameters")
                args[0].detach().copy_(args[1])
                return None
        if self._on_cpu:
            if function is torch.Tensor.cuda:
                return args[0]
            args = list(map(_cpu_for_gpu, args))
            kwargs = {name: _cpu_for_gpu(value) for name, value in (kwargs or {}).items()}
        result = function(*args, **kwargs or {})
        if function in _CASTS and isinstance(result, torch.Tensor) and result.dtype in self._widened:
            return args[0].float() if result.device == args[0].device else args[0].float().to(result.device)
        return result


def _cpu_for_gpu(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] in ("cuda", "mps")
    return CPU if is_gpu else value


def set_modes(network: Network) -> list[str]:
    """Puts the model in inference mode, and returns the names of the layers that stay in training mode.

    Those are the ones within a module that is already in inference mode, as in Monte Carlo dropout. That
    holds inside a new wrapper too, which starts in training mode.
    """
    is_module = isinstance(network.module, nn.Module)
    roots = [network.module, *network.others] if is_module else list(network.others)
    settled = [module for root in roots for module in root.modules() if not _trains(module)]
    if is_module and not _trains(network.module):
        settled += network.others
    deliberate = {id(layer): layer for module in settled for layer in module.modules() if _trains(layer)}
    for root in filter(_trains, roots):
        for layer in filter(_trains, root.modules()):
            layer.training = False
        with contextlib.suppress(NotImplementedError):  # an exported program's mode is fixed
            root.eval()
    for layer in deliberate.values():
        layer.training = True
    for layer in network.modules():
        _bypass_wrapper(layer)
    return sorted({type(layer).__name__ for layer in deliberate.values() if not layer._modules})


def _trains(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # frozen TorchScript has no mode


def _bypass_wrapper(layer: nn.Module) -> None:
    """Makes `DataParallel` and `torch.compile` call straight through."""
    if is_torchscript(layer):
        return
    vars(layer)["_compiled_call_impl"] = None
    if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel):
        vars(layer)["forward"] = layer.module.__call__
    elif "_orig_mod" in layer._modules:
        vars(layer)["forward"] = layer._orig_mod.__call__
