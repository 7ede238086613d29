"""The arguments of an evaluation, checked from the cheapest to the dearest."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.a3_plus import QUICK_BUDGET, QUICK_BUDGET_IF_RANDOMISED
from a3jax.attacks.base import refuse_unfit
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.core import losses
from a3jax.core.batches import gathered
from a3jax.core.bounds import Bounds, read_bounds
from a3jax.core.classifier import Model
from a3jax.core.conditions import Conditions, read_goal_labels, read_mask, read_targets
from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch
from a3jax.core.goal import Goal, GoalChoice, Rule
from a3jax.core.images import Images, read_labels
from a3jax.core.settings import is_users
from a3jax.core.threat import NormChoice, Threat, make_threat
from a3jax.engine.ledger import Problem
from a3jax.engine.model import TracedModel
from a3jax.engine.platform import CPU
from a3jax.evaluation.inputs import goals
from a3jax.evaluation.inputs.admission import admit, admit_surrogate
from a3jax.evaluation.inputs.own_threat import check_threat
from a3jax.kernels import Kernel
from a3jax.kernels.base import checked_count
from a3jax.transforms import routes
from a3jax.transforms.precision import Precision

Radii = float | Sequence[float] | np.ndarray | None
Budget = float | str | None
_UNBOUNDED = 1e18  # as a radius, whose square still fits in float32
_LONGEST_USUAL_CURVE = 10


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Arguments:
    """What a user gave `evaluate`, `check` or `minimal_distances`, or what a sweep gives for one cell."""

    model: Model
    images: Any
    labels: Any
    norm: NormChoice
    eps: Radii = None
    attack: AttackChoice | None = None
    seed: int = 0
    batch_size: int | None = None
    budget: Budget = None
    precision: str = "auto"
    bounds: Any = None
    mask: Any = None
    targets: Any = None
    goal: GoalChoice = None
    reject_class: int | None = None
    surrogate: Model | None = None
    trust_labels: bool = False

    @classmethod
    def among(cls, parameters: Mapping[str, Any], **others: Any) -> Self:
        """Those of a function's `locals()` that are named here."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in parameters.items() if name in names} | others)


class Request(NamedTuple):
    """The arguments once they are read and checked. Nothing later looks at what the user gave."""

    model: TracedModel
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
        """Those that the search may use, from the fastest."""
        rough = all(attack.allows_bfloat16 for attack in self.attacks)
        return self.model.devices.platform.allowed(self.precision, rough)


def read(given: Arguments) -> Request:
    """An attack that minimises takes no eps, and may go anywhere within the bounds."""
    bounds, minimises = read_bounds(given.bounds), isinstance(given.attack, Attack) and given.attack.minimises
    threats = make_threats(given.norm, 0 if minimises else given.eps, bounds)
    choose_attacks(given.attack, given.budget, threats)
    seed = checked_count(given.seed, "The seed", least=0)
    batch_size = None if given.batch_size is None else checked_count(given.batch_size, "The batch size")
    CPU.allowed(given.precision, allows_bfloat16=False)  # refuses a mistake before the model is traced
    rule = Rule.read(given.goal, given.reject_class, given.targets is not None)

    stored, given_labels = gathered(given.images, given.labels, beside=(given.mask, given.targets))
    images = Images(stored, bounds)
    if not minimises:
        _refuse_radius_for_each_image(given.eps, len(images))
    if rule.function is None:
        labels, goal_labels = read_labels(given_labels, len(images)), None
    else:
        labels, goal_labels = read_goal_labels(given_labels, len(images))
    mask, targets = read_mask(given.mask, images.shape), read_targets(given.targets, labels, len(images))
    if is_users(threats[0]):
        check_threat(threats[0], images.shape[1:])

    exact, whole_output = given.precision == "float32", rule.function is not None
    model = admit(given.model, images, labels, seed, exact=exact, whole_output=whole_output)
    conditions = goals.fitted(Conditions(bounds, mask, targets, rule, goal_labels), model, labels)
    if whole_output:
        goals.refuse_flat(conditions.goal(labels), model, images)
    surrogate = None if given.surrogate is None else admit_surrogate(given.surrogate, model, images)
    if minimises:
        threats = (threats[0].with_eps(min(threats[0].diameter(images.shape[1:]), _UNBOUNDED)),)
    attacks = choose_attacks(given.attack, given.budget, threats, model.classifier.stochastic)
    needs_witness = len(threats) > 1 or minimises or rule.targeted or rule.reject_class is not None
    if model.classifier.stochastic and needs_witness:
        raise InputError(
            "A randomised model's accuracy is a mean, which one witness can't settle. Give one eps and no "
            "targets or reject_class, and use evaluate."
        )
    request = Request(
        model=model,
        images=images,
        labels=labels,
        threats=threats,
        attacks=attacks,
        seed=seed,
        batch_size=batch_size,
        precision=given.precision,
        published_accuracy=getattr(given.model, "published_accuracy", None),
        conditions=conditions,
        surrogate=surrogate,
        notes=tuple(getattr(given.labels, "notes", ())),
        one_hot=not whole_output and math.prod(np.shape(given_labels)) > len(labels),
        trust_labels=given.trust_labels,
    )
    _refuse_unfit_attacks(request)
    return request


def _refuse_unfit_attacks(request: Request) -> None:
    problem = request.problem
    for attack in request.attacks:
        kernels = [kernel for part in attack.parts(problem) for kernel in part.kernels(problem)]
        refuse_unfit(attack.name, kernels, problem, request.leader.gradient_error)
    functions = losses.numbered(request.kernels)[1]
    losses.refuse_loss_beside_goal(problem.rule, bool(functions))
    for loss in functions:
        problem.traced_loss(loss)


def _refuse_radius_for_each_image(eps: Radii, images: int) -> None:
    """`perturb` reads such an array as each image's own radius. A short list in order is surely a curve."""
    radii = np.asarray(_listed(eps), float)
    steps = np.diff(radii)
    is_curve = len(radii) <= _LONGEST_USUAL_CURVE and ((steps > 0).all() or (steps < 0).all())
    if len(radii) == images and steps.any() and not is_curve:
        raise InputError(
            f"eps holds {images:,} radii, as many as there are images, so it could mean one radius for each "
            "image, or a curve in which every image is attacked at every radius. For one each, use "
            "a3jax.perturb, or compare them with the `distances` of a3jax.minimal_distances. For a curve, "
            "repeat one of the radii, as in `eps=[*eps, eps[0]]`."
        )


def _listed(eps: Radii) -> Any:
    eps = without_torch(eps)
    if isinstance(eps, list | tuple):
        return eps
    shape = getattr(eps, "shape", ())
    return np.ravel(eps) if shape and shape[0] == math.prod(shape) else [eps]


def make_threats(norm: NormChoice, eps: Radii, bounds: Bounds | None = None) -> tuple[Threat, ...]:
    radii = _listed(eps)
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
