"""A static leaderboard, with the user's runs among RobustBench's published entries."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from a3jax import zoo
from a3jax.core.errors import InputError
from a3jax.core.threat import BUILT_IN_NORMS
from a3jax.data.text import parse_fraction
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output import tables
from a3jax.output.folders import StrPath
from a3jax.publish import data_sets, pages, runs, styles
from a3jax.publish.attack_names import attack_label, is_thorough
from a3jax.publish.runs import RunOrFolder, name_each, output_path
from a3jax.robustbench import entries
from a3jax.robustbench.protocol import CORRUPTED, THREAT_MODELS

PAGE = "leaderboard.html"
TITLE = "Robustness leaderboard"
# RobustBench lists results at 0.031 with those at 8/255, and says so beside them.
_SAME_RADIUS = 0.015
_NOT_THOROUGH = "its attack is not a full evaluation"
_OTHER_IMAGES = "its images are not the standard ones in their order"


@dataclasses.dataclass(eq=False)
class Standing:
    """A row of the leaderboard. Accuracies are fractions, and a partial run has no robust one."""

    dataset: str
    threat_model: str
    eps: float | None
    name: str
    architecture: str
    n: int
    clean: float
    autoattack: float | None
    best_known: float | None
    own: bool = True  # False for a published entry
    flags: tuple[str, ...] = ()  # reasons to distrust the figure
    departures: tuple[str, ...] = ()  # reasons not to rank it
    remarks: tuple[str, ...] = ()
    rank: int | None = None


class Board(NamedTuple):
    """One table of the leaderboard, for one data set and threat model.

    Attributes:
        eps: The radius, or None under corruptions.
        n: The number of images that a row must be on to be ranked.
        rows: The models, from the highest accuracy down. Each has a `name`, a `rank`, and its `clean`,
            `autoattack` and `best_known` accuracies. If `rank` is None, `departures` says why.
    """

    dataset: str
    threat_model: str
    eps: float | None
    n: int
    rows: list[Standing]

    @property
    def title(self) -> str:
        threat = "common corruptions" if self.eps is None else styles.PAGE.threat(self.threat_model, self.eps)
        return f"{data_sets.TITLES.get(self.dataset, self.dataset)} · {threat}"

    @property
    def ranked(self) -> int:
        return sum(row.rank is not None for row in self.rows)


def write_leaderboard(
    runs: Sequence[RunOrFolder] = (),
    out: StrPath = PAGE,
    *,
    names: Sequence[str] | None = None,
    dataset: str | None = None,
    title: str = TITLE,
) -> list[Board]:
    """Writes the leaderboard, and returns its tables. Those with the user's runs come first.

    Args:
        runs: Reports, or the folders of runs and benchmarks.
        out: An .html file for the page, or a .csv file for its rows.
        names: What to call each run's model.
        dataset: The data set of the runs that don't say, such as "cifar100".
        title: The page's heading.
    """
    path = output_path(out, ".html", ".csv")
    rows = [*map(_published, zoo.entries()), *_own(name_each(runs, names), dataset)]
    boards = [_board(*place, alike) for place, alike in tables.grouped(rows, _place).items()]
    boards.sort(key=lambda board: (not any(row.own for row in board.rows), -len(board.rows)))
    if path.suffix.lower() == ".csv":
        tables.write_csv(path, [_record(row) for board in boards for row in board.rows])
    else:
        pages.write(path, "leaderboard.html", title=tables.one_line(title), boards=boards)
    return boards


def _place(row: Standing) -> tuple[str, str, float | None]:
    """Which table a row belongs in: its data set, threat model and radius."""
    usual = entries.RADII.get((row.dataset, row.threat_model))
    is_usual = usual and row.eps and math.isclose(row.eps, usual, rel_tol=_SAME_RADIUS)
    return row.dataset, row.threat_model, usual if is_usual else row.eps


def _board(dataset: str, threat_model: str, eps: float | None, rows: list[Standing]) -> Board:
    def score(row: Standing) -> float:
        """The accuracy rounded as it is shown, so that figures that look equal share a rank."""
        return -1 if row.best_known is None else round(row.best_known, 4)

    n = max((row.n for row in rows if not row.departures), default=rows[0].n)
    if not all(row.own for row in rows):
        n = entries.SIZES[dataset]
    for row in rows:
        if row.eps and row.eps != eps:
            row.remarks += (f"At ε = {format_eps(row.eps)}",)
        if row.n != n:
            row.departures += (f"on {styles.counted(row.n, 'image')}, not {n:,}",)
            if row.best_known is not None and eps is not None:
                row.remarks += (f"95% interval {styles.interval(row.best_known, row.n)}",)
    rows.sort(key=score, reverse=True)
    ranked = [row for row in rows if not row.departures]
    for row in ranked:
        row.rank = 1 + sum(score(other) > score(row) for other in ranked)
    return Board(dataset, threat_model, eps, n, rows)


def _record(row: Standing) -> dict[str, Any]:
    fields = "dataset", "threat_model", "eps", "rank", "name", "architecture", "n"
    shares = {"clean_acc": row.clean, "autoattack_acc": row.autoattack, "best_known_acc": row.best_known}
    return {
        **{field: getattr(row, field) for field in fields},
        **{column: None if share is None else entries.percent(share) for column, share in shares.items()},
        "yours": row.own,
        "flagged": "; ".join(row.flags),
        "not_ranked": "; ".join(row.departures),
        "remarks": "; ".join(row.remarks),
    }


def _published(entry: zoo.Entry) -> Standing:
    setting = entry.dataset, entry.threat_model, entry.eps
    accuracies = entry.clean_accuracy, entry.autoattack_accuracy, entry.best_known_accuracy
    flags = ("RobustBench marks its evaluation as unreliable",) if entry.unreliable else ()
    n = entries.SIZES[entry.dataset]
    return Standing(*setting, entry.name, entry.architecture, n, *accuracies, own=False, flags=flags)


def _own(named: Iterable[tuple[RunOrFolder, str | None]], usual_dataset: str | None) -> Iterator[Standing]:
    """Yields the user's rows, one for each model and radius. `usual_dataset` is for runs that name none."""
    alike: dict[tuple[str | None, float, object], list[runs.NamedRun]] = {}
    for given, name in named:
        folder = None if isinstance(given, Report) else runs.folder_of(given)
        entry = (folder and entries.read_entry(folder)) or {}
        dataset = data_sets.usual_name(entry.get("dataset") or usual_dataset)
        if folder and entry and not storage.holds_report(folder):
            try:
                yield _of_entry(entry, name, dataset)
            except (KeyError, TypeError, ValueError, ArithmeticError) as error:
                problem = f"it has no {error}" if isinstance(error, KeyError) else error
                raise InputError(
                    f"{folder / entries.ENTRY} can't be used: {problem}. Mend it, or run the benchmark again."
                ) from error
            continue
        run = runs.open_run(given, name).without_images()
        data = data_sets.identify(run.report)
        dataset = None if data.altered else data.dataset or dataset
        peers = run.report if _irregularities(run.report) else runs.setting(run.report)
        for eps in _radii(run.report, dataset):
            alike.setdefault((dataset, eps, peers), []).append(run)
    for (dataset, eps, _), found in alike.items():
        yield from (_of_model(model, dataset, eps) for model in runs.by_model(found))


def _radii(report: Report, dataset: str | None) -> list[float]:
    """The radii at which a run is listed. Minimal distances take the protocol's, or else a typical one."""
    if not isinstance(report, Distances):
        return report.radii
    typical = [point.eps for point in report.typical_points] or [0.0]
    return [entries.RADII.get((dataset or "", report.norm), typical[len(typical) // 2])]


def _irregularities(report: Report) -> tuple[str, ...]:
    """Why a run is neither ranked nor joined with others."""
    reasons = {
        "the model is randomised": report.stochastic,
        "the run is partial": report.partial,
        "it is a search for minimal distances": isinstance(report, Distances),
        "its norm is not a standard one": report.norm not in BUILT_IN_NORMS,
        f"it was run with {styles.conditions(report)}": bool(report.conditions),
    }
    return tuple(filter(reasons.get, reasons))


def _of_model(model: list[runs.NamedRun], dataset: str | None, eps: float) -> Standing:
    """One row for all the runs of a model at a radius: an image is robust if it withstood every one."""
    reports = [run.report for run in model]
    first, thorough = reports[0], list(filter(is_thorough, reports))
    departures = {
        _OTHER_IMAGES: data_sets.is_refuted(dataset, first.n, first.data_fingerprint),
        _NOT_THOROUGH: not thorough,
        "its attack was cut short by its budget": any(report.cut_short for report in reports)
        and all(report.cut_short for report in thorough),
    }
    remarks = [f"By {' and '.join(dict.fromkeys(map(attack_label, reports)))}"]
    if len(reports) > 1:
        remarks.append(f"Each image counts by the worst of {len(reports)} runs")
    # At a curve's smaller radii, AutoAttack ran on some of the images only.
    cascades = [entries.autoattack_accuracy(report) for report in reports if report.eps == eps]
    return Standing(
        dataset=dataset or _unnamed(data_sets.identify(first).phrase, first.data_fingerprint),
        threat_model=first.norm,
        eps=eps,
        name=runs.model_name(model),
        architecture=_architecture(model[0].entry, first.source.get("model"), dataset),
        n=first.n,
        clean=first.clean_accuracy,
        autoattack=min((accuracy for accuracy in cascades if accuracy is not None), default=None),
        best_known=None if first.partial else runs.worst_accuracy([(report, eps) for report in reports]),
        flags=tuple(dict.fromkeys(finding.code for report in reports for finding in report.findings)),
        departures=(*_irregularities(first), *filter(departures.get, departures)),
        remarks=tuple(remarks),
    )


def _of_entry(entry: entries.ModelInfo, name: str | None, dataset: str | None) -> Standing:
    """The row of a benchmark's entry that has no report: one under corruptions, or one copied alone."""
    threat_model, n, fingerprint = entry["threat_model"], entry["n_examples"], entry["data_fingerprint"]
    if threat_model not in THREAT_MODELS:
        raise ValueError(f"threat_model is {threat_model!r}, not one of {', '.join(THREAT_MODELS)}")
    if type(n) is not int or n < 1:
        raise ValueError(f"n_examples is {n!r}, not a count such as 10000")
    corrupted = threat_model == CORRUPTED
    figures = ["corruptions_acc"] if corrupted else [f for f in ("autoattack_acc", "external") if f in entry]
    departures = {
        _OTHER_IMAGES: data_sets.is_refuted(dataset, n, fingerprint),
        _NOT_THOROUGH: figures == ["external"],
    }
    mce = f"mCE {entry['corruptions_mce']}%" if "corruptions_mce" in entry else None
    return Standing(
        dataset=dataset or _unnamed(styles.counted(n, "image"), fingerprint),
        threat_model=threat_model,
        eps=None if corrupted else parse_fraction(str(entry["eps"])),
        name=tables.one_line(name or "") or tables.one_line(entry["model_id"]) or "model",
        architecture=_architecture(entry, entry["model_id"], dataset),
        n=n,
        clean=_share(entry, "clean_acc"),
        autoattack=_share(entry, "autoattack_acc") if "autoattack_acc" in figures else None,
        best_known=min(_share(entry, field) for field in figures or ["autoattack_acc"]),
        flags=("its entry is marked unreliable",) if entry.get("unreliable") else (),
        departures=tuple(filter(departures.get, departures)),
        remarks=tuple(str(remark).rstrip(".") for remark in (mce, entry.get("footnote")) if remark),
    )


def _unnamed(phrase: str, fingerprint: str) -> str:
    """Names images of no known data set by their fingerprint, which gives them a table of their own."""
    return f"Other data: {phrase}, SHA-256 {fingerprint:.8}"


def _architecture(entry: entries.ModelInfo, model: str | None, dataset: str | None) -> str:
    listed = (e.architecture for e in zoo.entries() if (e.name, e.dataset) == (model, dataset))
    return str(entry.get("architecture") or next(listed, ""))


def _share(entry: entries.ModelInfo, field: str) -> float:
    try:
        percentage = float(entry[field])
    except (TypeError, ValueError):
        percentage = math.nan
    if not 0 <= percentage <= 100:
        raise ValueError(f'{field} is {entry[field]!r}, not a percentage such as "59.53"')
    return percentage / 100
