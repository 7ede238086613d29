"""Robust accuracy against the radius, for each model and attack among some runs and sweeps."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report
from a3jax.publish import data_sets, runs, scores, styles
from a3jax.publish.attack_names import attack_key, attack_label
from a3jax.publish.table_inputs import open_models
from a3jax.publish.table_rows import grouped, told_apart


class Curve(NamedTuple):
    """The runs of one model under one attack and norm. A sweep has one for each radius and seed."""

    name: str
    reports: list[Report]

    @property
    def is_minimal(self) -> bool:
        """Minimal distances give the accuracy at every radius, and other runs only at their own."""
        return isinstance(self.reports[0], Distances)

    @property
    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The radii from 0, and the mean accuracy over seeds at each."""
        found = collections.defaultdict(list)
        for report in self.reports:
            for eps, accuracy in zip(*scores.accuracy_against_eps(report), strict=True):
                found[eps].append(accuracy)
        radii = sorted(found)
        return np.array(radii), np.array([np.mean(found[eps]) for eps in radii])


def of_runs(given: Sequence[runs.RunOrFolder], names: Sequence[str] | None) -> dict[str, list[Curve]]:
    """The curves for each norm. A name is followed by whatever else differs among its norm's curves."""
    found = []
    for run, name in runs.name_each(given, names):
        models, left_out = open_models([run], [name or ""])
        if left_out:
            raise InputError(
                f"A chart of {left_out[0]} would overstate robustness or leave a gap. Finish it."
            )
        for model in models:
            found += [Curve(model.name, alike) for alike in grouped(model.reports, _setting).values()]
    if not found:
        raise InputError("There is no run to draw. Name at least one.")
    by_norm = grouped(found, lambda curve: curve.reports[0].norm)
    return {norm: _named(curves) for norm, curves in by_norm.items()}


def _setting(report: Report) -> tuple[object, ...]:
    conditions = tuple(report.conditions.items())
    setting = report.norm, report.description.threat.code, report.data_fingerprint, conditions
    # The steps of minimal distances fall elsewhere with each seed, so they have no mean.
    return *setting, attack_key(report), report.seed if isinstance(report, Distances) else None


def _named(curves: list[Curve]) -> list[Curve]:
    aspects: list[Callable[[Report], str]] = [
        attack_label,
        lambda report: data_sets.identify(report).phrase,
        lambda report: styles.listed(report.condition_phrases),
    ]
    differing = [aspect for aspect in aspects if len({aspect(curve.reports[0]) for curve in curves}) > 1]
    labels = {}
    for number, curve in enumerate(curves):
        parts = [curve.name, *(aspect(curve.reports[0]) for aspect in differing)]
        if any(report.cut_short for report in curve.reports):
            parts.append("cut short")
        labels[number] = ", ".join(dict.fromkeys(filter(None, parts)))
    return [curves[number]._replace(name=label) for number, label in told_apart(labels).items()]
