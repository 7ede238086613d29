"""`sweep.csv`, which has a row for each cell of every sweep that has used its folder."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import Any

from a3jax.core.errors import InputError, first_line, refusing
from a3jax.data.text import read_text
from a3jax.evaluation.reports.printing import format_eps
from a3jax.output import tables
from a3jax.output.folders import Folder, is_local

Row = dict[str, Any]

TABLE = "sweep.csv"
DONE, FAILED, PENDING, REPLACED = "done", "failed", "pending", "replaced"
KEY = ("model", "norm", "eps", "attack", "seed")
_ACCURACIES = ("n", "clean_count", "robust_count", "clean_accuracy", "robust_accuracy")
FROM_REPORT = (*_ACCURACIES, "forward_passes", "backward_passes", "seconds", "cut_short")
_SETTINGS = ("attack_version", "budget", "conditions", "checkpoint")
COLUMNS = (*KEY, "status", *FROM_REPORT, "findings", *_SETTINGS, "folder", "error")
_REQUIRED = (*KEY, "status", "folder")


def read(path: Folder) -> list[dict[str, str]]:
    remedy = (
        "Mend it, or move it away and run each of that folder's sweeps again, which repeats no finished cell."
    )
    with refusing((OSError, ValueError, csv.Error), f"{path} is not a sweep's table", remedy):
        text = read_text(path) if is_local(path) else path.read_bytes().decode("utf-8-sig")
        return list(_rows(csv.DictReader(io.StringIO(text, newline=""), restval="", strict=True)))


def update(path: Folder, rows: Collection[Row]) -> None:
    """Writes a sweep's rows after those of other sweeps. It reads the file anew, as one may be running."""
    keys = {_key(row) for row in rows}
    finished = {row["folder"] for row in rows if row["status"] == DONE}
    settings = {_settings(row) for row in rows if row["status"] == DONE}
    kept: list[Row] = []
    for row in read(path) if path.is_file() else ():
        if row["folder"] in finished or (not row["folder"] and _key(row) in keys):
            continue
        if row["folder"] and _settings(row) in settings:
            row["status"] = REPLACED
        kept.append(dict.fromkeys(COLUMNS) | row)
    tables.write_csv(path, [*kept, *rows])


def explain(error: Exception) -> str:
    """An error as the text for a failed cell."""
    return tables.one_line(error if isinstance(error, InputError) else first_line(error))


def describe(row: Row) -> str:
    """One line on a cell that has been tried."""
    outcome = f"robust {row['robust_accuracy']:.2%}" if row["status"] == DONE else row["error"]
    if row["cut_short"]:
        outcome += ", cut short by its budget"
    threat = f"{row['norm']} {format_eps(row['eps'], row['norm'])}"
    cell = f"{row['model']}, {row['attack']} at {threat}, seed {row['seed']}"
    return tables.one_line(f"{cell}: {outcome}")


def _rows(reader: csv.DictReader) -> Iterator[dict[str, str]]:
    headings = reader.fieldnames or ()
    if lacking := [column for column in _REQUIRED if column not in headings]:
        raise ValueError(f"it has no column {lacking[0]!r} among its comma-separated headings")
    for line in reader:
        row = {column: tables.from_spreadsheet(line[column]).strip() for column in headings if column}
        if not any(row[column] for column in _REQUIRED):
            continue
        if row["status"] not in (DONE, FAILED, PENDING, REPLACED):
            raise ValueError(f"the status on line {reader.line_num} is {row['status']!r}")
        if row["status"] == DONE and not row["folder"]:
            raise ValueError(f"line {reader.line_num} names no folder")
        yield row


def _key(row: Row) -> tuple[str, ...]:
    """The columns that name a cell, as text. A radius of 1.0 becomes 1, as a spreadsheet saves it."""
    return tuple(str(row[name]).strip().removesuffix(".0") for name in KEY)


def _settings(row: Row) -> tuple[str, ...]:
    """A row's key and folder, less the folder's last hash, which is of the model and the attack's version."""
    return *_key(row), re.sub(r"-\w{6}$", "", row["folder"])
