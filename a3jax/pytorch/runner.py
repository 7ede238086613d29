"""Runs a model in PyTorch so that its logits depend on the images and a seed, and on nothing else."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from a3jax.core.errors import InputError, out_of_memory
from a3jax.core.outputs import OutputLayout
from a3jax.pytorch.failures import described
from a3jax.pytorch.inputs import InputLayout
from a3jax.pytorch.network import Network
from a3jax.pytorch.snapshot import Snapshot
from a3jax.pytorch.watchers import LastLayer, Watcher, custom_functions

T = TypeVar("T")
# How PyTorch says that an operation has no derivative, as opposed to failing while it takes one.
_NO_DERIVATIVE = re.compile(r"(?i)requires?[ _]grad|not ?implemented|must implement|differentia|derivative")


class Runner:
    """A snapshot of a model, and how it has to be called. `probing.runner_for` finds that out."""

    classes: int
    output_layout: OutputLayout
    ending: str | None  # see `LastLayer.ending`
    draws: bool  # whether it draws random numbers for noise images, even if it then ignores them
    is_random: bool
    export_records_draws: bool  # whether all its draws come from PyTorch's global generator
    usually_reassigned: set[tuple[int, Any]]  # the attributes that it set during probing
    needs_two_images = False
    mixes_images = False  # whether an image's logits still depend on its batch
    changes_state = False
    changed_late = False  # whether it changed its state after probing was over
    is_probed = False
    device_failure = ""  # how it failed on its own device, if it runs on the CPU for that reason
    autocast_failure = ""

    def __init__(
        self,
        snapshot: Snapshot,
        inputs: InputLayout,
        one_at_a_time: bool,
        input_type: Any,
        needs_autograd: bool,
    ) -> None:
        self.snapshot, self.inputs, self.seen = snapshot, inputs, Watcher()
        self.one_at_a_time, self.input_type, self.needs_autograd = one_at_a_time, input_type, needs_autograd
        self._aid_to_gradient: Callable[[], Any] = contextlib.nullcontext

    def on(self, snapshot: Snapshot) -> Self:
        """The same way of running, for another snapshot of the same model."""
        other = copy.copy(self)
        other.snapshot, snapshot.copies_each_time = snapshot, self.changes_state
        return other

    @contextlib.contextmanager
    def running(self, seed: int, precision: str = "float32") -> Iterator[Network]:
        """A context in which to call the model, with its generators seeded and its snapshot installed."""
        seeded, device = self.snapshot.generators.seeded(seed), self.snapshot.device
        with seeded, computing_in(precision, device.type), self.snapshot.installed() as network:
            yield network

    def __call__(self, images: torch.Tensor, behind_ending: bool = False) -> torch.Tensor:
        """Calls the model, within `running`. The outputs are float32, on the model's device.

        They have a gradient if the images ask for one. With `behind_ending`, they are the logits behind any
        final softmax or sigmoid.
        """
        outputs = self._outputs(images, behind_ending)
        sets_more = not (self.changes_state or self.snapshot.ever_reassigned <= self.usually_reassigned)
        if not (self.snapshot.discard_writes() or sets_more):
            return outputs
        self.changes_state, self.changed_late = True, self.is_probed
        if self.is_probed and not (self.needs_two_images or self.mixes_images):
            self.one_at_a_time = True  # one image may have changed the state that answered for another
        return self._outputs(images, behind_ending)

    def _outputs(self, images: torch.Tensor, behind_ending: bool) -> torch.Tensor:
        def call(images: torch.Tensor) -> torch.Tensor:
            if not (behind_ending and self.ends_in_probabilities):
                return self.snapshot(images)
            with LastLayer() as last:
                outputs = self.snapshot(images)
            return last.behind(outputs, str(self.ending))

        aid = self._aid_to_gradient if images.requires_grad else contextlib.nullcontext
        with torch.set_grad_enabled(images.requires_grad or self.needs_autograd), aid():
            if self.needs_two_images and len(images) == 1:
                return self._outputs(torch.cat([images, images]), behind_ending)[:1]
            images = images.to(self.snapshot.device, self.input_type).contiguous()
            return torch.cat(list(map(call, images.split(1)))) if self.one_at_a_time else call(images)

    def logits(self, images: np.ndarray, seed: int = 0) -> np.ndarray:
        with self.running(seed):
            return self(torch.from_numpy(images)).numpy(force=True)

    def in_working_precision(self, precision: str, work: Callable[[str], T]) -> T:
        """Calls `work(precision)`. Once the module has failed in bfloat16, TF32 takes that one's place."""
        if precision != "bfloat16":
            return work(precision)
        if self.autocast_failure:
            return work("tf32")
        try:
            return work(precision)
        except Exception as error:  # the user's code can raise anything
            if out_of_memory(error):
                raise
            failure = described(error)
        self.snapshot.discard_writes()
        result = work("tf32")
        self.autocast_failure = failure
        return result

    @property
    def returns_vector(self) -> bool:
        return self.output_layout.shapes == ((),)

    @property
    def ends_in_probabilities(self) -> bool:
        return self.ending in ("softmax", "sigmoid")

    @property
    def precisions(self) -> set[str]:
        """The precisions that the search may use. GPUs before the A100 have neither bfloat16 nor TF32."""
        device = self.snapshot.device
        is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return {"bfloat16", "tf32", "float32"} if is_recent and not self.seen.coarse_rounding else {"float32"}

    @functools.cached_property
    def why_no_gradient(self) -> str | None:
        """Why PyTorch has no gradient, if it has none. Any other failure of the backward pass is refused."""
        # Workarounds, by the words of the error that calls for each.
        aids = {"cudnn": _without_cudnn, "inplace operation": _saving_copies}
        while True:
            try:
                if self._has_gradient():
                    return None
                break
            except Exception as error:  # the user's code can raise anything
                if signs := [sign for sign in aids if sign in str(error).lower()]:
                    self._aid_to_gradient = aids.pop(signs[0])
                elif _NO_DERIVATIVE.search(f"{type(error).__name__} {error}"):
                    return described(error)
                else:
                    raise InputError(f"The module's backward pass fails, with {described(error)}") from error
        self._aid_to_gradient = _IgnoringNoGrad
        with contextlib.suppress(Exception):
            if self._has_gradient():
                return None
        return "no differentiable path leads from the images to the logits"

    def _has_gradient(self) -> bool:
        images = torch.from_numpy(self.inputs.noise()[: 2 if self.mixes_images else 1]).requires_grad_()
        with self.running(0):
            logits = self(images)
            gradient_of(logits, images, torch.ones_like(logits))
        return images.grad is not None


def gradient_of(logits: torch.Tensor, images: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    """The gradient of Σ slopes · logits. If no path leads to the images, it is 0 and `images.grad` None."""
    if logits.requires_grad and images.requires_grad:
        # Naming the inputs spares the weights' gradients, but a reentrant checkpoint forbids it.
        is_checkpointed = any(name.endswith("CheckpointFunction") for name in custom_functions(logits))
        logits.backward(slopes.to(logits.device), inputs=None if is_checkpointed else [images])
    return torch.zeros_like(images) if images.grad is None else images.grad


def _without_cudnn() -> Any:
    """Turns off cuDNN, whose recurrent layers have no gradient in inference mode."""
    return setting(torch.backends.cudnn, "enabled", False)


def _saving_copies() -> Any:
    """Makes autograd save copies, for a module that overwrites what its backward pass needs."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


class _IgnoringNoGrad(TorchFunctionMode):
    """Records gradients even under a module's own `no_grad`, which hides a gradient that it does have."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.enable_grad():
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def computing_in(precision: str, device_type: str) -> Iterator[None]:
    """Makes PyTorch compute in this precision, whatever the caller's `inference_mode` and `autocast`."""
    autocasts = precision == "bfloat16"
    with (
        torch.inference_mode(False),
        # Even when it is off, its type would become the default for the module's own autocast.
        torch.autocast(device_type, torch.bfloat16 if autocasts else None, enabled=autocasts),
        _with_tf32(precision != "float32") if device_type == "cuda" else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def _with_tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 on a GPU. By default PyTorch uses it for convolutions only.

    PyTorch 2.9 added a second setting. The first, which `cudnn.flags` reads, raises unless the two agree.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    newer = [cudnn.conv, cudnn.rnn, matmul] if hasattr(cudnn, "conv") else []
    with contextlib.ExitStack() as stack:
        for owner in newer:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # The caller may have made them disagree already.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(setting(cudnn, "allow_tf32", allowed))
        with contextlib.suppress(RuntimeError):
            if torch.get_float32_matmul_precision() == "medium":  # which a flag can't bring back
                stack.callback(torch.set_float32_matmul_precision, "medium")
            stack.enter_context(setting(matmul, "allow_tf32", allowed))
        for owner in newer:
            owner.fp32_precision = "tf32" if allowed else "ieee"
        yield


def setting(owner: Any, name: str, value: Any) -> contextlib.ExitStack:
    """Sets one of PyTorch's global options until the end of a `with` block."""
    undo = contextlib.ExitStack()
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return undo
