"""A module that runs in PyTorch, as a JAX function with PyTorch's own gradient."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from a3jax.pytorch.host_calls import host_call
from a3jax.pytorch.inputs import Inputs
from a3jax.pytorch.runner import Runner, Traits

_TICKET = jax.ShapeDtypeStruct((), np.uint32)
_ENDINGS: dict[Any, Any] = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


def calling(runner: Runner, inputs: Inputs) -> Callable[..., jax.Array]:
    """`apply(params, images, key)`, which ignores `params`. `runner` may be a weak proxy."""
    passes = _Passes(runner)

    def call(method: str, results: Any, *arrays: jax.Array) -> Any:
        return host_call(getattr(passes, method), results, *arrays)

    return jax.jit(as_function(call, runner.traits, inputs))


def as_function(call: Callable[..., Any], traits: Traits, inputs: Inputs) -> Callable[..., jax.Array]:
    """The same, where `call(method, result_types, *arrays)` reaches the methods that `_Passes` has."""

    def logits_type(images: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(images), traits.classes), np.float32)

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
        logits = logits[:, 0] if traits.returns_vector else logits
        # JAX applies the ending, so that a search can leave it out.
        return _ENDINGS[traits.ending](logits) if traits.ending in _ENDINGS else logits

    return apply


class _Passes:
    """The host's side of the callbacks.

    A forward pass leaves its autograd graph here under a ticket, which JAX hands to the backward pass.
    If the graph has been used or dropped by then, it is made again, so the ticket only ever saves time.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._tickets = runner, itertools.count()
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._most_waiting = jax.local_device_count()

    def logits(self, images: Any, seed: Any) -> list[Any]:
        return [self._runner.logits(images, int(seed), behind_ending=True)]

    def forward(self, images: Any, seed: Any) -> list[Any]:
        with self._runner.running(int(seed)):
            if len(self._waiting) >= self._most_waiting:
                del self._waiting[next(iter(self._waiting))]
            ticket = next(self._tickets) % 2**32
            _, logits = self._waiting[ticket] = self._recorded(images)
            return [logits.numpy(force=True), np.uint32(ticket)]

    def backward(self, images: Any, seed: Any, ticket: Any, slopes: Any) -> list[Any]:
        with self._runner.running(int(seed)):  # the backward pass may call the layers again
            waiting = self._waiting.pop(int(ticket), None)
            points, logits = waiting or self._recorded(images)
            return [self._runner.gradient(points, logits, torch.from_numpy(slopes)).numpy(force=True)]

    def _recorded(self, images: Any) -> tuple[torch.Tensor, torch.Tensor]:
        points = torch.from_numpy(images).requires_grad_(not self._runner.why_no_gradient)
        return points, self._runner(points, behind_ending=True)
