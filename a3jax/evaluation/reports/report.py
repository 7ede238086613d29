"""The result of an evaluation, and how it prints."""

import dataclasses
import textwrap
from typing import Any

import numpy as np
from scipy import special

from a3jax.core.bounds import UNIT_RANGE, read_bounds
from a3jax.core.conditions import Conditions
from a3jax.core.errors import InputError
from a3jax.core.goal import Rule
from a3jax.core.images import as_pixels
from a3jax.core.sparse import Sparse
from a3jax.core.threat import BUILT_IN_NORMS, BUILT_IN_THREATS, Threat, make_threat, norm_named, within
from a3jax.evaluation.reports.description import Description
from a3jax.output import tables

OUTSIDE = "outside:"  # before the name of an attack whose images were merged in
_PARTIAL = "PARTIAL: the run was stopped, so it overstates robustness. Run it again."
_CUT_SHORT = (
    "a3-plus ran out of gradients before further breaks had become unlikely. A larger budget may find more."
)
_RAN_ITS_COURSE = "a3-plus went on until nothing more was falling."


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
        originals: The clean images that it replaces. `clean_images` returns any clean image.
    """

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
    # The images that `adversarial` replaces, and where: with them, a saved run can be checked alone.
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
        probe = {"weights": model.weights, "outputs": model.outputs, "gradient": model.gradient}
        return probe if model.weights else None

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
        goal = self.description.goal
        rule = Rule(self.targets is not None, goal.get("reject_class"), goal.get("top_k", 1))
        return Conditions(read_bounds(self.bounds), self.mask, self.targets, rule, self.goal_labels)

    @property
    def is_standard(self) -> bool:
        """Whether it has a usual norm and none of the conditions, so that it compares with other runs."""
        return not self.conditions and self.norm in BUILT_IN_NORMS

    @property
    def condition_phrases(self) -> list[str]:
        """How it departs from a standard run, as phrases that can follow "with"."""
        phrases = [f"inputs in {self.restrictions.bounds}"] if "bounds" in self.conditions else []
        if self.mask is not None:
            phrases.append(f"a mask that lets {100 * self.mask.mean():.3g}% of the input change")
        rule, name = self.restrictions.rule, self.description.goal_name
        others = {
            "a given target class for each image": rule.targeted,
            f"class {rule.reject_class} as rejection": rule.reject_class is not None,
            f"top-{rule.top} accuracy": rule.top > 1,
            f"the goal function {name}" if name else "a goal function": self.has_goal_function,
            "gradients from a surrogate model": "surrogate" in self.conditions,
        }
        return [*phrases, *filter(others.get, others)]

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
        counts = [int(self.robust_at(eps).sum()) for eps in self.radii[:-1]]
        smaller = [
            CurvePoint(eps, count, count / self.n) for eps, count in zip(self.radii, counts, strict=False)
        ]
        return [*smaller, CurvePoint(self.eps, self.robust_count, self.robust_accuracy)]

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
            "best_margin": self.best_margin,
            "witness_distance": self.witness_distance,
            "broken_by": self.broken_by,
            "broken_at_forward": self.broken_at_forward,
            "broken_at_backward": self.broken_at_backward,
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _title(self) -> str:
        names = ",".join(attack.name + attack.earlier_version for attack in self.description.attacks)
        return f"{names} at {self.norm} eps={format_eps(self.eps, self.norm)}"

    def _result_lines(self) -> list[str]:
        return [
            self._accuracy_line("Robust accuracy", self.robust_accuracy, self.robust_count),
            *map(self._radius_line, reversed(self.curve[:-1])),
        ]

    def _shown_points(self) -> list[CurvePoint]:
        return self.curve

    def _summary(self) -> list[str]:
        """Results other than accuracies."""
        return []

    def _ending(self) -> list[str]:
        return [] if self.cut_short is None else [_CUT_SHORT if self.cut_short else _RAN_ITS_COURSE]

    def _heading(self) -> str:
        return ", ".join(
            [self._title(), f"seed {self.seed}", *(f"with {text}" for text in self.condition_phrases)]
        )

    def _accuracy_cells(self, share: float, count: int) -> tuple[str, str, str]:
        counted = f"mean over {self.n:,} images" if self.stochastic else f"{count:,}/{self.n:,}"
        return f"{share:.2%}", counted, "{:.2%} to {:.2%}".format(*confidence_interval(share, self.n))

    def _accuracy_line(self, name: str, share: float, count: int) -> str:
        return "  {:<16} {:>7}  {}, 95% interval {}".format(name, *self._accuracy_cells(share, count))

    def _radius_line(self, point: CurvePoint) -> str:
        return self._accuracy_line(
            f"  at {format_eps(point.eps, self.norm)}", point.robust_accuracy, point.robust_count
        )

    def _cost(self) -> str:
        return (
            f"{self.forward_passes:,} forward and {self.backward_passes:,} backward passes in "
            f"{duration(self.seconds)} on {self.device} "
            f"(a3jax {self.versions['a3jax']}, jax {self.versions['jax']})"
        )

    def __repr__(self) -> str:
        lines = [
            *[_PARTIAL] * self.partial,
            self._heading(),
            self._accuracy_line("Clean accuracy", self.clean_accuracy, self.clean_count),
            *self._result_lines(),
            *format_findings(self.findings),
            *(f"  Note: {note}" for note in self.notes),
            *(f"  {line}" for line in self._ending()),
        ]
        if len(self.shares) > 1:
            lines += [
                f"    {share.name:<14} broke {share.broken:>6,} in {share.forward_passes:>11,} forward and "
                f"{share.backward_passes:>11,} backward passes"
                for share in self.shares
            ]
        return "\n".join([*lines, f"  {self._cost()}"])

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        accuracies = {"Clean": (self.clean_accuracy, self.clean_count)} | {
            f"Robust at {format_eps(p.eps, self.norm)}": (p.robust_accuracy, p.robust_count)
            for p in self._shown_points()
        }
        columns = ("", "Accuracy", "Images", "95% interval")
        rows = [
            dict(zip(columns, (name, *self._accuracy_cells(*figures)), strict=True))
            for name, figures in accuracies.items()
        ]
        notes = [*(f"Finding {finding}" for finding in self.findings), *(f"Note: {n}" for n in self.notes)]
        caption = f"{_PARTIAL} " * self.partial + self._heading()
        return tables.html(rows, caption, [*self._summary(), *notes, *self._ending(), self._cost()])


def confidence_interval(share: float, n: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval."""
    k = share * n
    low = special.betaincinv(k, n - k + 1, 0.025) if share > 0 else 0.0
    high = special.betaincinv(k + 1, n - k, 0.975) if share < 1 else 1.0
    return float(low), float(high)


def is_counted(norm: str) -> bool:
    """Whether its eps is a whole number of pixels."""
    return norm.lower() in (
        name.lower() for name, kind in BUILT_IN_THREATS.items() if issubclass(kind, Sparse)
    )


def format_eps(eps: float, norm: str = "") -> str:
    """8/255 where that is exactly what it is, and never rounded: 0.031 is another radius."""
    if is_counted(norm) and eps == int(eps):
        return str(int(eps))
    levels = round(eps * 255, 3)
    return f"{levels:g}/255" if len(repr(eps)) > 8 and levels / 255 == eps else repr(eps)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_findings(findings: list[Finding]) -> list[str]:
    return [
        textwrap.fill(str(f), 100, initial_indent="  Finding ", subsequent_indent="    ") for f in findings
    ]
