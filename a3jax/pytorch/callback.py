"""A module that runs in PyTorch, as a JAX function with PyTorch's own gradient."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from a3jax.pytorch.host_calls import host_call
from a3jax.pytorch.runner import Runner, gradient_of

_TICKET = jax.ShapeDtypeStruct((), np.uint32)
_ENDINGS: dict[Any, Any] = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


def calling_back(runner: Runner) -> Callable[..., jax.Array]:
    """A classifier's `apply` that calls PyTorch, and so ignores `params`. `runner` may be a weak proxy."""
    passes = HostPasses(runner)

    def call(method: str, results: Any, *arrays: jax.Array) -> Any:
        return host_call(getattr(passes, method), results, *arrays)

    return jax.jit(as_function(call, runner, runner.returns_vector))


def as_function(call: Callable[..., Any], runner: Runner, returns_vector: bool) -> Callable[..., jax.Array]:
    """Builds an `apply` that reaches PyTorch by `call(method, result_types, *arrays)`.

    `method` names a method of `HostPasses`. The result keeps no reference to the runner.
    """
    inputs, classes, ending = runner.inputs, runner.classes, _ENDINGS.get(runner.ending)

    def logits_type(images: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(images), classes), np.float32)

    @jax.custom_vjp
    def module(images: jax.Array, seed: jax.Array) -> jax.Array:
        return call("logits", [logits_type(images)], images, seed)[0]

    def forward(images: jax.Array, seed: jax.Array) -> tuple[jax.Array, Any]:
        logits, ticket = call("forward", [logits_type(images), _TICKET], images, seed)
        return logits, (images, seed, ticket)

    def backward(saved: Any, slopes: jax.Array) -> tuple[jax.Array, None]:
        return call("backward", [jax.ShapeDtypeStruct(saved[0].shape, np.float32)], *saved, slopes)[0], None

    module.defvjp(forward, backward)

    def apply(params: Any, images: jax.Array, key: jax.Array | None = None) -> jax.Array:
        seed = jnp.uint32(0) if key is None else jax.random.bits(key, (), jnp.uint32)
        logits = module(inputs.read(images).plain, seed)
        logits = logits[:, 0] if returns_vector else logits
        # JAX applies any final softmax or sigmoid, so that a search can leave it out.
        return ending(logits) if ending else logits

    return apply


class HostPasses:
    """Runs in PyTorch the passes that JAX asks for. Gradients are taken in the given precision.

    A forward pass leaves its autograd graph here under a ticket, which JAX hands to the backward pass.
    If the graph has been used or dropped by then, it is made again, so the ticket only ever saves time.
    """

    def __init__(self, runner: Runner, precision: str = "float32") -> None:
        self.runner, self._precision, self._tickets = runner, precision, itertools.count()
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._most_waiting = jax.local_device_count()

    def running(self, seed: Any, precision: str) -> Any:
        return self.runner.running(int(seed), precision)

    def logits(self, images: Any, seed: Any) -> list[Any]:
        with self.running(seed, "float32"):
            return [as_array(self._outputs(images, has_gradient=False)[1], images)]

    def forward(self, images: Any, seed: Any) -> list[Any]:
        def work(precision: str) -> list[Any]:
            with self.running(seed, precision):
                if len(self._waiting) >= self._most_waiting:
                    del self._waiting[next(iter(self._waiting))]
                ticket = next(self._tickets) % 2**32
                _, logits = self._waiting[ticket] = self._outputs(images, not self.runner.why_no_gradient)
                return [as_array(logits, images), np.uint32(ticket)]

        return self.runner.in_working_precision(self._precision, work)

    def backward(self, images: Any, seed: Any, ticket: Any, slopes: Any) -> list[Any]:
        def work(precision: str) -> list[Any]:
            with self.running(seed, precision):  # the backward pass may call the layers again
                waiting = self._waiting.pop(int(ticket), None)
                points, logits = waiting or self._outputs(images, not self.runner.why_no_gradient)
                return [as_array(gradient_of(logits, points, as_tensor(slopes, logits.device)), images)]

        return self.runner.in_working_precision(self._precision, work)

    def _outputs(self, images: Any, has_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        points = as_tensor(images, self.runner.snapshot.device).requires_grad_(has_gradient)
        return points, self.runner(points, behind_ending=True)


def as_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """Converts an array to a tensor on `device`, without a copy for a JAX array that is there already."""
    if isinstance(array, jax.Array) and len(array.devices()) == 1 and _are_alike(array, device):
        return torch.from_dlpack(array).to(device)
    return torch.from_numpy(np.array(array)).to(device)


def as_array(tensor: torch.Tensor, like: Any) -> Any:
    """Converts a tensor to NumPy, or, if it and `like` are on GPUs, straight to a JAX array beside `like`."""
    tensor = tensor.detach().contiguous()
    if tensor.is_cuda and isinstance(like, jax.Array) and _are_alike(like, tensor.device):
        with torch.cuda.device(tensor.device):  # PyTorch exports only from the current device
            return jax.device_put(jnp.from_dlpack(tensor), like.sharding)
    return tensor.numpy(force=True)


def _are_alike(array: jax.Array, device: torch.device) -> bool:
    return bool(next(iter(array.devices())).platform == {"cuda": "gpu"}.get(device.type, device.type))
