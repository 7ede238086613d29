"""`pgd`: projected gradient ascent as one pure function, for adversarial training."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from a3jax.adapters import refuse_encoder
from a3jax.core import losses
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch
from a3jax.core.goal import GoalChoice, Rule
from a3jax.core.threat import NormChoice, Threat
from a3jax.kernels import Pgd, Task, UniformNoise
from a3jax.kernels.plans import Choice
from a3jax.pure import setting, tensors
from a3jax.pure.inputs import Inputs, read_inputs
from a3jax.pure.model import PureModel
from a3jax.pure.restarts import PureSearch, streams
from a3jax.transforms.precision import Precision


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
    key = tensors.read_key(key, images)
    inputs = read_inputs(images, labels, key, norm, eps, bounds, mask, targets, rule, bool(functions))
    if start is not None:
        inputs = inputs._replace(start=jnp.asarray(without_torch(start), jnp.float32))
        if inputs.start.shape != inputs.clean.shape:
            raise InputError(f"start is shaped {inputs.start.shape}, and the images {inputs.clean.shape}.")

    def projected(threat: Threat, point: jax.Array, task: Task) -> jax.Array:
        return threat.around(task.clean, task.mask).project(point, task.clean)

    def search(kernel: Pgd, batch: PureSearch, model: PureModel, inputs: Inputs) -> jax.Array:
        first = None if start is None else batch.for_each_image(projected, inputs.start, batch.given.task)
        noise = Choice.of(UniformNoise() if random_start and start is None else None).plan(batch.classes)
        # Only the last iterate is wanted, so the pass that would look at it is left out.
        climb: Any = Choice.of(*kernel.phases(inputs.threat)).plan(batch.classes)
        kernels, keys = [noise, climb._replace(has_trailing=False)], streams("pgd", range(1), 2)[0]
        last = batch.run(batch.given, jnp.arange(batch.size), kernels, keys, first).rows.query.point
        return setting.rounded_inwards(batch, last)

    def attack(model: Model, surrogate: Model | None, inputs: Inputs, fastest: Precision, size: Any) -> Any:
        sized = functools.partial(search, dataclasses.replace(kernel, step_size=size))
        return setting.run(sized, model, surrogate, inputs, rule.function, functions, fastest)

    return tensors.run(
        attack,
        (model, surrogate),
        inputs,
        step_size,
        settings=("pgd", steps, kernel.loss, random_start, rule.function),
        whole_output=rule.function is not None,
        precision=precision,
        allows_bfloat16=True,
        like=images,
    )
