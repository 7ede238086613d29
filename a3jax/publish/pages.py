"""Self-contained HTML pages, of one run or of several runs' curves."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jinja2
import numpy as np

from a3jax.analyses.accuracy import by_class
from a3jax.core.errors import InputError, checked_count
from a3jax.evaluation.reports.printing import duration, format_eps
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import charts, curves, data_sets, pixels, runs, styles
from a3jax.publish.attack_names import attack_label, is_thorough
from a3jax.publish.wording import format_distance, paper_text
from a3jax.version import __version__

_PAGE = "report.html"


def write(path: Folder, template: str, **values: Any) -> Folder:
    """Fills in a template. Every value is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("a3jax.publish"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.2%}".format, "thousands": "{:,}".format}
    tables.write_text(path, environment.get_template(template).render(version=__version__, **values))
    return path


def write_report(
    run: runs.RunOrFolder | Sequence[runs.RunOrFolder],
    out: StrPath | None = None,
    *,
    names: Sequence[str] | None = None,
    name: str | None = None,
    class_names: Sequence[str] | None = None,
    examples: int = 12,
) -> Folder:
    """Writes a run's self-contained HTML page, and returns its path.

    The page of a partial run says that it is partial, and has no text for a paper.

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
    path = runs.output_path(_usual_folder(run) / _PAGE if out is None else out, ".html")
    if (together := charts.several(run)) is not None:
        return _write_curves(path, curves.of_runs(together, names))
    examples = checked_count(examples, "The number of examples", least=0)
    opened = runs.open_run(cast(runs.RunOrFolder, run), name)
    report, minimal = opened.report, isinstance(opened.report, Distances)
    classes = data_sets.class_names(report, class_names)
    return write(
        path,
        "report.html",
        report=report,
        name=opened.name,
        minimal=minimal,
        threat=styles.PAGE.threat(report.norm, *([] if minimal else [report.eps])),
        conditions=styles.conditions(report),
        data=data_sets.identify(report).phrase,
        attack=attack_label(report),
        thorough=is_thorough(report),
        charts=charts.inline(functools.partial(charts.draw, report, classes)),
        **_figures(report, classes),
        examples=pixels.examples(report, classes, examples),
        are_pictures=pixels.is_picture(report.adversarial.shape[1:]),
        text=None if report.partial else paper_text(report, opened.name),
        circumstances=_circumstances(report),
    )


def _usual_folder(run: runs.RunOrFolder | Sequence[runs.RunOrFolder]) -> Folder:
    if isinstance(run, Report):
        raise InputError("A report in memory has no folder. Name the file to write, as in out='a.html'.")
    if isinstance(run, Sequence) and not isinstance(run, str):
        return as_folder(".")
    return listing.parent if (listing := runs.sweep_listing(run)) else runs.folder_of(run)


def _write_curves(path: Folder, by_norm: dict[str, list[curves.Curve]]) -> Folder:
    drawn = charts.inline(functools.partial(charts.draw_together, by_norm)).values()
    findings = {
        curve.name: sorted(codes)
        for own in by_norm.values()
        for curve in own
        if (codes := {finding.code for report in curve.reports for finding in report.findings})
    }
    titled = zip(map(styles.PAGE.threat, by_norm), drawn, strict=True)
    return write(path, "curves.html", charts=titled, findings=findings)


def _figures(report: Report, names: list[str]) -> dict[str, Any]:
    """The rows of the page's tables, and the figures that it quotes from them."""

    def median(among: np.ndarray) -> str:
        found = report.witness_distance[among & (report.witness_distance > 0)]
        return format_distance(float(np.median(found)) if len(found) else np.nan)

    scores, minimal = by_class(report), isinstance(report, Distances)
    classes = []
    for label, n, clean, robust in zip(*scores, strict=True):
        result = median(report.labels == label) if minimal else f"{robust:.2%}"
        classes.append((names[label], f"{n:,}", f"{clean:.2%}", result))
    points = report.typical_points if isinstance(report, Distances) else report.curve
    return {
        "classes": classes,
        "weakest": classes[scores.robust_accuracy.argmin()],
        "median": median(np.ones(report.n, bool)),
        "radii": [
            (format_eps(eps, report.norm), f"{count:,}", f"{share:.2%}", styles.interval(share, report.n))
            for eps, count, share in map(dataclasses.astuple, points)
        ],
        "shares": [
            (share.name, f"{share.broken:,}", f"{share.forward_passes:,}", f"{share.backward_passes:,}")
            for share in report.shares
        ],
    }


def _circumstances(report: Report) -> dict[str, str]:
    """The page's facts on how the run was made. `source` stays out, since its paths are private."""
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
