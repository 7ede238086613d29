"""`sweep.csv`, which lists the cells of every sweep that has used its folder."""

import csv
import io
from collections.abc import Collection, Iterator

from a3jax.core.errors import InputError
from a3jax.data.text import read_text
from a3jax.output import tables
from a3jax.output.folders import Folder, is_local
from a3jax.sweep.cells import COLUMNS, DONE, FAILED, KEY, PENDING, REPLACED, Row, settings_in

_REQUIRED = (*KEY, "status", "folder")


def read(path: Folder) -> list[dict[str, str]]:
    try:
        text = read_text(path) if is_local(path) else path.read_bytes().decode("utf-8-sig")
        return list(_rows(csv.DictReader(io.StringIO(text, newline=""), restval="", strict=True)))
    except InputError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is not a sweep's table: {error}. Mend it, or move it away and run each of that folder's "
            "sweeps again, which repeats no finished cell."
        ) from error


def update(path: Folder, rows: Collection[Row]) -> None:
    """Writes a sweep's rows after those of other sweeps. The file is read anew, as one may be running."""
    keys = {_key(row) for row in rows}
    finished = {row["folder"] for row in rows if row["status"] == DONE}
    settings = {(_key(row), settings_in(row["folder"])) for row in rows if row["status"] == DONE}
    kept: list[Row] = []
    for row in read(path) if path.is_file() else ():
        if row["folder"] in finished or (not row["folder"] and _key(row) in keys):
            continue
        if row["folder"] and (_key(row), settings_in(row["folder"])) in settings:
            row["status"] = REPLACED
        kept.append(dict.fromkeys(COLUMNS) | row)
    tables.write_csv(path, [*kept, *rows])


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
    """A spreadsheet saves a radius of 1.0 as 1."""
    return tuple(str(row[name]).strip().removesuffix(".0") for name in KEY)
