"""`perturb`: any attack with a fixed schedule, as one pure function of a batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from a3jax.adapters import refuse_encoder
from a3jax.attacks.base import refuse_unfit
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.attacks.state_machine import StateMachine
from a3jax.core import losses
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, GoalChoice, Rule
from a3jax.core.threat import NormChoice, Threat, norm_named
from a3jax.engine.ledger import Problem
from a3jax.pure.assembly import trace_and_search
from a3jax.pure.dispatch import as_jax_key, attack_in_jax_or_torch
from a3jax.pure.inputs import PureInputs, read_inputs
from a3jax.pure.search import PureSearch


class Perturbation(NamedTuple):
    """What `perturb` found.

    Attributes:
        points: Each image's worst point, broken or not. It is the clean image if none was worse.
        broken: Whether the point is misclassified, or meets the goal that was given instead.
        margin: The value that was reached there: the goal function's, or the best wrong logit less the true
            one, or the like for targets, a reject class or top-k.
    """

    points: jax.Array
    broken: jax.Array
    margin: jax.Array


def perturb(
    model: Model,
    images: Any,
    labels: Any,
    key: Any,
    *,
    eps: Any,
    norm: NormChoice = "Linf",
    attack: AttackChoice = "pgd-10",
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    precision: str = "auto",
) -> Perturbation:
    """Attacks one batch. It works under `jit`, `vmap`, `grad` and `shard_map`, and on a sharded batch.

    The result is a constant for differentiation. A last pass of the model, in float32, gives `broken` and
    `margin`. The model is not checked for hidden gradients, so take a figure for a paper from `evaluate`.

    Args:
        model: A function from images to logits that updates no state. It may close over traced weights.
            A Flax NNX or PyTorch module is attacked in inference mode, and is left as it was. Pass a
            PyTorch module outside `jit`: it is then attacked with the weights that it has at each call.
        images: Floats within the bounds, or uint8 meaning value/255. Other values are refused, except
            under `jit`, where they can't be seen. Even there, no image moves further than eps. If they
            are a tensor, so are the results, on its device.
        labels: One class number for each image, or one-hot rows. With a goal function, or if the attack's
            loss is a function, any array with a row for each image. Under such a loss the worst point is the
            one with the highest, and the outputs are still read as logits: if the rows are neither classes
            nor scores, `broken` says that the prediction has changed. For an embedding, give a goal.
        key: A JAX random key. With tensors, a `torch.Generator` or a seed will also do.
        eps: The radius, or one for each image. It may be traced, to ramp it up during training.
        norm: "Linf", "L2", "L1", "L0", "L0-entries", "patch", or your own subclass of `Threat`.
        attack: A name, an object or a list of them. Any but "a3-plus" will do, such as "a3" or "apgd-ce".
            The first restart attacks every image, and later ones only those that are still unbroken.
        bounds: The range of the inputs, as two numbers or two arrays that broadcast to one image.
        mask: Booleans that broadcast to `images`. Only the pixels that are True may change.
        targets: One wrong class for each image. An image is then broken only if it is given that class.
        goal: A function `goal(output, label)` of one image, which the attack maximises, and which is positive
            when it has won. The model may then return any arrays. "top-5" is for top-5 accuracy.
        reject_class: The class that means "rejected", which breaks no image.
        surrogate: Another model with the same classes, whose gradients lead the search.
        precision: With "auto", an accelerator searches in bfloat16, or in TF32 for AutoAttack's parts and
            your own kernels. Nothing checks that the model tolerates it. "float32" turns that off.

    Raises:
        InputError: An argument can't be used.
    """
    attacks, rule = resolve(attack), Rule.read(goal, reject_class, targets is not None)
    if rule.function is None:
        refuse_encoder(model)

    def parts(problem: Problem) -> list[Any]:
        return [part for chosen in attacks for part in chosen.parts(problem)]

    # The user's losses must be known before the model is traced, so a dummy problem lists the kernels.
    outline = Problem(norm_named(norm)(0.0), images=1, classes=2)
    functions = losses.numbered([list(part.kernels(outline)) for part in parts(outline)])[1]

    def search(batch: PureSearch, inputs: PureInputs) -> Perturbation:
        problem = Problem(batch.threat, len(batch.ids), batch.task.classes, rule=batch.task.rule)
        for part in parts(problem):
            refuse_unfit(part.name, part.kernels(problem), problem, None)
            if not isinstance(part, StateMachine):
                raise InputError(
                    f"The attack {part.name!r} decides its schedule as it goes, so it can't run inside jit. "
                    "Pass it to evaluate, or give perturb a fixed one, such as 'a3', 'pgd-10' or an "
                    "attacks.Restarts."
                )
        points = batch.rounded_inwards(batch.worst_points(parts(problem), problem))
        margin, met = jax.vmap(_judge)(batch.task.goal, batch.model.exact_logits(points, inputs.key))
        return Perturbation(points, met & batch.for_each_image(_is_admissible, points), margin)

    key = as_jax_key(key, images)
    return attack_in_jax_or_torch(
        functools.partial(trace_and_search, search, rule.function, functions, max(a.draws for a in attacks)),
        (model, surrogate),
        read_inputs(images, labels, key, norm, eps, bounds, mask, targets, rule, bool(functions)),
        settings=(attacks, rule.function),
        whole_output=rule.function is not None,
        precision=precision,
        allows_bfloat16=all(chosen.allows_bfloat16 for chosen in attacks),
        like=images,
    )


def _is_admissible(threat: Threat, point: jax.Array, clean: jax.Array) -> jax.Array:
    return threat.holds(point, clean) & jnp.all(threat.clip(point) == point)


def _judge(goal: Goal, output: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One image's margin, and whether its goal is met."""
    if goal.rule.function is None:
        return goal.judge(output)
    value = goal.rule.function.value(output, goal.given)
    return value, value > 0
