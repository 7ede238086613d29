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
from a3jax.pytorch.runner import Runner

_TICKET = jax.ShapeDtypeStruct((), np.uint32)


def calling(runner: Runner, inputs: Inputs) -> Callable[..., jax.Array]:
    """`apply(params, images, key)`, which ignores `params`. `runner` may be a weak proxy."""
    passes = _Passes(runner)

    def logits_type(images: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(images), runner.classes), np.float32)

    @jax.custom_vjp
    def module(images: jax.Array, seed: jax.Array) -> jax.Array:
        return host_call(passes.logits, logits_type(images), images, seed)

    def forward(images: jax.Array, seed: jax.Array) -> tuple[jax.Array, Any]:
        logits, ticket = host_call(passes.forward, (logits_type(images), _TICKET), images, seed)
        return logits, (images, seed, ticket)

    def backward(saved: Any, slopes: jax.Array) -> tuple[jax.Array, None]:
        return host_call(
            passes.backward, jax.ShapeDtypeStruct(saved[0].shape, np.float32), *saved, slopes
        ), None

    module.defvjp(forward, backward)

    def apply(params: Any, images: jax.Array, key: jax.Array | None = None) -> jax.Array:
        seed = jnp.uint32(0) if key is None else jax.random.bits(key, (), jnp.uint32)
        logits = module(inputs.read(images).plain, seed)
        return logits[:, 0] if runner.returns_vector else logits

    return jax.jit(apply)


class _Passes:
    """The host's side of the callbacks.

    A forward pass leaves its autograd graph here under a ticket, which JAX hands to the backward pass.
    If the graph has been used or dropped by then, it is made again, so the ticket only ever saves time.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._tickets = runner, itertools.count()
        self._waiting: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._most_waiting = jax.local_device_count()

    def logits(self, images: Any, seed: Any) -> np.ndarray:
        return self._runner.logits(images, int(seed))

    def forward(self, images: Any, seed: Any) -> tuple[np.ndarray, np.uint32]:
        with self._runner.running(int(seed)):
            if len(self._waiting) >= self._most_waiting:
                del self._waiting[next(iter(self._waiting))]
            ticket = next(self._tickets) % 2**32
            _, logits = self._waiting[ticket] = self._recorded(images)
            return logits.numpy(force=True), np.uint32(ticket)

    def backward(self, images: Any, seed: Any, ticket: Any, slopes: Any) -> np.ndarray:
        with self._runner.running(int(seed)):  # the backward pass may call the layers again
            waiting = self._waiting.pop(int(ticket), None)
            points, logits = waiting or self._recorded(images)
            return self._runner.gradient(points, logits, torch.from_numpy(slopes)).numpy(force=True)

    def _recorded(self, images: Any) -> tuple[torch.Tensor, torch.Tensor]:
        points = torch.from_numpy(images).requires_grad_(not self._runner.why_no_gradient)
        return points, self._runner(points)
