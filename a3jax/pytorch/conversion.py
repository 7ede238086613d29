"""The choice that `from_torch` makes: translate the module into JAX if that is faithful, or else call it."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from a3jax.core.classifier import Classifier
from a3jax.pytorch.callback import calling_back
from a3jax.pytorch.failures import Unconvertible, described
from a3jax.pytorch.hashes import weights_hash
from a3jax.pytorch.inputs import InputLayout
from a3jax.pytorch.original import TorchOriginal
from a3jax.pytorch.probing import runner_for
from a3jax.pytorch.reach import Reach
from a3jax.pytorch.runner import Runner
from a3jax.pytorch.snapshot import Snapshot
from a3jax.pytorch.translation import translated


def convert(model: Any, inputs: InputLayout, stochastic: bool) -> Classifier:
    runner = runner_for(model, inputs, stochastic)
    try:
        # The weights need values and the checks need gradients, whatever mode the caller is in.
        with jax.core.eval_context(), torch.inference_mode(False):
            classifier = translated(model, runner)
    except Unconvertible as obstacle:
        return _in_pytorch(runner, str(obstacle))
    except Exception as error:  # the user's code and PyTorch's can raise anything
        return _in_pytorch(runner, f"its conversion failed with {described(error)}")
    return dataclasses.replace(classifier, notes=(*_notes(runner), *classifier.notes))


def takes_tensors(function: Any, image_shape: tuple[int, ...]) -> bool:
    """Whether a function holds PyTorch objects and JAX can't trace it. A JAX function may hold some too."""
    reach = Reach(function)
    if not (reach.modules or any(isinstance(leaf, torch.Tensor | torch.nn.Module) for leaf in reach.leaves)):
        return False
    snapshot = Snapshot(function)
    try:
        with snapshot.generators.seeded(0), snapshot.installed():
            jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((2, *image_shape), np.float32))
    except Exception:  # the user's code can raise anything
        return True
    return False


def _in_pytorch(runner: Runner, reason: str) -> Classifier:
    notes = [
        f"The model runs in PyTorch, on {runner.snapshot.device}, because {reason}. So the search can't "
        "smooth the model's ReLUs or steps.",
        *_notes(runner),
    ]
    if runner.why_no_gradient:
        notes.append(
            f"PyTorch has no gradient for the module ({runner.why_no_gradient}), so only black-box search "
            "can break an image."
        )
    # A saved run knows its model by the parameters, so they hold a hash of the weights that stay in PyTorch.
    fingerprint = np.frombuffer(weights_hash(runner.snapshot), np.uint8)
    weakly_held: Any = weakref.proxy(runner)  # so that no cache of compiled code keeps the weights alive
    apply = TorchOriginal(calling_back(runner), calling_back(weakly_held), [fingerprint], runner)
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
    if runner.is_random and runner.snapshot.kept_training:
        yield (
            f"Some layers are in training mode within a module that is in eval() mode "
            f"({', '.join(runner.snapshot.kept_training)}). That was taken to be deliberate. If it is not, "
            "call eval() on the whole model."
        )
    if runner.seen.coarse_rounding:
        yield (
            "The module computes in less than float32, and its verdicts are those of its own precision. "
            "Another batch size or device may round them otherwise."
        )
