"""Reads the arguments of an evaluation into a `Request`."""

import dataclasses
import json
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.a3_plus import QUICK_BUDGET, QUICK_BUDGET_IF_RANDOMISED
from a3jax.attacks.base import refuse_unfit
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.core import losses
from a3jax.core.bounds import Bounds, read_bounds
from a3jax.core.classifier import Model
from a3jax.core.conditions import Conditions, read_goal_labels, read_mask, read_targets
from a3jax.core.errors import InputError, checked_count
from a3jax.core.foreign import without_torch
from a3jax.core.goal import Goal, GoalChoice, Rule
from a3jax.core.images import Images, read_labels
from a3jax.core.loaders import gathered
from a3jax.core.settings import is_users
from a3jax.core.threat import NormChoice, Threat, make_threat
from a3jax.engine.ledger import Problem
from a3jax.engine.model import TracedModel
from a3jax.engine.platform import CPU
from a3jax.evaluation.inputs import users_code
from a3jax.evaluation.inputs.opening import open_model, open_surrogate
from a3jax.hub import HubModel
from a3jax.kernels import Kernel
from a3jax.transforms.gradients import routes
from a3jax.transforms.speed.precision import Precision

Radii = float | Sequence[float] | np.ndarray | None
Budget = float | str | None
_UNBOUNDED = 1e18  # as a radius, whose square still fits in float32
_LONGEST_USUAL_CURVE = 10


class Request:
    """The arguments of `evaluate`, read once. Nothing later looks at what the user gave.

    They are checked from the cheapest to the dearest: the settings, then the data, then the model.

    Attributes:
        threats: From the smallest radius to the largest. An attack that minimises takes no eps, and gets
            one threat that reaches everywhere within the bounds.
        published_accuracy: The clean accuracy that is published for a zoo model, or None.
        notes: Any notes for the report that a loader in `a3jax.data` attached to the labels.
    """

    def __init__(
        self,
        model: Model,
        images: Any,
        labels: Any,
        norm: NormChoice,
        eps: Radii = None,
        attack: AttackChoice | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        budget: Budget = None,
        precision: str = "auto",
        bounds: Any = None,
        mask: Any = None,
        targets: Any = None,
        goal: GoalChoice = None,
        reject_class: int | None = None,
        surrogate: Model | None = None,
        trust_labels: bool = False,
        source: Mapping[str, Any] | None = None,
    ) -> None:
        self.started, self.source = time.perf_counter(), as_saved(dict(source or {}))
        if isinstance(model, HubModel):  # so that `a3jax verify` can load it again
            self.source = {"model": model.name} | self.source
        bounds, minimises = read_bounds(bounds), isinstance(attack, Attack) and attack.minimises
        self.threats = make_threats(norm, 0 if minimises else eps, bounds)
        choose_attacks(attack, budget, self.threats)  # only to refuse a mistake, as the model isn't known yet
        self.seed = checked_count(seed, "The seed", least=0)
        self.batch_size = None if batch_size is None else checked_count(batch_size, "The batch size")
        CPU.allowed(precision, allows_bfloat16=False)  # only to refuse an unknown precision
        self.precision, self.trust_labels = precision, trust_labels
        rule = Rule.read(goal, reject_class, targets is not None)
        whole_output = rule.function is not None

        self.notes = tuple(getattr(labels, "notes", ()))
        images, labels = gathered(images, labels, beside=(mask, targets))
        self.images = Images(images, bounds)
        count, image_shape = len(self.images), self.images.shape[1:]
        _refuse_radius_for_each_image(0 if minimises else eps, count)
        if whole_output:
            self.labels, goal_labels = read_goal_labels(labels, count)
        else:
            self.labels, goal_labels = read_labels(labels, count), None
        self.one_hot = not whole_output and math.prod(np.shape(labels)) > count
        mask, targets = read_mask(mask, self.images.shape), read_targets(targets, self.labels, count)
        threat = self.threats[0]
        if is_users(threat):
            users_code.try_threat(threat, image_shape)
        if minimises:
            self.threats = (threat.with_eps(min(threat.diameter(image_shape), _UNBOUNDED)),)

        exact = precision == "float32"
        self.model = open_model(
            model, self.images, self.labels, self.seed, exact=exact, whole_output=whole_output
        )
        self.published_accuracy: float | None = getattr(model, "published_accuracy", None)
        conditions = Conditions(bounds, mask, targets, rule, goal_labels)
        self.conditions = users_code.with_traced_goal(conditions, self.model, self.labels)
        if whole_output:
            users_code.refuse_flat_goal(self.goal, self.model, self.images)
        self.surrogate = None if surrogate is None else open_surrogate(surrogate, self.model, self.images)
        self.attacks = choose_attacks(attack, budget, self.threats, self.model.classifier.stochastic)
        needs_witness = len(self.threats) > 1 or minimises or rule.targeted or rule.reject_class is not None
        if self.model.classifier.stochastic and needs_witness:
            raise InputError(
                "A randomised model's accuracy is a mean, which one witness can't settle. Give one eps and "
                "no targets or reject_class, and use evaluate."
            )
        self._refuse_unfit_attacks()

    @property
    def leader(self) -> TracedModel:
        """The model whose gradients lead the search."""
        return self.surrogate or self.model

    @property
    def goal(self) -> Goal:
        return self.conditions.goal(self.labels)

    @property
    def problem(self) -> Problem:
        """What attacks plan from, at the largest radius and as far as it is known before the checks."""
        model = self.model
        return Problem(
            threat=self.threats[-1],
            images=len(self.images),
            classes=model.classes,
            differentiable=self.leader.gradient_error is None,
            surrogates=self.leader.surrogates,
            choices=routes.Survey() if self.surrogate else model.choices,
            draws=max(attack.draws for attack in self.attacks) if model.classifier.stochastic else 1,
            radii=len(self.threats),
            masked=self.conditions.mask is not None,
            rule=self.conditions.rule,
            one_hot=self.one_hot,
            minimises=any(attack.minimises for attack in self.attacks),
        )

    @property
    def parts(self) -> list[Attack]:
        return [part for attack in self.attacks for part in attack.parts(self.problem)]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for part in self.parts for kernel in part.kernels(self.problem)]

    @property
    def budget(self) -> float:
        """The most gradients for each image."""
        return min(getattr(attack, "budget", None) or math.inf for attack in self.attacks)

    @property
    def precisions(self) -> list[Precision]:
        """The precisions that the search may use, from the fastest."""
        rough = all(attack.allows_bfloat16 for attack in self.attacks)
        return self.model.devices.platform.allowed(self.precision, rough)

    def _refuse_unfit_attacks(self) -> None:
        problem = self.problem
        for attack in self.attacks:
            kernels = [kernel for part in attack.parts(problem) for kernel in part.kernels(problem)]
            refuse_unfit(attack.name, kernels, problem, self.leader.gradient_error)
        functions = losses.numbered(self.kernels)[1]
        losses.refuse_loss_beside_goal(problem.rule, bool(functions))
        for loss in functions:
            problem.traced_loss(loss)


def _refuse_radius_for_each_image(eps: Radii, images: int) -> None:
    """Refuses radii that may be meant one for each image, as in `perturb`. A short sorted list is a curve."""
    radii = np.asarray(_radii_in(eps), float)
    steps = np.diff(radii)
    is_curve = len(radii) <= _LONGEST_USUAL_CURVE and ((steps > 0).all() or (steps < 0).all())
    if len(radii) == images and steps.any() and not is_curve:
        raise InputError(
            f"eps holds {images:,} radii, as many as there are images, so it could mean one radius for each "
            "image, or a curve in which every image is attacked at every radius. For one each, use "
            "a3jax.perturb, or compare them with the `distances` of a3jax.minimal_distances. For a curve, "
            "repeat one of the radii, as in `eps=[*eps, eps[0]]`."
        )


def _radii_in(eps: Radii) -> Any:
    eps = without_torch(eps)
    if isinstance(eps, list | tuple):
        return eps
    shape = getattr(eps, "shape", ())
    return np.ravel(eps) if shape and shape[0] == math.prod(shape) else [eps]


def make_threats(norm: NormChoice, eps: Radii, bounds: Bounds | None = None) -> tuple[Threat, ...]:
    radii = _radii_in(eps)
    threats = [make_threat(norm, radius, bounds) for radius in (radii if len(radii) else [None])]
    return tuple(threats[0].with_eps(eps) for eps in sorted({threat.eps for threat in threats}))


def choose_attacks(
    attack: AttackChoice | None, budget: Budget, threats: Sequence[Threat], stochastic: bool = False
) -> tuple[Attack, ...]:
    attacks = resolve("a3-plus" if attack is None else attack)
    if budget is None:
        return attacks
    if len(attacks) > 1 or not isinstance(attacks[0], A3Plus):
        raise InputError("A budget is for 'a3-plus' alone. Other attacks have fixed schedules.")
    quick, draws = (QUICK_BUDGET_IF_RANDOMISED, attacks[0].draws) if stochastic else (QUICK_BUDGET, 1)
    gradients: Any = quick * len(threats) if budget == "quick" else budget
    budgeted = dataclasses.replace(attacks[0], budget=gradients)
    if gradients < draws * len(threats):
        raise InputError(
            f"A budget of {gradients:g} can't give each image one step. With {len(threats)} radii, and "
            f"{draws} passes for each gradient, it must be at least {draws * len(threats)}."
        )
    return (budgeted,)


def as_saved(value: Any) -> Any:
    """`value` as it will be once saved and loaded. What JSON can't hold, such as a path, becomes text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))
