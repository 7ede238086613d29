"""The leaderboard's rows, from the zoo, from runs and from benchmark entries."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from a3jax import zoo
from a3jax.core.errors import InputError
from a3jax.core.threat import BUILT_IN_NORMS
from a3jax.data.text import parse_fraction
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.description import Description
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report
from a3jax.publish import data_sets, runs, styles
from a3jax.publish.attack_names import attack_label, counted, is_thorough
from a3jax.robustbench import entries
from a3jax.robustbench.protocol import CORRUPTED, THREAT_MODELS


@dataclasses.dataclass(frozen=True, eq=False)
class Standing:
    """One model under one threat model. Accuracies are fractions, and a partial run has no robust one."""

    dataset: str
    threat_model: str
    eps: float | None
    name: str
    architecture: str
    n: int
    clean: float
    autoattack: float | None
    best_known: float | None
    own: bool = True
    attacks: tuple[str, ...] = ()
    thorough: bool = True  # whether one of the attacks is a full evaluation
    cut_short: bool = False  # whether the best of them ran out of its budget
    flags: tuple[str, ...] = ()  # reasons to distrust the figure
    departures: tuple[str, ...] = ()  # reasons not to rank it
    remarks: tuple[str, ...] = ()
    rank: int | None = None
    # Runs of one model on the same images are joined by their masks of robust images.
    run: Description | None = None
    robust: np.ndarray | None = None


def published() -> list[Standing]:
    return [
        Standing(
            entry.dataset,
            entry.threat_model,
            entry.eps,
            entry.name,
            entry.architecture,
            entries.SIZES[entry.dataset],
            entry.clean_accuracy,
            entry.autoattack_accuracy,
            entry.best_known_accuracy,
            own=False,
            flags=("RobustBench marks its evaluation as unreliable",) * entry.unreliable,
        )
        for entry in zoo.entries()
    ]


def of_run(run: runs.RunOrFolder, name: str | None, dataset: str | None) -> list[Standing]:
    """One for each radius. `dataset` serves where the run doesn't say what its images are."""
    entry: entries.ModelInfo = {}
    if not isinstance(run, Report):
        folder = runs.folder_of(run)
        entry = entries.read_entry(folder) or {}
        dataset = entry.get("dataset") or dataset
        if entry and not storage.holds_report(folder):
            try:
                return [_of_entry(entry, name, data_sets.usual_name(dataset))]
            except (KeyError, TypeError, ValueError, ArithmeticError) as error:
                problem = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InputError(
                    f"{folder / entries.ENTRY} can't be used: {problem}. Mend it, or run the benchmark again."
                ) from error
    return _of_report(*runs.open_run(run, name), entry, data_sets.usual_name(dataset))


def joined(standings: Iterable[Standing]) -> list[Standing]:
    """One row for all the runs of a model at a radius: an image is robust if it withstood every one."""
    alike: dict[object, list[Standing]] = {}
    for row in standings:
        setting = (row.run.data, row.dataset, row.threat_model, row.eps) if row.run else row
        alike.setdefault(setting, []).append(row)
    groups = (
        group
        for rows in alike.values()
        for group in (runs.by_model(rows, operator.attrgetter("run")) if rows[0].run else [rows])
    )
    return [_join(group) if len(group) > 1 else group[0] for group in groups]


def _join(group: list[Standing]) -> Standing:
    def every(field: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(text for row in group for text in getattr(row, field)))

    robust = np.logical_and.reduce(np.array([row.robust for row in group]))
    return dataclasses.replace(
        group[0],
        name=" = ".join(dict.fromkeys(row.name for row in group)),
        autoattack=min((row.autoattack for row in group if row.autoattack is not None), default=None),
        best_known=float(robust.mean()),
        attacks=every("attacks"),
        thorough=any(row.thorough for row in group),
        cut_short=any(row.cut_short for row in group)
        and all(row.cut_short or not row.thorough for row in group),
        flags=every("flags"),
        remarks=(*every("remarks"), f"Each image counts by the worst of {len(group)} runs"),
        robust=robust,
    )


def _of_report(report: Report, name: str, entry: entries.ModelInfo, dataset: str | None) -> list[Standing]:
    data, fingerprint = data_sets.identify(report), report.data_fingerprint
    dataset = None if data.altered else data.dataset or dataset
    departures = _departures(report)
    if isinstance(report, Distances):
        # It is shown at the protocol's radius, or else at one that is typical of its distances.
        typical = [point.eps for point in report.typical_points] or [0.0]
        eps = entries.RADII.get((dataset or "", report.norm), typical[len(typical) // 2])
        accuracies, autoattack = {eps: report.accuracy_at(eps)}, None
    else:
        accuracies = {point.eps: point.robust_accuracy for point in report.curve}
        autoattack = entries.attack_entry(report, name, dataset).get("autoattack_acc")
    return [
        Standing(
            dataset=dataset or _unnamed(data.phrase, fingerprint),
            threat_model=report.norm,
            eps=eps,
            name=name,
            architecture=_architecture(entry, report.source, dataset),
            n=report.n,
            clean=report.clean_accuracy,
            # At a smaller radius, the cascade ran on some of the images only.
            autoattack=float(autoattack) / 100 if autoattack and eps == report.eps else None,
            best_known=None if report.partial else accuracy,
            attacks=(attack_label(report),),
            thorough=is_thorough(report),
            cut_short=bool(report.cut_short),
            flags=tuple(finding.code for finding in report.findings),
            departures=departures + _other_images(dataset, report.n, fingerprint),
            run=None if departures else report.description,
            robust=runs.robust_images(report, eps),
        )
        for eps, accuracy in accuracies.items()
    ]


def _departures(report: Report) -> tuple[str, ...]:
    """Why a run is neither ranked nor joined with others."""
    reasons = {
        "the model is randomised": report.stochastic,
        "the run is partial": report.partial,
        "it is a search for minimal distances": isinstance(report, Distances),
        "its norm is not a standard one": report.norm not in BUILT_IN_NORMS,
        f"it was run with {styles.listed(report.condition_phrases)}": bool(report.conditions),
    }
    return tuple(filter(reasons.get, reasons))


def _of_entry(entry: entries.ModelInfo, name: str | None, dataset: str | None) -> Standing:
    """An entry without its run: one under corruptions, or one that was passed on alone."""
    threat_model, n = entry["threat_model"], entry["n_examples"]
    if threat_model not in THREAT_MODELS:
        raise ValueError(f"threat_model is {threat_model!r}, not one of {', '.join(THREAT_MODELS)}")
    if type(n) is not int or n < 1:
        raise ValueError(f"n_examples is {n!r}, not a count such as 10000")
    corrupted = threat_model == CORRUPTED
    figures = ["corruptions_acc"] if corrupted else [f for f in ("autoattack_acc", "external") if f in entry]
    fingerprint = entry["data_fingerprint"]
    remarks = [
        f"mCE {entry['corruptions_mce']}%" if "corruptions_mce" in entry else None,
        entry.get("footnote"),
    ]
    return Standing(
        dataset=dataset or _unnamed(counted(n, "image"), fingerprint),
        threat_model=threat_model,
        eps=None if corrupted else parse_fraction(str(entry["eps"])),
        name=runs.first_name(name, entry["model_id"]),
        architecture=_architecture(entry, {"model": entry["model_id"]}, dataset),
        n=n,
        clean=_share(entry, "clean_acc"),
        autoattack=_share(entry, "autoattack_acc") if "autoattack_acc" in figures else None,
        best_known=min(_share(entry, field) for field in figures or ["autoattack_acc"]),
        thorough=corrupted or "autoattack_acc" in figures,
        flags=("its entry is marked unreliable",) * bool(entry.get("unreliable")),
        departures=_other_images(dataset, n, fingerprint),
        remarks=tuple(str(remark).rstrip(".") for remark in remarks if remark),
    )


def _unnamed(phrase: str, fingerprint: str) -> str:
    """Images of no known data set get a table of their own."""
    return f"Other data: {phrase}, SHA-256 {fingerprint:.8}"


def _other_images(dataset: str | None, n: int, fingerprint: str) -> tuple[str, ...]:
    refuted = data_sets.is_refuted(dataset or "", n, fingerprint)
    return ("its images are not the standard ones in their order",) * refuted


def _architecture(entry: entries.ModelInfo, source: dict[str, Any], dataset: object) -> str:
    listed = (e.architecture for e in zoo.entries() if (e.name, e.dataset) == (source.get("model"), dataset))
    return str(entry.get("architecture") or next(listed, ""))


def _share(entry: entries.ModelInfo, field: str) -> float:
    try:
        percentage = float(entry[field])
    except (TypeError, ValueError):
        percentage = np.nan
    if not 0 <= percentage <= 100:
        raise ValueError(f'{field} is {entry[field]!r}, not a percentage such as "59.53"')
    return percentage / 100
