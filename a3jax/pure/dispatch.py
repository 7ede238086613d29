"""Runs `pgd` or `perturb` on JAX models, or on PyTorch ones with their current weights and with tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.adapters import is_pytorch
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.outputs import WholeOutput
from a3jax.engine import platform
from a3jax.engine.devices import Devices
from a3jax.engine.model import seed_of
from a3jax.pure.assembly import check_classes
from a3jax.pure.inputs import PureInputs

T = TypeVar("T")


def as_jax_key(key: Any, images: Any) -> Any:
    """Turns a `torch.Generator` into a key, and a seed too if the images are a tensor.

    A seed is not taken with JAX arrays, because under `jit` it would give the same draws at every call.
    """
    if "torch._C.Generator" in ancestors_of(key):
        import torch

        words = torch.randint(2**32, (2,), generator=key, device=key.device)
        return words.numpy(force=True).astype(np.uint32)
    if _is_tensor(images) and isinstance(key, int | np.integer):
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    return key


def attack_in_jax_or_torch(
    attack: Callable[..., T],
    models: tuple[Model, Model | None],
    inputs: PureInputs,
    *,
    settings: Any,
    whole_output: bool,
    precision: str,
    allows_bfloat16: bool,
    like: Any,
) -> T:
    """Calls `attack(model, surrogate, inputs, precision)`, and returns tensors if `like` is one.

    Args:
        settings: All else that the attack depends on. With PyTorch models, it is compiled once for each.
        whole_output: Whether a goal function reads the models' outputs.
    """
    fastest = Devices.local().platform.allowed(precision, allows_bfloat16)[0]
    shape = inputs.clean.shape[1:]
    given = [model for model in models if model is not None]
    in_pytorch = [is_pytorch(model, shape) for model in given]
    if any(in_pytorch) and _is_traced(jnp.zeros(()) + 0):
        raise InputError(
            "Inside jax.jit, a PyTorch module's weights would stay as they are at the first call, however it "
            "is trained. Call this function without jit, which compiles it once all the same. If the weights "
            "are final, pass `a3jax.from_torch(module, images.shape[1:], channels_first=True)`."
        )
    if all(in_pytorch) and not _is_traced(inputs):
        from a3jax.pytorch import live

        runners = [live.runner_now(WholeOutput(model) if whole_output else model, shape) for model in given]
        check_classes(inputs, max(runners[0].classes, 2))
        # The module may be on a GPU even where JAX is not.
        allowed = platform.ACCELERATOR.allowed(precision, allows_bfloat16)
        fastest = next(each for each in allowed if each in runners[-1].precisions)
        all_settings = settings, type(inputs.threat)
        result = live.run(attack, runners, inputs, all_settings, fastest, seed_of(inputs.key))
    else:
        result = attack(*models, inputs, fastest)
    if not _is_tensor(like) or _is_traced(result):
        return result
    from a3jax.pytorch.callback import as_tensor

    # JAX's arrays must never be written to, and a tensor may be.
    return jax.tree.map(lambda array: as_tensor(array, like.device).clone(), result)


def _is_tensor(value: Any) -> bool:
    return "torch.Tensor" in ancestors_of(value)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
