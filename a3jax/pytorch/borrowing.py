"""Lends out a user's model in inference mode, and gives it back unchanged."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from a3jax.core.errors import InputError
from a3jax.pytorch import generators, writes
from a3jax.pytorch.network import CPU, Network
from a3jax.pytorch.reach import Reach, is_torchscript, replaced_in


class Loan:
    """A snapshot of all that a model can reach, which stands in for the real state while the model is lent.

    Tensors and arrays are copied. Every other object stays itself and has its contents exchanged, so hooks,
    closures and optimisers still refer to what they did. Each call starts from the snapshot.

    Attributes:
        leaves: The copies.
        copies_each_time: Whether each call gets copies of those, for a model that writes to them.
        was_rebound: Whether the last call set an attribute, a global or an item.
        ever_rebound: All those that calls have set, as `writes.rebound` names them.
        has_strangers: Whether it has called a layer with buffers that the snapshot lacks.
        kept_training: The layers that were left in training mode.
        output_layout: That of the model's output at the last call.
    """

    def __init__(self, model: Any, *, on_cpu: bool = False, in_float32: bool = False) -> None:
        self.copies_each_time = self._is_lent = self.was_rebound = self.has_strangers = False
        self.ever_rebound: set[tuple[int, Any]] = set()
        self._spare: writes.Spare | None = None
        self.output_layout: Any = None
        self._network = Network(model, on_cpu)
        with generators.LOCK, torch.inference_mode(False):
            self.reach = reach = Reach(self._network)
            hidden = _outermost([*reach.modules, *filter(is_torchscript, reach.leaves)])[1:]
            self._known = set(map(id, reach.modules))
            self._is_compiled = any("_orig_mod" in layer._modules for layer in reach.modules)
            modules = [self._network, *hidden]
            _refuse_unloaded(modules)
            weights = [weight for module in modules for weight in module.parameters()]
            tensors = [*weights, *(leaf for leaf in reach.leaves if isinstance(leaf, torch.Tensor))]
            self.device = tensors[0].device if tensors and not on_cpu else CPU
            self.weight_types = {weight.dtype for weight in weights if weight.is_floating_point()}
            if in_float32:
                self._network.widened = frozenset(self.weight_types - {torch.float32})

            copies = _copies(reach.leaves, CPU if on_cpu else None, torch.float32 if in_float32 else None)
            self.leaves = list(copies.values())
            self._contents = [replaced_in(content, copies) for content in reach.read()]
            self.generators = generators.Generators(filter(generators.is_generator, self.leaves), self.device)
            # That setting belongs to the caller's thread, and the model may be called from another.
            # PyTorch 2.7's `get_default_device` fails once the default has been set back to None.
            self._places_new_tensors = torch.empty(0).device != CPU
            with self.lent() as network:
                network.others = nn.ModuleList(replaced_in(hidden, copies))
                self.kept_training = _set_modes(network)
                self._contents = reach.read()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if self.copies_each_time:
            with self.lent():
                return self.carry_on(images)
        self._spare = self._spare or writes.Spare(self.leaves, self.reach)
        with contextlib.nullcontext() if self._is_lent else self.lent():
            if self.was_rebound:
                self.reach.write(self._contents)
            self.was_rebound = True  # in case the call fails
            logits = self.carry_on(images)
            self.note_rebound(self._contents)
            return logits

    def carry_on(self, images: torch.Tensor) -> torch.Tensor:
        """While the model is lent: a call from whatever state the last one left."""
        strangers: list[tuple[str, bool]] = []
        with writes.guarding_strangers(self._known, strangers, self._is_compiled):
            logits = self._network(images)
        if strangers:
            self.has_strangers = True
            self.kept_training = sorted(
                {*self.kept_training, *(kind for kind, trains in strangers if trains)}
            )
        self.output_layout, self._network.output_layout = self._network.output_layout, None
        return logits

    def note_rebound(self, before: list[Any]) -> None:
        """While the model is lent: compares what it holds with an earlier reading."""
        rebound = writes.rebound(before, self.reach.read())
        self.was_rebound = bool(rebound)
        self.ever_rebound |= rebound

    def undo_writes(self) -> bool:
        """Whether calls have written to the snapshot's tensors. If so, each gets copies from now on."""
        if not (self._spare and self._spare.undo_writes()):
            return False
        self.copies_each_time, self._spare = True, None
        return True

    @contextlib.contextmanager
    def lent(self, copies: dict[int, Any] | None = None) -> Iterator[Network]:
        """`copies` is from `copied_leaves`, for a caller that wants to see what becomes of them."""
        if copies is None and self.copies_each_time:
            copies = self.copied_leaves()
        contents = [replaced_in(content, copies) for content in self._contents] if copies else self._contents
        with generators.LOCK, self.device if self._places_new_tensors else contextlib.nullcontext():
            before, was_lent, self._is_lent = self.reach.read(), self._is_lent, True
            try:
                self.reach.write(contents)
                yield self._network
            finally:
                self.reach.write(before)
                self._is_lent = was_lent

    def copied_leaves(self) -> dict[int, Any]:
        """By the `id` of each leaf. Generators are left out, since every call seeds them."""
        return _copies([leaf for leaf in self.leaves if not generators.is_generator(leaf)])


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those that are not a registered layer of another, such as an ensemble's members in a plain list."""
    layers = {id(layer) for module in modules for layer in module._modules.values()}
    return [module for module in modules if id(module) not in layers]


def _refuse_unloaded(modules: list[nn.Module]) -> None:
    for module in modules:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise InputError(
                    f"The module's {name.removeprefix('module.')} has no values yet. Load its weights first."
                )


def _set_modes(network: Network) -> list[str]:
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


def _copies(leaves: list[Any], device: Any = None, dtype: Any = None) -> dict[int, Any]:
    """By the `id` of each leaf. Tensors that share their memory still do, unless they move or widen."""
    shared: dict[int, Any] = {}

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        if generators.is_generator(leaf):
            return generators.copy_of(leaf)
        if isinstance(leaf, nn.Module):  # TorchScript, whose state is not in its attributes
            script = copy.deepcopy(leaf)
            for weight in script.parameters():
                weight.detach_()
            return script.to(device, dtype)
        tensor = copy.deepcopy(leaf.detach(), shared).to(device, dtype if leaf.is_floating_point() else None)
        if isinstance(leaf, nn.Parameter):
            return nn.Parameter(tensor, leaf.requires_grad)
        return tensor.requires_grad_(leaf.requires_grad and leaf.is_leaf)

    with torch.inference_mode(False):
        copies = {id(leaf): copied(leaf) for leaf in leaves}
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):  # binary networks keep their real weights in an attribute
            vars(copies[id(leaf)]).update(replaced_in(vars(leaf), copies))
    return copies
