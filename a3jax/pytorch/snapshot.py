"""Calls a user's model on a copy of its state, so that nothing that it can reach is changed."""

import contextlib
import copy
import enum
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from a3jax.core.errors import InputError
from a3jax.core.outputs import WholeOutput
from a3jax.pytorch import places
from a3jax.pytorch.generators import LOCK, Generators, is_generator
from a3jax.pytorch.network import CPU, Network, set_modes
from a3jax.pytorch.reach import Reach, is_torchscript

# A write through one of these is not counted in a tensor's version.
_UNCOUNTED = {"data", "numpy", "batch_norm", "instance_norm"}


class Placement(enum.Enum):
    """The device and the floating-point type that a snapshot's tensors take, in order of preference."""

    AS_GIVEN = None, None
    FLOAT32 = None, torch.float32
    ON_CPU = CPU, torch.float32  # also for code that was written for a GPU, on a machine without one


class Snapshot:
    """A copy of all that a model can reach, in inference mode. Once *installed*, the model runs on it.

    Tensors and arrays are copied. Every other object stays itself and has its contents exchanged, so hooks,
    closures and optimisers still refer to what they did. Each call starts from the snapshot.

    Attributes:
        leaves: The copies. Calls get a working copy of these, which serves until one of them writes to it.
        copies_each_time: Whether a call has written to it, so that each now gets a new working copy.
        ever_reassigned: The attributes, globals and items that calls have set. See `places.reassigned`.
        has_unseen_layers: Whether the model has called a layer with buffers that the snapshot lacks.
        kept_training: The kinds of layer that were left in training mode.
        output_layout: The structure and shapes of the model's output at the last call.
    """

    # The `id` of the snapshot that last wrote its contents. A model and its surrogate may share layers.
    _last_written: ClassVar[int] = 0

    def __init__(self, model: Any, placement: Placement = Placement.AS_GIVEN) -> None:
        self.placement, (device, dtype) = placement, placement.value
        self.has_unseen_layers = self._is_installed = False
        self.has_whole_output = isinstance(model, WholeOutput)
        self.ever_reassigned: set[tuple[int, Any]] = set()
        self._network = network = Network(model, on_cpu=device is not None)
        with LOCK, torch.inference_mode(False):
            self.reach = reach = Reach(network)
            self._known_layers = set(map(id, reach.modules))
            self._is_compiled = any("_orig_mod" in layer._modules for layer in reach.modules)
            self._hides_writes = not _UNCOUNTED.isdisjoint(reach.names_in_code(users_only=True))
            # The default device is set for each thread, and the model may be called from another.
            # PyTorch 2.7's `get_default_device` fails once the default has been set back to None.
            self._has_default_device = torch.empty(0).device != CPU

            _, *unregistered = _outermost([*reach.modules, *filter(is_torchscript, reach.leaves)])
            weights = _loaded_weights([network, *unregistered])
            tensors = [*weights, *(leaf for leaf in reach.leaves if isinstance(leaf, torch.Tensor))]
            self.device = device or (tensors[0].device if tensors else CPU)
            self.weight_types = {weight.dtype for weight in weights if weight.is_floating_point()}
            network.widened = frozenset(self.weight_types - {dtype} if dtype else ())

            copies = _copies(reach.leaves, device, dtype)
            self.leaves = list(copies.values())
            self.generators = Generators(filter(is_generator, self.leaves), self.device)
            with self._real_state_set_aside() as contents:
                reach.write([places.with_copies(content, copies) for content in contents])
                network.others = nn.ModuleList(places.with_copies(unregistered, copies))
                self.kept_training = set_modes(network)
                self._contents = reach.read()
        self.start_again(copies_each_time=False)

    def start_again(self, copies_each_time: bool) -> None:
        """Drops the working copy."""
        self.copies_each_time = copies_each_time
        self._working: _WorkingCopy | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[Network]:
        """Swaps the snapshot in for the model's real state. A nested entry undoes what calls reassigned."""
        with LOCK, contextlib.ExitStack() as stack:
            if not self._is_installed:
                stack.enter_context(self._real_state_set_aside())
            if self._working is None:
                self._working, self._is_stale = _WorkingCopy(self.leaves, self._contents), True
            if self._is_stale or Snapshot._last_written != id(self):
                self.reach.write(self._working.contents)
                self._is_stale, Snapshot._last_written = False, id(self)
            if self.copies_each_time:
                stack.callback(self.start_again, True)
            yield self._network

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        with self.installed():
            logits = self.carry_on(images)
            self.note_reassigned()
            return logits

    def carry_on(self, images: torch.Tensor) -> torch.Tensor:
        """Calls the model in whatever state the last call left. The snapshot must be installed."""
        self._is_stale = True
        with self._guarding_unseen_layers():
            logits = self._network(images)
        self.output_layout, self._network.output_layout = self._network.output_layout, None
        return logits

    def note_reassigned(self) -> None:
        """Records what the model has reassigned since it was given the snapshot, which must be installed."""
        assert self._working is not None
        reassigned = places.reassigned(self._working.contents, self.reach.read())
        self._is_stale = bool(reassigned)
        self.ever_reassigned |= reassigned

    def discard_writes(self, thorough: bool = False) -> bool:
        """Returns whether calls have written to the working copy. If so, each gets a new one from now on."""
        if not (self._working and self._working.was_written_to(thorough or self._hides_writes)):
            return False
        self.start_again(copies_each_time=True)
        return True

    @contextlib.contextmanager
    def _real_state_set_aside(self) -> Iterator[list[Any]]:
        contents = self.reach.read()
        self._is_installed = self._is_stale = True
        try:
            with self.device if self._has_default_device else contextlib.nullcontext():
                yield contents
        finally:
            self.reach.write(contents)
            self._is_installed = False

    @contextlib.contextmanager
    def _guarding_unseen_layers(self) -> Iterator[None]:
        """Protects the buffers of layers that the snapshot lacks, such as those made within the call."""
        thread, guarded = threading.get_ident(), set()

        def guard(layer: nn.Module, _: Any) -> None:
            if id(layer) in self._known_layers or id(layer) in guarded or threading.get_ident() != thread:
                return
            buffers = layer._buffers
            if isinstance(buffers, dict) and (own := {k: v for k, v in buffers.items() if v is not None}):
                guarded.add(id(layer))
                stack.callback(lambda: layer._buffers.update(own))
                buffers.update({name: buffer.clone() for name, buffer in own.items()})
                self.has_unseen_layers = True
                if layer.training:
                    self.kept_training = sorted({*self.kept_training, type(layer).__name__})

        with contextlib.ExitStack() as stack:
            if self._is_compiled:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*global hooks")
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(guard))
            yield


class _WorkingCopy:
    """A snapshot's contents, with new copies of its leaves. Generators need none, since calls seed them."""

    def __init__(self, leaves: list[Any], contents: list[Any]) -> None:
        leaves = [leaf for leaf in leaves if not is_generator(leaf)]
        copies = _copies(leaves)
        self.contents = [content and places.with_copies(content, copies) for content in contents]
        pairs = zip(_tensors_and_arrays(leaves), _tensors_and_arrays(copies.values()), strict=True)
        self._watched = [(original, own, getattr(own, "_version", None)) for original, own in pairs]

    def was_written_to(self, thorough: bool) -> bool:
        """Whether any copy has changed. Unless `thorough`, only tensors with a new version are compared."""

        def differs(original: Any, own: Any, version: int | None) -> bool:
            if isinstance(own, np.ndarray):
                return own.tobytes() != original.tobytes()
            if own.layout != torch.strided or own.is_quantized:
                return own._version != version
            return (thorough or own._version != version) and not _are_equal(own, original)

        return any(differs(*watched) for watched in self._watched)


def _tensors_and_arrays(leaves: Iterable[Any]) -> Iterator[Any]:
    for leaf in leaves:
        yield from (*leaf.parameters(), *leaf.buffers()) if isinstance(leaf, nn.Module) else [leaf]


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    """The modules that are not a registered layer of another, such as an ensemble's members in a list."""
    layers = {id(layer) for module in modules for layer in module._modules.values()}
    return [module for module in modules if id(module) not in layers]


def _loaded_weights(modules: list[nn.Module]) -> list[torch.Tensor]:
    for module in modules:
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise InputError(
                    f"The module's {name.removeprefix('module.')} has no values yet. Load its weights first."
                )
    return [weight for module in modules for weight in module.parameters()]


def _copies(leaves: list[Any], device: Any = None, dtype: Any = None) -> dict[int, Any]:
    """Copies the leaves, keyed by `id`. Tensors that share memory still do, unless they are moved or cast."""
    shared: dict[int, Any] = {}

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        if is_generator(leaf):
            return copy.deepcopy(leaf)
        if isinstance(leaf, nn.Module):  # TorchScript, whose state is not in its attributes
            script = copy.deepcopy(leaf)
            for weight in script.parameters():
                weight.detach_()
            return script.to(device, dtype)
        is_dense = leaf.layout == torch.strided  # `deepcopy` fails on compressed sparse tensors
        tensor = copy.deepcopy(leaf.detach(), shared) if is_dense else leaf.detach().clone()
        tensor = tensor.to(device, dtype if leaf.is_floating_point() else None)
        if isinstance(leaf, nn.Parameter):
            return nn.Parameter(tensor, leaf.requires_grad)
        return tensor.requires_grad_(leaf.requires_grad and leaf.is_leaf)

    with torch.inference_mode(False):
        copies = {id(leaf): copied(leaf) for leaf in leaves}
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):  # binary networks keep their real weights in an attribute
            vars(copies[id(leaf)]).update(places.with_copies(vars(leaf), copies))
    return copies
