"""The arguments of an evaluation, checked from the cheapest to the dearest."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.a3_plus import QUICK_BUDGET, QUICK_BUDGET_IF_RANDOMISED
from a3jax.attacks.base import refuse_unfit
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.core.batches import gathered
from a3jax.core.bounds import Bounds, read_bounds
from a3jax.core.classifier import Model
from a3jax.core.conditions import Conditions, check_target_range, read_mask, read_targets
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import Images, read_labels
from a3jax.core.threat import NormChoice, Threat, make_threat
from a3jax.engine.ledger import Problem
from a3jax.engine.model import TracedModel
from a3jax.evaluation.inputs.admission import admit, admit_surrogate
from a3jax.evaluation.reports.fingerprint import Fingerprint
from a3jax.kernels import Kernel
from a3jax.kernels.base import checked_count
from a3jax.transforms.precision import Precision

Radii = float | Sequence[float] | np.ndarray | None
Budget = float | str | None
PRECISIONS = ("auto", Precision.FLOAT32.value)
_UNBOUNDED = 1e18  # as a radius, whose square still fits in float32


class Request(NamedTuple):
    model: TracedModel
    fingerprint: Fingerprint
    images: Images
    labels: np.ndarray
    threats: tuple[Threat, ...]  # from the smallest radius to the largest
    attacks: tuple[Attack, ...]
    seed: int
    batch_size: int | None
    precision: str
    published_accuracy: float | None  # a zoo model's, on clean images
    conditions: Conditions
    surrogate: TracedModel | None
    notes: tuple[str, ...]  # from a3jax.data's loaders
    one_hot: bool
    trust_labels: bool

    @property
    def leader(self) -> TracedModel:
        """The model whose gradients lead the search."""
        return self.surrogate or self.model

    @property
    def goal(self) -> Goal:
        return self.conditions.goal(self.labels)

    @property
    def attack_name(self) -> str:
        return ",".join(attack.name for attack in self.attacks)

    @property
    def problem(self) -> Problem:
        """As far as it is known before the model's checks, at the largest radius."""
        model = self.model
        return Problem(
            threat=self.threats[-1],
            images=len(self.images),
            classes=model.classes,
            differentiable=self.leader.gradient_error is None,
            surrogates=self.leader.surrogates,
            draws=max(attack.draws for attack in self.attacks) if model.classifier.stochastic else 1,
            radii=len(self.threats),
            masked=self.conditions.mask is not None,
            targeted=self.conditions.targets is not None,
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
        """Those that the search may use, from the fastest."""
        if self.precision != "auto":
            return [Precision.FLOAT32]
        rough = all(attack.allows_bfloat16 for attack in self.attacks)
        return [p for p in self.model.devices.platform.precisions if rough or p is not Precision.BFLOAT16]


def make_request(
    model: Model,
    images: Any,
    labels: Any,
    norm: NormChoice,
    eps: Radii,
    attack: AttackChoice | None,
    seed: int,
    batch_size: int | None,
    budget: Budget,
    precision: str,
    *,
    bounds: Any = None,
    mask: Any = None,
    targets: Any = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
) -> Request:
    """An attack that minimises takes no eps, and may go anywhere within the bounds."""
    bounds, minimises = read_bounds(bounds), isinstance(attack, Attack) and attack.minimises
    threats = make_threats(norm, 0 if minimises else eps, bounds)
    choose_attacks(attack, budget, threats)
    seed = checked_count(seed, "The seed", least=0)
    if batch_size is not None:
        batch_size = checked_count(batch_size, "The batch size")
    if precision not in PRECISIONS:
        raise InputError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, and is {precision!r}.")
    notes = tuple(getattr(labels, "notes", ()))
    images, labels = gathered(images, labels, beside=(mask, targets))
    images = Images(images, bounds)
    labels, given = read_labels(labels, len(images)), labels
    conditions = Conditions(bounds, read_mask(mask, images.shape), read_targets(targets, labels, len(images)))
    traced = admit(model, images, labels, seed)
    check_target_range(conditions.targets, traced.classes)
    guide = None if surrogate is None else admit_surrogate(surrogate, traced, images)
    if minimises:
        threats = (threats[0].with_eps(min(threats[0].diameter(images.shape[1:]), _UNBOUNDED)),)
    attacks = choose_attacks(attack, budget, threats, traced.classifier.stochastic)
    if traced.classifier.stochastic and (len(threats) > 1 or targets is not None or minimises):
        raise InputError(
            "A randomised model's accuracy is a mean, which one witness can't settle. Give one eps and no "
            "targets, and use evaluate."
        )
    fingerprint, published = Fingerprint.of(traced, images), getattr(model, "published_accuracy", None)
    request = Request(
        traced,
        fingerprint,
        images,
        labels,
        threats,
        attacks,
        seed,
        batch_size,
        precision,
        published,
        conditions,
        guide,
        notes,
        one_hot=math.prod(np.shape(given)) > len(labels),
        trust_labels=trust_labels,
    )
    for chosen in attacks:
        kernels = [
            kernel for part in chosen.parts(request.problem) for kernel in part.kernels(request.problem)
        ]
        refuse_unfit(chosen.name, kernels, request.problem, request.leader.gradient_error)
    return request


def make_threats(norm: NormChoice, eps: Radii, bounds: Bounds | None = None) -> tuple[Threat, ...]:
    radii: Any = eps if isinstance(eps, list | tuple) or getattr(eps, "shape", ()) != () else [eps]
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
