"""A static leaderboard, with the user's runs among RobustBench's published entries."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from a3jax.evaluation.reports.report import confidence_interval, format_eps
from a3jax.output import tables
from a3jax.output.folders import StrPath
from a3jax.publish import data_sets, standings
from a3jax.publish.attack_names import counted
from a3jax.publish.rendering import render, threat_title
from a3jax.publish.runs import RunOrFolder, name_each, output_path
from a3jax.publish.standings import Standing
from a3jax.robustbench import entries

PAGE = "leaderboard.html"
TITLE = "Robustness leaderboard"
# RobustBench lists results at 0.031 with those at 8/255, and says so beside them.
_SAME_RADIUS = 0.015


class Board(NamedTuple):
    """One table, from the highest best known accuracy down. `eps` is None under corruptions."""

    dataset: str
    threat_model: str
    eps: float | None
    n: int
    rows: list[Standing]

    @property
    def title(self) -> str:
        threat = "common corruptions" if self.eps is None else threat_title(self.threat_model, self.eps)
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
    own = [row for run, name in name_each(runs, names) for row in standings.of_run(run, name, dataset)]
    boards = _boards([*standings.published(), *standings.joined(own)])
    if path.suffix.lower() == ".csv":
        tables.write_csv(path, [_record(row) for board in boards for row in board.rows])
    else:
        tables.write_text(path, render("leaderboard.html", title=tables.one_line(title), boards=boards))
    return boards


def _boards(rows: list[Standing]) -> list[Board]:
    groups: dict[tuple[str, str, float | None], list[Standing]] = {}
    for row in rows:
        usual = entries.RADII.get((row.dataset, row.threat_model))
        is_usual = usual and row.eps and math.isclose(row.eps, usual, rel_tol=_SAME_RADIUS)
        groups.setdefault((row.dataset, row.threat_model, usual if is_usual else row.eps), []).append(row)
    boards = [_board(*key, group) for key, group in groups.items()]
    return sorted(boards, key=lambda board: (not any(row.own for row in board.rows), -len(board.rows)))


def _board(dataset: str, threat_model: str, eps: float | None, rows: list[Standing]) -> Board:
    if not all(row.own for row in rows):
        n = entries.SIZES[dataset]
    else:
        n = max((row.n for row in rows if row.thorough and not row.departures), default=rows[0].n)
    rows = sorted((_judged(row, n, eps) for row in rows), key=lambda row: -_score(row))
    scores = [_score(row) for row in rows if not row.departures]
    ranked = [
        row if row.departures else dataclasses.replace(row, rank=scores.index(_score(row)) + 1)
        for row in rows
    ]
    return Board(dataset, threat_model, eps, n, ranked)


def _score(row: Standing) -> float:
    """As it is shown, so that figures that look equal share a rank."""
    return -1 if row.best_known is None else round(row.best_known, 4)


def _judged(row: Standing, n: int, eps: float | None) -> Standing:
    departures, remarks = list(row.departures), list(row.remarks)
    if row.n != n:
        departures.append(f"on {counted(row.n, 'image')}, not {n:,}")
        if row.best_known is not None and eps is not None:
            remarks.insert(
                0, "95% interval {:.2%} to {:.2%}".format(*confidence_interval(row.best_known, row.n))
            )
    if not row.thorough:
        departures.append("its attack is not a full evaluation")
    if row.cut_short:
        departures.append("its attack was cut short by its budget")
    if row.eps and row.eps != eps:
        remarks.insert(0, f"At ε = {format_eps(row.eps)}")
    if row.attacks:
        remarks.insert(0, f"By {' and '.join(row.attacks)}")
    return dataclasses.replace(row, departures=tuple(departures), remarks=tuple(remarks))


def _record(row: Standing) -> dict[str, Any]:
    shares = {"clean_acc": row.clean, "autoattack_acc": row.autoattack, "best_known_acc": row.best_known}
    return {
        **{
            field: getattr(row, field)
            for field in ("dataset", "threat_model", "eps", "rank", "name", "architecture", "n")
        },
        **{column: None if share is None else entries.percent(share) for column, share in shares.items()},
        "yours": row.own,
        "flagged": "; ".join(row.flags),
        "not_ranked": "; ".join(row.departures),
        "remarks": "; ".join(row.remarks),
    }
