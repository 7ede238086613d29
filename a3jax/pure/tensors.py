"""`pgd` and `perturb` in a PyTorch training loop: tensors in and out, and the module's weights as they are.

The attack is traced once, with requests in place of the model. At each call the host runs its loops, and
PyTorch answers the requests on the module's own device. So nothing is converted, and nothing goes stale.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.adapters import is_pytorch
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.outputs import WholeOutput
from a3jax.engine.model import seed_of
from a3jax.pure import setting
from a3jax.pure.inputs import Inputs
from a3jax.pytorch.recent import Recent
from a3jax.transforms import host_loop
from a3jax.transforms.precision import Precision

T = TypeVar("T")
_attacks: Recent[tuple[Callable[..., Any], Any]] = Recent()


def read_key(key: Any, images: Any) -> Any:
    """With tensors, a seed or a `torch.Generator` will do. Under `jit` a seed would never change."""
    if "torch._C.Generator" in ancestors_of(key):
        import torch

        return (
            torch.randint(2**32, (2,), generator=key, device=key.device).numpy(force=True).astype(np.uint32)
        )
    if _is_tensor(images) and isinstance(key, int | np.integer):
        return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    return key


def run(
    attack: Callable[..., T],
    models: tuple[Model, Model | None],
    inputs: Inputs,
    *varying: Any,
    settings: Any,
    whole_output: bool,
    precision: str,
    allows_bfloat16: bool,
    like: Any,
) -> T:
    """`attack(model, surrogate, inputs, precision, *varying)`, as tensors if `like` is one.

    Args:
        settings: All else that the attack depends on.
        whole_output: Whether a goal function reads the models' outputs.
    """
    fastest, given = (
        setting.fastest_precision(precision, allows_bfloat16),
        [m for m in models if m is not None],
    )
    in_pytorch = [is_pytorch(model, inputs.clean.shape[1:]) for model in given]
    if any(in_pytorch) and isinstance(jnp.zeros(()) + 0, jax.core.Tracer):
        raise InputError(
            "Inside jax.jit, a PyTorch module's weights would stay as they are at the first call, however it "
            "is trained. Call this function without jit, which compiles it once all the same. If the weights "
            "are final, pass `a3jax.from_torch(module, images.shape[1:], channels_first=True)`."
        )
    arguments = inputs, *varying
    if all(in_pytorch) and not any(map(_is_traced, jax.tree.leaves(arguments))):
        wanted = (
            list(Precision)[0 if allows_bfloat16 else 1 :] if precision == "auto" else [Precision.FLOAT32]
        )
        given = list(map(WholeOutput, given)) if whole_output else given
        result = _in_pytorch(attack, given, arguments, settings, wanted)
    else:
        result = attack(*models, inputs, fastest, *varying)
    if not _is_tensor(like) or any(map(_is_traced, jax.tree.leaves(result))):
        return result
    from a3jax.pytorch.original import as_tensor

    # JAX's arrays must never be written to, and a tensor may be.
    return jax.tree.map(lambda array: as_tensor(array, like.device).clone(), result)


def _in_pytorch(
    attack: Callable[..., T],
    given: list[Model],
    arguments: tuple[Any, ...],
    settings: Any,
    precisions: Sequence[Precision],
) -> T:
    from a3jax.pytorch import digests
    from a3jax.pytorch.live import LiveModel
    from a3jax.pytorch.reach import Reach

    inputs = arguments[0]
    models = [LiveModel(model, inputs.clean.shape[1:]) for model in given]
    precision = next(each for each in precisions if each in models[-1].runner.precisions)
    setting.check_classes(inputs, max(models[0].traits.classes, 2))

    def traced(inputs: Inputs, *varying: Any) -> T:
        model, *surrogates = (model.classifier(number) for number, model in enumerate(models))
        return attack(model, next(iter(surrogates), None), inputs, precision, *varying)

    # A loss may be a new lambda at each call, or the same one around a number that has changed.
    leaves, structure = jax.tree.flatten(arguments)
    code = Reach(_opened((settings, type(inputs.threat))))
    key = structure, *map(jax.typeof, leaves), precision, *(model.traits for model in models), *code.outline
    # `code` is kept too, since its outline knows some objects by their addresses.
    staged, _ = _attacks.get(
        (key, digests.digest(code.leaves)), lambda: (host_loop.staged(traced, *arguments), code)
    )

    def answer(name: tuple[int, str], *arrays: Any) -> Sequence[Any]:
        return getattr(models[name[0]], name[1])(*arrays)

    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.attacked(seed_of(inputs.key), precision))
        return staged(answer, *arguments)


def _opened(value: Any) -> Any:
    """Attacks and kernels as nested tuples of their classes and fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(_opened, value)) if isinstance(value, tuple | list) else value


def _is_tensor(value: Any) -> bool:
    return "torch.Tensor" in ancestors_of(value)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
