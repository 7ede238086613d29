"""`pgd`: projected gradient ascent as one pure function, for adversarial training."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from a3jax.adapters import refuse_encoder
from a3jax.attacks.state_machine import Lookup
from a3jax.core import losses
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch
from a3jax.core.goal import GoalChoice, Rule
from a3jax.core.threat import NormChoice
from a3jax.kernels import Pgd, UniformNoise
from a3jax.pure.assembly import trace_and_search
from a3jax.pure.dispatch import as_jax_key, attack_in_jax_or_torch
from a3jax.pure.inputs import PureInputs, read_inputs
from a3jax.pure.search import PureSearch, streams


def pgd(
    model: Model,
    images: Any,
    labels: Any,
    key: Any,
    *,
    eps: Any,
    norm: NormChoice = "Linf",
    steps: int = 10,
    loss: losses.LossChoice = "cross-entropy",
    step_size: Any = None,
    random_start: bool = True,
    start: Any = None,
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    precision: str = "auto",
) -> Any:
    """Perturbs a batch by PGD, and returns the last iterate as a constant for differentiation.

    It works wherever `perturb` does, and the arguments that are not listed here mean the same. It verifies
    nothing, so measure robustness with `evaluate`.

    Args:
        steps: How many gradients to take.
        loss: "cross-entropy", "margin", "dlr", or a function `loss(logits, label)` of one image, to be
            maximised. With a function, `labels` may be any array with a row for each image, such as the
            clean logits, or a tuple or dictionary of such arrays. With a `goal` or a `reject_class`, the
            built-in losses all stand for that goal's margin.
        step_size: The size of every step, such as 2/255. By default it falls from eps along a cosine.
        random_start: Whether to start from uniform noise within eps, or from the clean images.
        start: Points to start from in place of either. They are projected first.

    Raises:
        InputError: An argument can't be used.
    """
    kernel = Pgd(steps, loss=losses.read_loss(loss), step_size=step_size)
    if kernel.loss == losses.Loss.TARGETED_DLR and targets is None:
        raise InputError("The loss 'targeted-dlr' needs targets. Pass them, or use the loss 'dlr'.")
    functions, rule = losses.numbered(kernel)[1], Rule.read(goal, reject_class, targets is not None)
    if rule.function is None and not functions:
        refuse_encoder(model)
    kernel.passes(classes=2)  # which checks its settings
    key = as_jax_key(key, images)
    inputs = read_inputs(images, labels, key, norm, eps, bounds, mask, targets, rule, bool(functions))
    if start is not None:
        start = jnp.asarray(without_torch(start), jnp.float32)
        if start.shape != inputs.clean.shape:
            raise InputError(f"start is shaped {start.shape}, and the images {inputs.clean.shape}.")

    def search(batch: PureSearch, inputs: PureInputs) -> jax.Array:
        first = inputs.start
        noise = UniformNoise() if random_start and first is None else None
        if first is not None:
            first = batch.for_each_image(lambda threat, point, clean: threat.project(point, clean), first)
        (climb,) = dataclasses.replace(kernel, step_size=inputs.step_size).phases(inputs.threat)
        plans = batch.plans(Lookup(lambda: noise), Lookup(lambda: climb))
        # Only the last iterate is wanted, so the pass that would look at it is left out.
        plans[-1] = plans[-1]._replace(trailing=0)
        return batch.rounded_inwards(batch.run(plans, streams("pgd", [0], 2)[0], first).query.point)

    return attack_in_jax_or_torch(
        functools.partial(trace_and_search, search, rule.function, functions, 1),
        (model, surrogate),
        inputs._replace(start=start, step_size=step_size),
        settings=("pgd", steps, kernel.loss, random_start, rule.function),
        whole_output=rule.function is not None,
        precision=precision,
        allows_bfloat16=True,
        like=images,
    )
