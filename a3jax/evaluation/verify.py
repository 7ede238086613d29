"""Re-checks a report against the model, trusting none of the search."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.conditions import Conditions, read_goal_labels
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, GoalChoice, Rule
from a3jax.core.images import Images, read_labels
from a3jax.core.loaders import gathered
from a3jax.engine import batches
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import are_probabilities
from a3jax.evaluation.identity.model_identity import ModelIdentity
from a3jax.evaluation.inputs import users_code
from a3jax.evaluation.inputs.opening import open_model
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import StrPath

_OTHER_MODEL = (
    "The model's fingerprint differs from the report's: are these the same weights? The code counts too."
)
_OTHER_GOAL = (
    "The goal's hash differs from the report's: is it the same function, and the same version of JAX?"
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
        same_goal: Whether any goal function is the one that the report was made with.
    """

    report: Report = dataclasses.field(repr=False)
    problems: list[str]
    same_fingerprint: bool = True
    ties: tuple[int, ...] = ()
    same_goal: bool = True

    @property
    def passed(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        doubts = [] if self.same_fingerprint else [_OTHER_MODEL]
        if not self.same_goal:
            doubts.append(_OTHER_GOAL)
        if self.problems:
            return "\n  ".join(["Verification failed.", *self.problems, *doubts])
        witnesses = np.sum(self.report.status == "broken")
        mask = "" if self.report.mask is None else ", change nothing outside the mask,"
        verified = (
            f"Verified: all {witnesses:,} witnesses lie in the ball and the box{mask} and "
            f"{_witness_phrases(self.report)[0]}, and the clean predictions agree."
        )
        if ties := self.ties:
            verified += f" The exceptions are {len(ties):,} ties within rounding: index {_listed(ties)}."
        return "\n".join([verified, *doubts, str(self.report)])


class _CleanImages:
    """A report's test set, put together as it is read."""

    reads_on_demand, dtype = True, np.dtype(np.float32)

    def __init__(self, report: Report) -> None:
        self._report, self.shape = report, report.adversarial.shape

    def __getitem__(self, ids: np.ndarray | slice) -> np.ndarray:
        return self._report.clean_images(ids)


def verify(
    report: Report | StrPath, model: Model, images: Any = None, labels: Any = None, *, goal: GoalChoice = None
) -> Verification:
    """Checks every witness, every clean prediction and the headline figures of a report or its folder.

    A report holds its own clean images. Pass `images` and `labels` to check that they are your test set.
    It holds no code, so if the run had a goal function, pass that as `goal`.
    """
    report = report if isinstance(report, Report) else storage.load_report(report)
    bounds = report.restrictions.bounds
    try:
        saved = Images(_CleanImages(report), bounds)
    except ValueError:
        return Verification(report, [f"Some saved images lie outside the box {bounds or [0, 1]}."])
    problems = list(_check_data(report, saved, *gathered(images, labels)))
    traced, goals, same_model = _reopen(report, model, saved, goal)
    faults, ties = _check_verdicts(report, saved, traced, goals, same_model and not report.stochastic)
    function = goals.rule.function
    same_goal = function is None or function.signature == report.description.goal["goal"]
    return Verification(report, problems + faults, same_model, ties, same_goal)


def own_model(report: Report, model: Model, goal: GoalChoice, refused: str) -> tuple[TracedModel, Goal]:
    """Traces the model for a report, and returns it with each image's goal.

    Any model but the report's is refused. `refused` says what follows, as in "nothing was merged".
    """
    images = Images(report.clean_images(slice(_SAMPLE)), report.restrictions.bounds)
    traced, goals, same_model = _reopen(report, model, images, goal)
    if not same_model:
        raise InputError(
            f"The model's fingerprint differs from the run's, so {refused}. Use the same weights and code."
        )
    return traced, goals


def _reopen(report: Report, model: Model, images: Images, goal: GoalChoice) -> tuple[TracedModel, Goal, bool]:
    """The traced model, each image's goal, and whether the model is the report's."""
    conditions, has_function = report.restrictions, report.has_goal_function
    given = Rule.read(goal, None, False)
    if has_function and given.function is None:
        raise InputError(
            "The run was made with a goal function, which a report can't hold. Pass it as `goal`."
        )
    if has_function:
        conditions = dataclasses.replace(conditions, rule=given)
    elif goal is not None and given != conditions.rule:
        raise InputError(
            "The run was not made with that goal, and its report holds its own. Leave `goal` out."
        )
    # A randomised model gets new keys.
    traced = open_model(
        model, images, report.labels, report.seed + 1, is_new=False, whole_output=has_function
    )
    goals = users_code.with_traced_goal(conditions, traced, report.labels).goal(report.labels)
    return traced, goals, ModelIdentity.of(traced, images).matches(report.description.model)


def _witness_phrases(report: Report) -> tuple[str, str]:
    """Words for what the witnesses do if they hold, and for what they do if they don't."""
    rule = report.restrictions.rule
    if report.has_goal_function:
        return "meet the goal", "miss the goal"
    if rule.targeted:
        return "are given their target class", "miss their target"
    if rule.reject_class is not None:
        return "are misclassified and accepted", "are classified correctly or rejected"
    if rule.top_k > 1:
        return f"have their label outside the top {rule.top_k}", f"have their label in the top {rule.top_k}"
    return "are misclassified", "are classified correctly"


def _listed(ids: Sequence[int]) -> str:
    first = ", ".join(map(str, ids[:_LISTED]))
    return f"{first}…" if len(ids) > _LISTED else first


def _check_data(report: Report, saved: Images, images: Any, labels: Any) -> Iterator[str]:
    if saved.fingerprint(report.labels) != report.data_fingerprint:
        yield "The saved clean images or labels are not those that were evaluated."
    if images is not None or labels is not None:
        given = saved if images is None else Images(images, saved.bounds)
        truth, rows = report.labels, report.goal_labels
        if labels is not None and report.has_goal_function:
            truth, rows = read_goal_labels(labels, len(given))
        else:
            truth = read_labels(truth if labels is None else labels, len(given))
        rows_hash = Conditions(goal_labels=rows).digests().get("goal_labels")
        same_rows = rows_hash == report.conditions.get("goal_labels")
        if given.fingerprint(truth) != report.data_fingerprint or not same_rows:
            yield "The given images or labels are not those that were evaluated."
    if (report.robust != (report.status == "robust")).any():
        yield "The images' statuses and robust flags disagree."


def _check_verdicts(
    report: Report, saved: Images, model: TracedModel, goal: Goal, allows_ties: bool
) -> tuple[list[str], tuple[int, ...]]:
    """Judges every image again, and returns the problems and the ties. No point is pulled into the ball."""
    threat, parts, tied = report.threat(), [], np.zeros(report.n, bool)

    def score(points: np.ndarray, ids: np.ndarray, goal: Goal, claimed: np.ndarray) -> np.ndarray:
        verdict = model.verdict(points, goal)
        if not allows_ties:
            return verdict.correct
        probabilities = not model.whole_output and are_probabilities(verdict.outputs)
        is_tie = np.abs(verdict.margins(goal, probabilities)) < _TIE * verdict.sizes(goal, probabilities)
        tied[ids] |= is_tie & (verdict.correct != claimed)
        return np.where(is_tie, claimed, verdict.correct)

    for chunk in saved.chunks():
        ids, clean, points = np.arange(report.n)[chunk], saved[chunk], report.adversarial[chunk]
        before = score(clean, ids, goal.when_clean[ids], report.status[ids] != "misclassified")
        after, moved = before.copy(), report.perturbed[ids]
        if moved.any():
            witnesses, own = np.asarray(points[moved], np.float32), ids[moved]
            after[moved] = score(witnesses, own, goal[own], report.robust[own])
        inside = threat.admits(points, clean, report.restrictions.masks(ids, saved.shape[1:]))
        parts.append((inside, threat.distances(points, clean), before, after))

    inside, distances, before, after = batches.join(parts)
    noise = _SIGMAS * (0.5 / model.verdict_draws) ** 0.5 if report.stochastic else 0
    was_right, broken = report.status != "misclassified", report.status == "broken"
    distances = np.select([broken, was_right], [distances, np.inf], 0)
    differs = np.where(was_right, before < 0.5 - noise, before > 0.5 + noise)
    mask = "" if report.mask is None else " or the mask"
    misplaced = ~np.isclose(report.witness_distance, distances, 0, 1e-9)
    faults = {
        f"witnesses lie outside the ball or the box{mask}": ~inside,
        "witnesses are not at their recorded distance": misplaced,
        f"witnesses {_witness_phrases(report)[1]}": broken & (after > 0.5 + noise),
        "images reported robust are misclassified": report.robust & (after < 0.5 - noise),
        "clean predictions differ from the report": differs,
    }
    problems = [
        f"{where.sum():,} {fault}: index {_listed(np.flatnonzero(where).tolist())}"
        for fault, where in faults.items()
        if where.any()
    ]
    accuracies = {"clean": (report.clean_accuracy, before), "robust": (report.robust_accuracy, after)}
    for name, (claimed, scores) in accuracies.items():
        if not abs(claimed - scores.mean()) <= noise / report.n**0.5 + 1e-9:
            problems.append(f"The {name} accuracy is {scores.mean():.2%}, and the report says {claimed:.2%}.")
    return problems, tuple(np.flatnonzero(tied).tolist())
