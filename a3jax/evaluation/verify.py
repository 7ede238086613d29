"""Re-checks a report against the model, trusting none of the search."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.core.batches import gathered
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import Images, read_labels
from a3jax.engine import batches
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import are_probabilities
from a3jax.evaluation.inputs.admission import admit
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.model_identity import ModelIdentity
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import StrPath

_OTHER_MODEL = (
    "The model's fingerprint differs from the report's: are these the same weights? The code counts too."
)
# Two logits that differ by less than this share of their size can swap places on another device.
_TIE = 1e-5
_LISTED, _SAMPLE = 5, 64
# How far, in standard deviations, a randomised model's score may move on new keys.
_SIGMAS = 5


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `verify` returns. It is true if the report passed.

    Attributes:
        problems: A sentence for each check that failed.
        same_fingerprint: Whether the model is the one that the report was made with.
        ties: The images that this model now classifies the other way by no more than rounding. They are
            not failures.
    """

    report: Report = dataclasses.field(repr=False)
    problems: list[str]
    same_fingerprint: bool = True
    # The images that the same model now classifies the other way, by no more than rounding.
    ties: tuple[int, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        doubts = [] if self.same_fingerprint else [_OTHER_MODEL]
        if self.problems:
            return "\n  ".join(["Verification failed.", *self.problems, *doubts])
        witnesses = np.sum(self.report.status == "broken")
        masked = ", change nothing outside the mask," * (self.report.mask is not None)
        reached = "misclassified" if self.report.targets is None else "given their target class"
        verified = (
            f"Verified: all {witnesses:,} witnesses lie in the ball and the box{masked} and are {reached}, "
            "and the clean predictions agree."
        )
        if self.ties:
            verified += (
                f" The exceptions are {len(self.ties):,} ties within rounding: index {_listed(self.ties)}."
            )
        return "\n".join([verified, *doubts, str(self.report)])


class _CleanImages:
    """A report's test set, put together as it is read."""

    reads_on_demand, dtype = True, np.dtype(np.float32)

    def __init__(self, report: Report) -> None:
        self._report, self.shape = report, report.adversarial.shape

    def __getitem__(self, ids: np.ndarray | slice) -> np.ndarray:
        return self._report.clean_images(ids)


def verify(report: Report | StrPath, model: Model, images: Any = None, labels: Any = None) -> Verification:
    """Checks every witness, every clean prediction and the headline figures of a report or its folder.

    A report holds its own clean images. Pass `images` and `labels` to check that they are your test set.
    """
    report = report if isinstance(report, Report) else storage.load_report(report)
    try:
        saved = Images(_CleanImages(report), report.restrictions.bounds)
    except ValueError:
        return Verification(
            report, [f"Some saved images lie outside the box {report.restrictions.bounds or [0, 1]}."]
        )
    problems = list(_check_data(report, saved, *gathered(images, labels)))
    traced = admit(model, saved, report.labels, report.seed + 1, is_new=False)
    same = ModelIdentity.of(traced, saved).matches(report.description.model)
    ties: list[int] = []
    problems += _check_verdicts(report, saved, traced, ties if same and not report.stochastic else None)
    return Verification(report, problems, same, tuple(ties))


def own_model(report: Report, model: Model, refused: str) -> TracedModel:
    """The model, once its fingerprint shows that it is the report's. `refused` is for the message."""
    images = Images(report.clean_images(slice(_SAMPLE)), report.restrictions.bounds)
    # A randomised model gets new keys.
    traced = admit(model, images, report.labels, report.seed + 1, is_new=False)
    if not ModelIdentity.of(traced, images).matches(report.description.model):
        raise InputError(
            f"The model's fingerprint differs from the run's, so {refused}. Use the same weights and code."
        )
    return traced


def _listed(ids: Sequence[int]) -> str:
    return ", ".join(map(str, ids[:_LISTED])) + "…" * (len(ids) > _LISTED)


def _check_data(report: Report, saved: Images, images: Any, labels: Any) -> Iterator[str]:
    if saved.fingerprint(report.labels) != report.data_fingerprint:
        yield "The saved clean images or labels are not those that were evaluated."
    if images is not None:
        given = Images(images, saved.bounds)
        truth = read_labels(report.labels if labels is None else labels, len(given))
        if given.fingerprint(truth) != report.data_fingerprint:
            yield "The given images or labels are not those that were evaluated."
    if (report.robust != (report.status == "robust")).any():
        yield "The images' statuses and robust flags disagree."


def _check_verdicts(
    report: Report, clean: Images, model: TracedModel, ties: list[int] | None
) -> Iterator[str]:
    """If `ties` is a list, a prediction that differs by rounding alone goes there and is no problem."""
    conditions = report.restrictions
    threat, goal = report.threat(), conditions.goal(report.labels)

    def score(points: np.ndarray, ids: np.ndarray, goal: Goal, claimed_correct: np.ndarray) -> np.ndarray:
        verdict = model.verdict(points, goal[ids])
        if ties is None:
            return verdict.correct
        probabilities = are_probabilities(verdict.outputs)
        size = np.abs(verdict.logits(probabilities).max(axis=1))
        tied = np.abs(verdict.margins(goal[ids], probabilities)) < _TIE * size
        ties.extend(ids[tied & (verdict.correct != claimed_correct[ids])].tolist())
        return np.where(tied, claimed_correct[ids], verdict.correct)

    def judge(chunk: slice) -> tuple[np.ndarray, ...]:
        ids, points, moved = np.arange(report.n)[chunk], report.adversarial[chunk], report.perturbed[chunk]
        before = score(clean[chunk], ids, Goal(report.labels), report.status != "misclassified")
        after = before.copy()
        if moved.any():
            after[moved] = score(np.asarray(points[moved], np.float32), ids[moved], goal, report.robust)
        inside = threat.admits(points, clean[chunk], conditions.masks(ids, clean.shape[1:]))
        return inside, threat.distances(points, clean[chunk]), before, after

    inside, distances, before, after = batches.join([judge(chunk) for chunk in clean.chunks()])
    noise = _SIGMAS * (0.5 / model.verdict_draws) ** 0.5 if report.stochastic else 0
    right_before, broken = report.status != "misclassified", report.status == "broken"
    true_distances = np.select([broken, right_before], [distances, np.inf], 0)
    faults = {
        "witnesses lie outside the ball or the box" + " or the mask" * (report.mask is not None): ~inside,
        "witnesses are not at their recorded distance": ~np.isclose(
            report.witness_distance, true_distances, 0, 1e-9
        ),
        "witnesses " + ("are classified correctly" if goal.target is None else "miss their target"): broken
        & (after > 0.5 + noise),
        "images reported robust are misclassified": report.robust & (after < 0.5 - noise),
        "clean predictions differ from the report": np.where(
            right_before, before < 0.5 - noise, before > 0.5 + noise
        ),
    }
    for fault, where in faults.items():
        if where.any():
            yield f"{where.sum():,} {fault}: index {_listed(np.flatnonzero(where).tolist())}"
    for name, claimed, scores in (
        ("clean", report.clean_accuracy, before),
        ("robust", report.robust_accuracy, after),
    ):
        if not abs(claimed - scores.mean()) <= noise / report.n**0.5 + 1e-9:
            yield f"The {name} accuracy is {scores.mean():.2%}, and the report says {claimed:.2%}."
