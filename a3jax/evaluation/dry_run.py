"""`check`: an evaluation's refusals and findings on a sample, and what the full run would cost."""

import copy
import dataclasses
import math
import timeit
from typing import Any

import numpy as np

from a3jax.attacks import Restarts, apgd_dlr
from a3jax.attacks.a3_plus.second_opinions import black_box_kernels
from a3jax.attacks.registry import AttackChoice
from a3jax.core.classifier import Model
from a3jax.core.goal import GoalChoice
from a3jax.core.images import Images
from a3jax.core.threat import NormChoice
from a3jax.engine import batches
from a3jax.engine.cost import Meter, Passes
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.inputs.request import Budget, Radii, Request
from a3jax.evaluation.reports.printing import duration, format_remarks
from a3jax.evaluation.reports.report import Finding
from a3jax.evaluation.running import forecast
from a3jax.evaluation.running.run import Run

_SAMPLE = 64
_FIT_SAMPLE = 512  # it takes more images to tell whether the data fits, and they need no gradients
_TRIAL_STEPS = 10


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport:
    findings: list[Finding]
    sample_size: int
    clean_accuracy: float  # on the sample
    attack: str
    n: int
    # None and NaN for an attack that doesn't declare its cost.
    estimated_passes: Passes | None
    estimated_seconds: float
    notes: list[str]

    def __repr__(self) -> str:
        estimate = "unknown, since the attack doesn't declare its cost"
        if self.estimated_passes is not None:
            forward, backward = self.estimated_passes
            passes = f"{forward:,} forward and {backward:,} backward passes"
            estimate = f"about {duration(self.estimated_seconds)} ({passes})"
        lines = [
            f"Checked on {self.sample_size} images, with clean accuracy {self.clean_accuracy:.1%}",
            *([] if self.findings else ["No findings"]),
            *format_remarks(self.findings, self.notes),
            f"Estimated time for {self.attack} on all {self.n:,}: {estimate}",
        ]
        return "\n  ".join(lines)


def check(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: NormChoice = "Linf",
    eps: Radii = None,
    attack: AttackChoice | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    *,
    budget: Budget = None,
    precision: str = "auto",
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
) -> CheckReport:
    """Runs an evaluation's checks without its attack, and estimates how long `evaluate` would take.

    The arguments are those of `evaluate`. The checks use 64 of the images, or 512 to see whether the data
    fits the model. Like `verify`, this works on one host alone.

    Returns:
        A summary to print, with the `findings`, the `notes`, and `estimated_seconds` without compilation.

    Raises:
        InputError: `evaluate` would refuse these arguments.
    """
    request = Request(**locals())
    count = len(request.images)
    # At random, since a test set may be sorted by class or repeat with a period.
    shuffled = np.random.default_rng(0).permutation(count)
    checks_fit = count > _SAMPLE and not request.model.whole_output
    misfits = _check_fit(request, np.sort(shuffled[:_FIT_SAMPLE])) if checks_fit else []

    ids, sample = np.sort(shuffled[:_SAMPLE]), copy.copy(request)
    sample.images, sample.labels = Images(request.images[ids], request.images.bounds), request.labels[ids]
    sample.conditions, sample.threats = request.conditions.of(ids), request.threats[-1:]
    run = Run(sample)
    notes = run.notes  # later ones would be about the trial's own attack
    queries = Restarts("queries", black_box_kernels(request.problem, _TRIAL_STEPS)[0])
    run.attack([apgd_dlr(_TRIAL_STEPS) if run.ledger.problem.differentiable else queries])

    accuracy, name = float(run.ledger.clean_correct.mean()), ",".join(each.name for each in request.attacks)
    findings = list((run.findings | {finding.code: finding for finding in misfits}).values())
    return CheckReport(findings, len(ids), accuracy, name, count, *_estimate(request, run), notes)


def _check_fit(request: Request, ids: np.ndarray) -> list[Finding]:
    model, images, labels = request.model, request.images, request.labels
    findings = mismatch.check_images(model, images, labels)
    parts = [part for chunk in images.chunks() if len(part := ids[chunk])]
    clean = batches.join([model.verdict(images[part], labels[part]) for part in parts])
    return findings + mismatch.check_labels(model, clean, request.goal[ids], request.trust_labels)


def _estimate(request: Request, trial: Run) -> tuple[Passes | None, float]:
    """The passes and seconds for the whole set, if the same share survives as survived the trial."""
    problem = dataclasses.replace(trial.ledger.problem, images=len(request.images))
    survivors = round(len(trial.ledger.survivors) / len(trial.ledger) * problem.images)
    search = forecast.cost(request.parts if problem.threat.eps else (), problem, survivors)
    if search is None:
        return None, math.nan
    passes = search.plus(Passes(problem.images * request.model.verdict_draws))
    seconds = (passes.forward - passes.backward) * _seconds_per_pass(trial, gradient=False)
    if passes.backward:
        seconds += passes.backward * _seconds_per_pass(trial, gradient=True)
    return passes, seconds


def _seconds_per_pass(run: Run, *, gradient: bool) -> float:
    model, ids = run.driver.model, np.arange(run.driver.model.sizes.large) % len(run.images)
    points, goal = run.images[ids], run.ledger.goal[ids]
    timings = timeit.repeat(
        lambda: model.observe_margins(points, goal, gradient, Meter()), number=1, repeat=3
    )
    return min(timings) / (len(ids) * run.ledger.problem.draws)
