"""A table's rows: which outcomes belong in one cell, and the figures that they give."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from a3jax.evaluation.reports.report import Report, confidence_interval

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

FLAGGED, INCOMPLETE, CUT_SHORT = "‡", "†", "§"


class Ball(NamedTuple):
    norm: str
    code: str  # the hash of a user's own norm
    eps: float


class Setting(NamedTuple):
    """All that runs must share for their figures to stand side by side."""

    data: str  # the images' fingerprint
    conditions: tuple[tuple[str, str], ...]
    balls: tuple[Ball, ...]  # several in a worst case over norms


class Outcome(NamedTuple):
    """What one attack with one seed did to one model in one setting."""

    setting: Setting
    model: int
    attack: str
    seed: int
    accuracy: float
    robust: np.ndarray
    reports: tuple[Report, ...]


class Figure(NamedTuple):
    """An accuracy, as a fraction.

    Attributes:
        value: The mean over seeds.
        interval: The 95% Clopper-Pearson interval for the number of images, however many seeds there are.
        deviation: The sample standard deviation over seeds, or None with one seed.
        seeds: How many there are.
        mark: "‡" if a run has findings, "§" if one was cut short by its budget, and "†" for a worst case
            over fewer runs than another row's.
    """

    value: float
    interval: tuple[float, float]
    deviation: float | None = None
    seeds: int = 1
    mark: str = ""


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def told_apart(labels: Mapping[K, str], taken: Sequence[str] = ()) -> dict[K, str]:
    """Different things that would have one label are numbered."""
    counts, used, unique = collections.Counter([*taken, *labels.values()]), {*taken, *labels.values()}, {}
    for key, label in labels.items():
        if counts[label] > 1:
            label = next(text for number in itertools.count(1) if (text := f"{label} #{number}") not in used)
        used.add(label)
        unique[key] = label
    return unique


def runs_of(outcomes: Iterable[Outcome]) -> list[Report]:
    return [report for outcome in outcomes for report in outcome.reports]


def clean(outcomes: Sequence[Outcome]) -> Figure:
    """The runs agree, unless the model is randomised or devices break a tie differently."""
    reports = runs_of(outcomes)
    return _figure([float(np.mean([report.clean_accuracy for report in reports]))], outcomes)._replace(
        mark=""
    )


def cell(outcomes: Sequence[Outcome]) -> Figure:
    """A seed counts once, by its lowest accuracy, however often it was run or named."""
    by_seed = grouped(outcomes, lambda outcome: outcome.seed).values()
    return _figure([min(outcome.accuracy for outcome in same) for same in by_seed], outcomes)


def worst_case(outcomes: Sequence[Outcome], incomplete: bool) -> Figure | None:
    """None for a randomised model, whose accuracy is a mean over draws that its report doesn't hold."""
    if any(report.stochastic for report in runs_of(outcomes)):
        return None
    return _figure([float(_withstood_all(outcomes).mean())], outcomes, incomplete)


def lowest(outcomes: Sequence[Outcome], incomplete: bool) -> Figure:
    """The worst case, or for a randomised model the lowest of its runs' accuracies."""
    figure = _figure([min(outcome.accuracy for outcome in outcomes)], outcomes, incomplete)
    return worst_case(outcomes, incomplete) or figure


def effort(outcomes: Sequence[Outcome]) -> collections.Counter[tuple[Setting, str]]:
    """How many seeds each attack had in each setting."""
    tries = {(outcome.setting, outcome.attack, outcome.seed) for outcome in outcomes}
    return collections.Counter((setting, attack) for setting, attack, _ in tries)


def over_norms(outcomes: Sequence[Outcome], setting: Setting) -> Outcome | None:
    """One attack and seed under all of that setting's norms, or None if it lacks one."""
    reports = tuple(runs_of(outcomes))
    if not covers(outcomes, setting) or any(report.stochastic for report in reports):
        return None
    robust = _withstood_all(outcomes)
    return outcomes[0]._replace(
        setting=setting, accuracy=float(robust.mean()), robust=robust, reports=reports
    )


def covers(outcomes: Sequence[Outcome], setting: Setting) -> bool:
    return {ball for outcome in outcomes for ball in outcome.setting.balls} == set(setting.balls)


def _withstood_all(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.logical_and.reduce(np.array([outcome.robust for outcome in outcomes]))


def _figure(accuracies: list[float], outcomes: Sequence[Outcome], incomplete: bool = False) -> Figure:
    mean, reports = float(np.mean(accuracies)), runs_of(outcomes)
    marks = {
        FLAGGED: any(report.findings for report in reports),
        CUT_SHORT: any(report.cut_short for report in reports),
        INCOMPLETE: incomplete,
    }
    return Figure(
        mean,
        confidence_interval(mean, reports[0].n),
        float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None,
        len(accuracies),
        "".join(filter(marks.get, marks)),
    )
