"""Robust accuracy against the radius, for each model and attack among some runs and sweeps."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output.tables import grouped
from a3jax.publish import data_sets, runs, styles
from a3jax.publish.attack_names import attack_key, attack_label

# What a curve's name is followed by, wherever the curves of a chart differ in it.
_ASPECTS: tuple[Callable[[Report], str], ...] = (
    attack_label,
    lambda report: data_sets.identify(report).phrase,
    styles.conditions,
)


class Curve(NamedTuple):
    """The runs of one model under one attack and norm. A sweep has one for each radius and seed."""

    name: str
    reports: list[Report]

    @property
    def is_minimal(self) -> bool:
        """Whether it is of minimal distances, which give the accuracy at every radius."""
        return isinstance(self.reports[0], Distances)

    @property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The radii from 0, and the mean accuracy over seeds at each."""
        found = collections.defaultdict(list)
        for report in self.reports:
            own = {0.0: report.clean_accuracy} | {point.eps: point.robust_accuracy for point in report.curve}
            for eps, accuracy in own.items():
                found[eps].append(accuracy)
        return np.array(sorted(found)), np.array([np.mean(found[eps]) for eps in sorted(found)])


def of_runs(given: Sequence[runs.RunOrFolder], names: Sequence[str] | None) -> dict[str, list[Curve]]:
    """Opens these runs and sweeps, and returns their curves by norm."""
    found = []
    for named in runs.name_each(given, names):
        finished, left_out = runs.open_all([named])
        if left_out:
            raise InputError(
                f"A chart of {left_out[0]} would overstate robustness or leave a gap. Finish it."
            )
        for model in runs.by_model(finished):
            alike = grouped((run.report for run in model), _kind).values()
            found += [Curve(runs.model_name(model), reports) for reports in alike]
    if not found:
        raise InputError("There is no run to draw. Name at least one.")
    return {norm: _named(own) for norm, own in grouped(found, lambda curve: curve.reports[0].norm).items()}


def _kind(report: Report) -> tuple[object, ...]:
    """What one model's runs must share to form a curve. Minimal distances aren't averaged over seeds."""
    return runs.setting(report), attack_key(report), report.seed if isinstance(report, Distances) else None


def _named(curves: list[Curve]) -> list[Curve]:
    differing = [aspect for aspect in _ASPECTS if len({aspect(curve.reports[0]) for curve in curves}) > 1]
    labels = {}
    for number, curve in enumerate(curves):
        parts = [curve.name, *(aspect(curve.reports[0]) for aspect in differing)]
        if any(report.cut_short for report in curve.reports):
            parts.append("cut short")
        labels[number] = ", ".join(dict.fromkeys(filter(None, parts)))
    return [curves[number]._replace(name=label) for number, label in runs.told_apart(labels).items()]
