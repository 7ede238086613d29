"""The choice that `from_torch` makes: translate the module into JAX if that is faithful, or else call it."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.pytorch import callback, digests, lowering
from a3jax.pytorch.borrowing import Loan
from a3jax.pytorch.failures import Unconvertible, described
from a3jax.pytorch.inputs import Inputs
from a3jax.pytorch.original import TorchOriginal
from a3jax.pytorch.reach import Reach
from a3jax.pytorch.runner import ModuleFails, Runner


def convert(model: Any, inputs: Inputs, stochastic: bool) -> Classifier:
    runner = runner_for(model, inputs, stochastic)
    try:
        with jax.core.eval_context():  # the weights need values, also when the caller is being traced
            translation = lowering.translated(model, runner, inputs)
    except Unconvertible as obstacle:
        return _in_pytorch(runner, inputs, str(obstacle))
    except Exception as error:  # the user's code and PyTorch's can raise anything
        return _in_pytorch(runner, inputs, f"its conversion failed with {described(error)}")

    runner.is_random |= translation.graph.is_random  # its draws may reach the logits only on some inputs
    weights, notes = translation.weights, list(_notes(runner))
    if subnormals := translation.graph.subnormals:
        notes.append(
            f"JAX takes numbers as small as the module's {subnormals[0]:.0e} for 0, so its translation uses "
            "1e-38 there. Verdicts come from the module."
        )
    function = _checked_at_first_use(translation, runner, inputs)
    apply = TorchOriginal(function, translation.function, jax.tree.leaves(weights), runner, inputs, True)
    return Classifier(apply, weights, runner.is_random, tuple(notes))


def runner_for(model: Any, inputs: Inputs, stochastic: bool = False) -> Runner:
    try:
        return Runner(model, inputs.module_shape, stochastic)
    except ModuleFails as failure:
        raise InputError(
            f"The module fails on float32 images shaped {inputs.module_shape}, with {failure}\n"
            + _remedy(model, inputs, str(failure))
        ) from failure.__cause__


def takes_tensors(function: Any, image_shape: tuple[int, ...]) -> bool:
    """Whether a function uses PyTorch, and JAX can't trace it. A JAX function may call PyTorch back."""
    reach = Reach(function)
    if not (reach.modules or any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in reach.leaves)):
        return False
    loan = Loan(function)
    try:
        with loan.generators.seeded(0), loan.lent():
            jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((2, *image_shape), np.float32))
    except Exception:  # the user's code can raise anything
        return True
    return False


def _checked_at_first_use(translation: lowering.Translation, runner: Runner, inputs: Inputs) -> Any:
    """For use outside an evaluation, where nothing else compares the translation with the module."""

    @functools.cache
    def chosen() -> Callable[..., jax.Array]:
        try:
            if not runner.is_random:
                translation.check()
        except Unconvertible as obstacle:
            warnings.warn(
                f"The model runs in PyTorch, and ignores its params, because {obstacle}.", stacklevel=2
            )
            return callback.calling(runner, inputs)
        return translation.function

    return lambda *arguments: chosen()(*arguments)


def _in_pytorch(runner: Runner, inputs: Inputs, reason: str) -> Classifier:
    notes = [
        f"The model runs in PyTorch, on {runner.loan.device}, because {reason}. So the search can't smooth "
        "the model's ReLUs or steps.",
        *_notes(runner),
    ]
    if runner.why_no_gradient:
        notes.append(
            f"PyTorch has no gradient for the module ({runner.why_no_gradient}), so only black-box search "
            "can break an image."
        )
    # A saved run knows its model by the parameters, so they hold a hash of the weights that stay in PyTorch.
    fingerprint = np.frombuffer(digests.weights_hash(runner.loan), np.uint8)
    borrowed: Any = weakref.proxy(runner)
    functions = callback.calling(runner, inputs), callback.calling(borrowed, inputs)
    apply = TorchOriginal(*functions, [fingerprint], runner, inputs)
    return Classifier(apply, {"fingerprint": fingerprint}, runner.is_random, tuple(notes))


def _notes(runner: Runner) -> Iterator[str]:
    if runner.device_failure:
        yield f"The module fails {runner.device_failure}. So a float32 copy on the CPU took its place."
    if runner.one_at_a_time:
        yield (
            "The module's logits depend on its batch, so it is called on one image at a time. That is "
            "slower, and the figure holds for a batch size of 1."
        )
    if runner.changes_state:
        yield "The module changes its own state, so every call starts from the state that it was given in."
    if runner.is_random and runner.loan.kept_training:
        yield (
            f"Some layers are in training mode within a module that is in eval() mode "
            f"({', '.join(runner.loan.kept_training)}). That was taken to be deliberate. If it is not, "
            "call eval() on the whole model."
        )
    if runner.coarse_rounding:
        yield (
            "The module computes in less than float32, and its verdicts are those of its own precision. "
            "Another batch size or device may round them otherwise."
        )


def _remedy(model: Any, inputs: Inputs, failure: str) -> str:
    shape = inputs.shape
    if "required" in failure and "argument" in failure:
        return (
            "It needs a second argument, and a3jax passes only the images. Give the others in a wrapper, "
            "such as `lambda x: model(x, False)`."
        )
    if not inputs.channels_first:
        return f"Check that input_shape={shape} is one image's (H, W, C), and that any batch size works."
    if len(shape) > 1 and _works(model, (shape[-1], *shape[:-1])):
        order = ", ".join(map(str, (0, len(shape), *range(1, len(shape)))))
        return (
            "The images have channels last, and it takes channels first. Pass "
            f"`torch.as_tensor(images).permute({order})`."
        )
    if _works(model, (1, *shape)):
        return "The images have no channel axis, and it needs one. Pass `images[:, None]`."
    return "It must take a batch of any size, with channels first, as its only argument."


def _works(model: Any, shape: tuple[int, ...]) -> bool:
    try:
        loan = Loan(model)
        with loan.generators.seeded(0):
            loan(torch.zeros(2, *shape, dtype=torch.float32, device=loan.device))
    except Exception:
        return False
    return True
