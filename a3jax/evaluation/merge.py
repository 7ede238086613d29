"""Adversarial images that someone else's attack made: each is verified before it counts."""

import dataclasses
from typing import Any

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.images import as_array
from a3jax.core.threat import Threat
from a3jax.engine.judge import examine
from a3jax.engine.verdict import are_probabilities
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import OUTSIDE, AttackShare, Report
from a3jax.evaluation.verify import own_model, verify

OUTCOMES = {
    "new": "broke an image that was robust",
    "closer": "hold at a smaller radius than the run's own witness",
    "known": "are for images that were already broken or misclassified",
    "harmless": "are classified correctly",
    "outside-ball": "lie outside the ball",
    "outside-box": "have pixels that are NaN or outside [0, 1]",
}
_LONGEST_NAME = 100
# Other libraries project in float32. A point that they leave this far out is pulled in, and then judged.
_ROUNDING, _RELATIVE_ROUNDING = 1e-6, 1e-5
_CHUNK = 256
_OF_A_WITNESS = ("witness_distance", "adversarial_predictions", "best_margin")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Merge:
    """What `merge_witnesses` returns: the new report, and a key of `OUTCOMES` for each image handed in."""

    report: Report
    outcomes: np.ndarray
    accuracy_before: float

    @property
    def counts(self) -> dict[str, int]:
        return {outcome: int(np.sum(self.outcomes == outcome)) for outcome in OUTCOMES}

    @property
    def changed(self) -> bool:
        return bool(self.counts["new"] or self.counts["closer"])

    def __repr__(self) -> str:
        before, after = self.accuracy_before, self.report.robust_accuracy
        change = f"falls from {before:.2%} to {after:.2%}" if after < before else f"stays at {before:.2%}"
        lines = [f"  {count:>7,} {OUTCOMES[outcome]}" for outcome, count in self.counts.items() if count]
        heading = f"Of the {len(self.outcomes):,} images handed in:"
        return "\n".join([heading, *lines, f"The best known robust accuracy {change}."])


def merge_witnesses(report: Report, model: Model, adversarial: Any, name: str, indices: Any = None) -> Merge:
    """`report` with every valid witness in `adversarial` added. It changes nothing that it is given."""
    _refuse_unfit(report, name)
    points, indices = _aligned(report, adversarial, indices)
    traced, goal = own_model(report, model, None, "nothing was merged")
    threat, balls = report.threat(), [report.threat(eps) for eps in report.radii]
    outcomes, witnesses = np.full(len(points), "", object), {}
    draft = dataclasses.replace(report, **{name: getattr(report, name).copy() for name in _OF_A_WITNESS})
    for rows in np.split(np.arange(len(points)), range(_CHUNK, len(points), _CHUNK)):
        clean = report.clean_images(indices[rows])
        settled, outcomes[rows] = _settle(threat, points[rows], clean)
        if not (inside := outcomes[rows] == "").any():
            continue
        rows, clean, ids = rows[inside], clean[inside], indices[rows[inside]]
        settled, admissible, verdict = examine(traced, threat, settled[inside], clean, goal[ids])
        distances = threat.distances(settled, clean)
        margins = verdict.margins(goal[ids], are_probabilities(verdict.outputs))
        for i, (row, image) in enumerate(zip(rows, ids, strict=True)):
            known = draft.witness_distance[image]
            if not admissible[i]:
                outcomes[row] = "outside-ball"
            elif verdict.correct[i]:
                outcomes[row] = "harmless"
            elif any(ball.reaches(distances[i]) and not ball.reaches(known) for ball in balls):
                outcomes[row] = "new" if np.isinf(known) else "closer"
                witnesses[image], draft.witness_distance[image] = settled[i].copy(), distances[i]
                draft.adversarial_predictions[image] = verdict.predictions[i]
                draft.best_margin[image] = max(draft.best_margin[image], margins[i])
            else:
                outcomes[row] = "known"

    if np.isin(outcomes, ["outside-ball", "outside-box"]).all():
        raise InputError(
            f"None of the {len(points):,} images lies in [0, 1] and within {report.norm} "
            f"eps={format_eps(report.eps)} of its clean image, so nothing was merged. Check that they are "
            "in the run's order, at its radius, and neither normalised nor scaled to 255."
        )
    merged = _with_witnesses(draft, witnesses, OUTSIDE + name) if witnesses else report
    if witnesses and not (verification := verify(merged, model)):
        raise InputError(f"Nothing was merged, since the run would not verify. {verification}")
    return Merge(merged, outcomes.astype(str), report.robust_accuracy)


def _refuse_unfit(report: Report, name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise InputError(f"Name the attack in one line of 1 to {_LONGEST_NAME} characters, not {name!r}.")
    if report.partial:
        raise InputError("The run is partial. Finish it with the command that started it, then merge.")
    if report.kind == "distances" or report.conditions.keys() & {"bounds", "mask", "goal"}:
        raise InputError(
            "Outside images can be merged only into a run of `evaluate` on inputs in [0, 1], with no mask "
            "and no goal function."
        )
    if report.stochastic:
        raise InputError(
            "The run is of a randomised model, whose accuracy is a mean that no single witness settles. "
            "Write the attack as an a3jax.attacks.Attack and pass it to evaluate."
        )


def _aligned(report: Report, adversarial: Any, indices: Any) -> tuple[np.ndarray, np.ndarray]:
    """The images in the run's layout, and which of the run's images each one attacks."""
    points = np.atleast_1d(as_array(adversarial, "adversarial images"))
    if points.dtype != np.uint8 and points.dtype.kind != "f":
        raise InputError(f"The adversarial images are {points.dtype}. Pass floats in [0, 1], or uint8.")
    layouts = [points]
    if points.ndim == 4:
        layouts += [np.moveaxis(points, 1, -1), np.moveaxis(points, -1, 1)]
    # Greyscale images come with or without a channel axis.
    fitting = [x for x in layouts if len(x) and x[0].squeeze().shape == report.adversarial[0].squeeze().shape]
    if not fitting:
        raise InputError(
            f"The adversarial images are shaped {points.shape}, and the run's {report.adversarial.shape}. "
            "Pass one or more images of that size, channels last or first."
        )
    if indices is None and len(points) != report.n:
        raise InputError(
            f"There are {len(points):,} adversarial images, and the run has {report.n:,}. Pass one for each, "
            "in the run's order, or add `indices` to say which image each one attacks."
        )
    ids = np.arange(report.n) if indices is None else np.asarray(indices)
    if ids.dtype.kind not in "iu" or ids.shape != (len(points),):
        raise InputError(
            f"The indices are {ids.dtype} shaped {ids.shape}. Pass {len(points):,} integers, one for each "
            "adversarial image. For a mask, use np.flatnonzero(mask)."
        )
    if (stray := (ids < 0) | (ids >= report.n)).any():
        raise InputError(f"The index {ids[stray][0]} is not among the run's images, 0 to {report.n - 1}.")
    return fitting[0], ids.astype(np.int64)


def _settle(threat: Threat, points: np.ndarray, clean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points in float32 within [0, 1], and for each "outside-box", "outside-ball" or "" if it may do."""
    scale = np.float32(255 if points.dtype == np.uint8 else 1)
    with np.errstate(over="ignore"):
        points = points.astype(np.float32).reshape(clean.shape) / scale
    in_box = ((points >= -_ROUNDING) & (points <= 1 + _ROUNDING)).reshape(len(points), -1).all(axis=1)
    points[~in_box] = clean[~in_box]
    points = points.clip(0, 1)
    near = threat.distances(points, clean) <= threat.eps * (1 + _RELATIVE_ROUNDING) + _ROUNDING
    return points, np.select([~in_box, ~near], ["outside-box", "outside-ball"], "")


def _with_witnesses(draft: Report, witnesses: dict[int, np.ndarray], name: str) -> Report:
    """Adds the witnesses to a draft report, whose fields in `_OF_A_WITNESS` are already up to date."""
    adversarial, perturbed = np.array(draft.adversarial), draft.perturbed.copy()
    for image, point in witnesses.items():
        adversarial[image], perturbed[image] = point, True
    robust = np.isinf(draft.witness_distance)
    fell = draft.robust & ~robust
    broken_by = np.where(fell, name, draft.broken_by)
    share = AttackShare(name, int(np.sum(broken_by == name)), 0, 0, 0.0)
    note = (
        f"The attack {name} gave {len(witnesses):,} verified witnesses, which took robust accuracy "
        f"from {draft.robust_accuracy:.2%} to {robust.mean():.2%}. Its passes are not counted."
    )
    return dataclasses.replace(
        draft,
        robust_accuracy=float(robust.mean()),
        notes=[*draft.notes, note],
        shares=[*(other for other in draft.shares if other.name != name), share],
        robust=robust,
        status=np.where(fell, "broken", draft.status),
        broken_by=broken_by,
        broken_at_forward=np.where(fell, draft.forward_passes, draft.broken_at_forward),
        broken_at_backward=np.where(fell, draft.backward_passes, draft.broken_at_backward),
        adversarial=adversarial,
        perturbed=perturbed,
        originals=draft.clean_images(np.flatnonzero(perturbed)),
    )
