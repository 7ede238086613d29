"""The result of an evaluation."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from a3jax.core.bounds import UNIT_RANGE, read_bounds
from a3jax.core.conditions import Conditions
from a3jax.core.errors import InputError
from a3jax.core.goal import Rule
from a3jax.core.images import as_pixels
from a3jax.core.threat import BUILT_IN_NORMS, BUILT_IN_THREATS, Threat, make_threat, norm_named, within
from a3jax.evaluation.identity.description import Description
from a3jax.evaluation.reports import printing
from a3jax.evaluation.reports.printing import confidence_interval

OUTSIDE = "outside:"  # before the name of an attack whose images were merged in
_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)  # the quantiles at which minimal distances are shown


@dataclasses.dataclass(frozen=True)
class Finding:
    """A reason to doubt a result.

    Attributes:
        code: A short name, such as "zero-gradients".
        message: What was seen, and what to do about it.
    """

    code: str
    message: str

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


@dataclasses.dataclass(frozen=True)
class AttackShare:
    """What one attack added, on the images that the attacks before it had left."""

    name: str
    broken: int
    forward_passes: int
    backward_passes: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class CurvePoint:
    eps: float
    robust_count: int
    robust_accuracy: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of an evaluation. It prints as a summary, and displays as a table in a notebook.

    A witness is a verified adversarial example. The fields from `labels` to `perturbed` are arrays with an
    entry for each image.

    Attributes:
        clean_accuracy: The share of all the images that the model classifies correctly.
        robust_accuracy: The share that it classifies correctly and for which no witness was found.
        findings: Reasons to doubt the result.
        notes: Anything unusual that leaves the result in no doubt.
        partial: Whether the run was stopped before its end, in which case it overstates robustness.
        cut_short: True if "a3-plus" ran out of gradients while it was still breaking images, and False if
            it had stopped breaking any. It is None for other attacks.
        description: What was run, as data: the model, the data, the threat, the goal, the attacks with
            their versions, and the seed.
        bounds: The range of the inputs.
        mask: The pixels that could change, or None for all.
        targets: Each image's target class, or None.
        goal_labels: What a goal function was given for each image, or None.
        attack_settings: All of the attack's parameters, as text.
        stochastic: Whether the model is randomised.
        search_draws: The number of keys over which the search averaged a randomised model's gradient.
        classes: The number of classes. A goal function has two: 1 where it is met, and otherwise 0.
        batch_size: The most images in one pass of the search.
        precision: The precision in which the search ran.
        shares: For each attack in turn, its `name`, the number of images `broken`, its `forward_passes`,
            its `backward_passes` and its `seconds`.
        forward_passes: The images sent through the model, including padding, checks and verification.
        backward_passes: The same for gradients. A gradient also counts as a forward pass.
        padding_passes: The search's forward passes that went to padding or to finished images.
        padding_gradients: The same for backward passes, which a budget doesn't count. Reports from before
            a3jax 0.3.0 have None.
        rejected_points: How many points the search took for witnesses that the verdict found to be
            classified correctly. The search went on for those images.
        passes_by_device: The forward passes of each device, host by host.
        seconds: The time taken, including compilation and the saved part of a resumed run.
        versions: The versions of a3jax and its main dependencies.
        device: The hardware that it ran on.
        source: The command line's model and data flags, with absolute paths, or what you passed as `source`.
        labels: The true classes. They are all 0 if a goal function's labels were not class numbers.
        robust: Whether the image is classified correctly and has no witness.
        status: "robust", "broken", or "misclassified" if the clean image already is.
        clean_predictions: The class predicted for the clean image, or -1 for NaN logits.
        adversarial_predictions: The same for `adversarial`.
        best_margin: The most by which a wrong logit came to exceed the true one, or the highest value of
            another goal. The search leaves an image once this is clearly positive.
        broken_by: The name of the attack that broke the image, "outside:NAME" for a merged attack, or "".
        broken_at_forward: The run's total of forward passes when the witness was verified, or -1.
        broken_at_backward: The same for backward passes.
        witness_distance: The witness's distance from the clean image. It is 0 for a misclassified image,
            and infinite for a robust one.
        adversarial: The witness of a broken image, and otherwise the clean image, in float32.
        perturbed: Whether `adversarial` replaces the clean image.
        originals: The clean images that it replaces. With them, a saved run can be checked alone.
    """

    kind: ClassVar[str] = "evaluation"

    description: Description
    attack_settings: str
    stochastic: bool
    search_draws: int
    classes: int
    batch_size: int
    precision: str

    clean_accuracy: float
    robust_accuracy: float
    findings: list[Finding]
    notes: list[str]
    shares: list[AttackShare]
    forward_passes: int
    backward_passes: int
    padding_passes: int
    padding_gradients: int | None
    rejected_points: int | None
    passes_by_device: list[int]
    seconds: float
    partial: bool
    cut_short: bool | None

    versions: dict[str, str]
    device: str
    source: dict[str, Any]

    labels: np.ndarray
    robust: np.ndarray
    status: np.ndarray
    clean_predictions: np.ndarray
    adversarial_predictions: np.ndarray
    best_margin: np.ndarray
    broken_by: np.ndarray
    broken_at_forward: np.ndarray
    broken_at_backward: np.ndarray
    witness_distance: np.ndarray
    adversarial: np.ndarray
    perturbed: np.ndarray
    originals: np.ndarray

    bounds: tuple[Any, Any] = UNIT_RANGE
    mask: np.ndarray | None = None
    targets: np.ndarray | None = None
    goal_labels: Any = None

    @property
    def norm(self) -> str:
        """The name of the norm."""
        return self.description.threat.norm

    @property
    def eps(self) -> float:
        """The largest radius."""
        return self.description.threat.radii[-1]

    @property
    def radii(self) -> list[float]:
        """All the radii, from the smallest."""
        return list(self.description.threat.radii)

    @property
    def conditions(self) -> dict[str, str]:
        """A hash or the value of each of the bounds, mask, targets, goal, reject class and surrogate that
        was given. It is empty for a standard run."""
        return self.description.conditions

    @property
    def attack(self) -> str:
        """The attack's name."""
        return self.description.attack_name

    @property
    def seed(self) -> int:
        """The seed of the random draws."""
        return self.description.seed

    @property
    def model_fingerprint(self) -> str:
        """A SHA-256 of the model's computation and weights. It changes with the version of JAX and the kind
        of device."""
        return self.description.model.fingerprint

    @property
    def model_probe(self) -> dict[str, Any] | None:
        """Part of what identifies the model when its fingerprint has changed in that way: a hash of the
        `weights`, some `outputs` on the first four images and, for a model with callbacks or its own
        derivative rules, part of a `gradient`."""
        model = self.description.model
        weights = [digest for scope, digest in model.hashes.items() if scope.startswith("weights")]
        if not weights:
            return None
        return {"weights": weights[0], "outputs": model.outputs, "gradient": model.gradient}

    @property
    def data_fingerprint(self) -> str:
        """A SHA-256 of the images and labels, which is the same whether the channels come first or last."""
        return self.description.data

    @property
    def outside_shares(self) -> list[AttackShare]:
        """The `shares` of the attacks whose images were merged in."""
        return [share for share in self.shares if share.name.startswith(OUTSIDE)]

    @property
    def has_goal_function(self) -> bool:
        """Whether a goal function decided the verdicts. A report doesn't hold it, so `verify` needs it."""
        return "goal" in self.description.goal

    @property
    def restrictions(self) -> Conditions:
        """The run's bounds, mask, targets and rule themselves, where `conditions` has their hashes."""
        rule = Rule.from_saved(self.targets is not None, self.description.goal)
        return Conditions(read_bounds(self.bounds), self.mask, self.targets, rule, self.goal_labels)

    @property
    def is_standard(self) -> bool:
        """Whether it has a usual norm and none of the conditions, so that it compares with other runs."""
        return not self.conditions and self.norm in BUILT_IN_NORMS

    @property
    def condition_phrases(self) -> list[str]:
        """How it departs from a standard run, as phrases that can follow "with"."""
        bounds, rule, name = self.restrictions.bounds, self.restrictions.rule, self.description.goal_name
        free = 1 if self.mask is None else self.mask.mean()
        phrases = {
            "bounds": f"inputs in {bounds}",
            "mask": f"a mask that lets {100 * free:.3g}% of the input change",
            "targets": "a given target class for each image",
            **rule.phrases,
            "goal": f"the goal function {name}" if name else "a goal function",
            "surrogate": "gradients from a surrogate model",
        }
        return [phrase for condition, phrase in phrases.items() if condition in self.conditions]

    def threat(self, eps: float | None = None) -> Threat:
        """The run's threat model, at its largest radius or at another."""
        built_in = BUILT_IN_THREATS.get(self.norm)
        kind = built_in if built_in and not self.description.threat.code else norm_named(self.norm)
        if self.description.threat.code and kind is built_in:
            raise InputError(
                f"The run was made with a threat of your own called {self.norm}, and not with a3jax's. "
                "Define that class first."
            )
        return make_threat(kind, self.eps if eps is None else eps, self.restrictions.bounds)

    def robust_at(self, eps: float) -> np.ndarray:
        """Which images are classified correctly and have no witness within eps."""
        return ~within(self.witness_distance, eps, self.restrictions.bounds)

    @property
    def n(self) -> int:
        """The number of images."""
        return len(self.labels)

    @property
    def clean_count(self) -> int:
        """The number of images that are classified correctly."""
        return int(np.sum(self.status != "misclassified"))

    @property
    def robust_count(self) -> int:
        """The number of robust images."""
        return int(self.robust.sum())

    @property
    def clean_interval(self) -> tuple[float, float]:
        """An exact (Clopper-Pearson) 95% interval for the clean accuracy, over the sampling of images."""
        return confidence_interval(self.clean_accuracy, self.n)

    @property
    def robust_interval(self) -> tuple[float, float]:
        """The same interval for the robust accuracy."""
        return confidence_interval(self.robust_accuracy, self.n)

    @property
    def curve(self) -> list[CurvePoint]:
        """The `eps`, `robust_count` and `robust_accuracy` at each radius, from the smallest."""
        smaller = map(self._point_at, self.radii[:-1])
        return [*smaller, CurvePoint(self.eps, self.robust_count, self.robust_accuracy)]

    def _point_at(self, eps: float) -> CurvePoint:
        count = int(self.robust_at(eps).sum())
        return CurvePoint(eps, count, count / self.n)

    def clean_images(self, ids: np.ndarray | slice) -> np.ndarray:
        """These images as they were evaluated, in float32."""
        rows = np.arange(self.n)[ids]
        clean, moved = np.array(self.adversarial[rows], np.float32), self.perturbed[rows]
        clean[moved] = as_pixels(self.originals[np.cumsum(self.perturbed)[rows[moved]] - 1])
        return clean

    def records(self) -> list[dict[str, Any]]:
        """A dictionary of each image's results, as `pandas.DataFrame(report.records())` takes them.

        The keys are `image` (its index), `label`, `status`, `robust`, `clean_prediction`,
        `adversarial_prediction`, `best_margin`, `witness_distance`, `broken_by`, `broken_at_forward`,
        `broken_at_backward`, and `target` if there are targets.
        """
        columns = {
            "image": np.arange(self.n),
            "label": self.labels,
            **({} if self.targets is None else {"target": self.targets}),
            "status": self.status,
            "robust": self.robust,
            "clean_prediction": self.clean_predictions,
            "adversarial_prediction": self.adversarial_predictions,
        }
        others = "best_margin", "witness_distance", "broken_by", "broken_at_forward", "broken_at_backward"
        columns |= {name: getattr(self, name) for name in others}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def __repr__(self) -> str:
        return printing.as_text(self)

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        return printing.as_html(self)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Distances(Report):
    """A report whose witnesses are the nearest that were found. Its `eps` only limits the search.

    Each distance is an upper bound on the true minimum, with a verified witness in `adversarial`.
    """

    kind = "distances"

    @property
    def distances(self) -> np.ndarray:
        """For each image: 0 if it is misclassified, infinite if nothing was found, and else the distance."""
        return self.witness_distance

    @property
    def median(self) -> float:
        """The median distance of the images that are classified correctly, or NaN if there are none."""
        return float(np.median(self.distances[self.distances > 0])) if self.clean_count else np.nan

    def accuracy_at(self, eps: float) -> float:
        """The robust accuracy at any radius."""
        return float(self.robust_at(eps).mean())

    @property
    def curve(self) -> list[CurvePoint]:
        """The whole curve: the robust accuracy at 0, and from each distance at which it drops."""
        ordered = np.sort(self.distances)
        radii = np.unique([0, *ordered[np.isfinite(ordered)]])
        counts = self.n - np.searchsorted(ordered, radii, side="right")
        return [
            CurvePoint(eps, n, n / self.n) for eps, n in zip(radii.tolist(), counts.tolist(), strict=True)
        ]

    @property
    def typical_points(self) -> list[CurvePoint]:
        """A few points of the curve, at round radii that span the distances that were found."""
        found = self.distances[self.distances > 0]
        radii = np.quantile(found, _SHARES, method="lower") if len(found) else np.zeros(0)
        rounded = dict.fromkeys(float(f"{radius:.3g}") for radius in radii if radius < np.inf)
        return list(map(self._point_at, rounded))
