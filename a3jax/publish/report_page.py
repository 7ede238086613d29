"""One run as a self-contained HTML page."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import CurvePoint, Report, confidence_interval, duration, format_eps
from a3jax.kernels.base import checked_count
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import charts, curves, data_sets, gallery, pixels, runs, scores, styles
from a3jax.publish.attack_names import attack_label, is_thorough
from a3jax.publish.rendering import render, threat_title
from a3jax.publish.wording import format_distance, paper_text

PAGE = "report.html"


def write_report(
    run: runs.RunOrFolder | Sequence[runs.RunOrFolder],
    out: StrPath | None = None,
    *,
    names: Sequence[str] | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    examples: int = 12,
) -> Folder:
    """Writes a run's page, and returns its path. A partial run's says so, and has no text for a paper.

    Args:
        run: A report, or the folder of one. With a sweep, or a list of runs and sweeps, the page has their
            curves together, as `write_charts` draws them.
        out: The HTML file to write. By default it is `report.html` in the run's or sweep's folder, or in the
            working directory for a list.
        names: What to call each item of a list.
        name: What the page calls the model of a single run.
        class_names: One for each of the model's classes.
        examples: How many broken images to show. With 0, the page holds nothing of the test images.
    """
    if (together := charts.several(run)) is not None:
        is_list = together is run
        folder = as_folder("." if is_list else cast(StrPath, run))
        beside = folder.parent if folder.suffix == ".csv" else folder
        return _write_curves(together, runs.output_path(out or beside / PAGE, ".html"), names)
    run = cast(runs.RunOrFolder, run)
    if out is None:
        if isinstance(run, Report):
            raise InputError("A report in memory has no folder. Name the file to write, as in out='a.html'.")
        out = runs.folder_of(run) / PAGE
    path = runs.output_path(out, ".html")
    examples = checked_count(examples, "The number of examples", least=0)
    report, name = runs.open_run(run, name)
    classes, minimal = data_sets.class_names(report, class_names), isinstance(report, Distances)
    page = render(
        "report.html",
        report=report,
        name=name,
        minimal=minimal,
        threat=threat_title(report.norm, None if minimal else report.eps),
        conditions=styles.listed(report.condition_phrases),
        data=data_sets.identify(report).phrase,
        attack=attack_label(report),
        thorough=is_thorough(report),
        charts=charts.inline(functools.partial(charts.draw, report, classes)),
        **(_of_distances(report, classes) if isinstance(report, Distances) else _of_attack(report, classes)),
        examples=gallery.examples(report, classes, examples),
        are_pictures=pixels.is_picture(report.adversarial.shape[1:]),
        text=None if report.partial else paper_text(report, name),
        circumstances=_circumstances(report),
    )
    tables.write_text(path, page)
    return path


def _write_curves(given: Sequence[runs.RunOrFolder], path: Folder, names: Sequence[str] | None) -> Folder:
    by_norm = curves.of_runs(given, names)
    drawn = charts.inline(functools.partial(charts.draw_together, by_norm)).values()
    findings = {
        curve.name: sorted(codes)
        for own in by_norm.values()
        for curve in own
        if (codes := {finding.code for report in curve.reports for finding in report.findings})
    }
    titles = [threat_title(norm, None) for norm in by_norm]
    tables.write_text(path, render("curves.html", charts=zip(titles, drawn, strict=True), findings=findings))
    return path


def _of_attack(report: Report, names: list[str]) -> dict[str, Any]:
    classes = scores.class_scores(report, names)
    return {
        "radii": _radii(report.curve, report),
        "shares": [
            (s.name, f"{s.broken:,}", f"{s.forward_passes:,}", f"{s.backward_passes:,}")
            for s in report.shares
        ],
        "weakest": min(classes, key=lambda score: score.robust),
        "classes": [(s.name, f"{s.images:,}", f"{s.clean:.2%}", f"{s.robust:.2%}") for s in classes],
    }


def _of_distances(report: Distances, names: list[str]) -> dict[str, Any]:
    def median(label: int) -> str:
        found = report.distances[(report.labels == label) & (report.distances > 0)]
        return format_distance(float(np.median(found)) if len(found) else np.nan)

    classes = zip(np.unique(report.labels), scores.class_scores(report, names), strict=True)
    return {
        "radii": _radii(report.typical_points, report),
        "median": format_distance(report.median),
        "classes": [(s.name, f"{s.images:,}", f"{s.clean:.2%}", median(label)) for label, s in classes],
    }


def _radii(points: list[CurvePoint], report: Report) -> list[tuple[str, ...]]:
    return [
        (
            format_eps(point.eps, report.norm),
            f"{point.robust_count:,}",
            f"{point.robust_accuracy:.2%}",
            "{:.2%} to {:.2%}".format(*confidence_interval(point.robust_accuracy, report.n)),
        )
        for point in points
    ]


def _circumstances(report: Report) -> dict[str, str]:
    """`source` stays out: a page gets shared, and its paths are private."""
    shape = " × ".join(map(str, report.adversarial.shape[1:]))
    return {
        "Inputs": shape if report.has_goal_function else f"{shape}, in {report.classes:,} classes",
        "Settings": report.attack_settings,
        "Seed": str(report.seed),
        "Time": f"{duration(report.seconds)} on {report.device}",
        "Versions": ", ".join(f"{library} {version}" for library, version in report.versions.items()),
        "Model SHA-256": report.model_fingerprint,
        "Data SHA-256": report.data_fingerprint,
    }
