"""Opens the runs and sweeps of a table, and finds which are of the same model."""

import csv
import dataclasses
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from a3jax import sweep
from a3jax.core.errors import InputError
from a3jax.data.text import read_text
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.output.folders import Folder, is_local
from a3jax.publish import likeness, runs

_SWEEP_COLUMNS = ("model", "norm", "eps", "attack", "seed", "status", "folder")


class Opened(NamedTuple):
    report: Report
    # What the user, a sweep, a benchmark's entry, the flags and the folder call the model. The first wins.
    names: tuple[str | None, ...]


class Model(NamedTuple):
    """One set of weights, and its finished runs."""

    name: str
    reports: list[Report]


def open_models(
    given: Sequence[runs.RunOrFolder], names: Sequence[str] | None
) -> tuple[list[Model], list[str]]:
    """The models in the order of their first runs, and a phrase for each run that has no figure."""
    groups: list[list[Opened]] = []
    left_out = []
    for run, name in runs.name_each(given, names):
        for found in _open(run, name):
            if isinstance(found, str):
                left_out.append(found)
            elif found.report.partial:
                left_out.append(f"{runs.first_name(*found.names)} under {found.report.attack} (partial)")
            elif group := next((g for g in groups if likeness.same_model(g[0].report, found.report)), None):
                group.append(found)
            else:
                groups.append([found])
    return [Model(_name(group), [found.report for found in group]) for group in groups], left_out


def _name(group: list[Opened]) -> str:
    """Weights with several names get them all, but for folders, which are often named after the attack."""
    *named, folders = (
        dict.fromkeys(filter(None, (tables.one_line(name or "") for name in kind)))
        for kind in zip(*(found.names for found in group), strict=True)
    )
    return runs.first_name(*map(" = ".join, named), *folders)


def _open(run: runs.RunOrFolder, name: str | None) -> Iterator[Opened | str]:
    listing = None if isinstance(run, Report) else _sweep_listing(runs.folder_of(run))
    if listing is None:
        yield _opened(run, name, None)
        return
    rows = _read_sweep(listing)
    if name and len({row["model"] for row in rows}) > 1:
        raise InputError(
            f"The sweep in {listing.parent} has several models, so {name!r} can't name it. Give it an empty "
            "name, and its models keep their own."
        )
    for row in rows:
        if row["status"] == sweep.DONE:
            yield _opened(listing.parent / row["folder"], name, row["model"])
        else:
            cell = "{attack} at {norm} {eps}, seed {seed} ({status})".format_map(row)
            yield f"{name or row['model']} under {cell}"


def _opened(run: runs.RunOrFolder, name: str | None, in_sweep: str | None) -> Opened:
    report = runs.open_run(run)[0]
    # The images stay behind, since a table may be of hundreds of runs.
    light = dataclasses.replace(report, adversarial=np.zeros(0), originals=np.zeros(0))
    return Opened(light, (name, in_sweep, *runs.known_names(run, report)))


def _sweep_listing(path: Folder) -> Folder | None:
    """A sweep's table says which cells count: its folder also keeps those of earlier weights and settings."""
    if path.suffix.lower() == ".csv" and path.is_file():
        return path
    if storage.holds_report(path):
        return None
    if not (path / sweep.TABLE).is_file():
        raise InputError(
            f"{path} holds no {storage.SUMMARY} and no {sweep.TABLE}. Name the output folders of evaluations "
            "or sweeps."
        )
    return path / sweep.TABLE


def _read_sweep(path: Folder) -> list[dict[str, str]]:
    remedy = "Run the sweep's command again, which rewrites that file and repeats no finished cell."
    try:
        text = read_text(path) if is_local(path) else path.read_bytes().decode("utf-8-sig")
        reader = csv.DictReader(io.StringIO(text, newline=""), restval="", strict=True)
        if lacking := [column for column in _SWEEP_COLUMNS if column not in (reader.fieldnames or ())]:
            raise ValueError(f"it has no column {lacking[0]!r} among its comma-separated headings")
        rows = []
        for line in reader:
            row = {column: tables.from_spreadsheet(line[column]).strip() for column in _SWEEP_COLUMNS}
            if not any(row.values()):
                continue
            if row["status"] not in (sweep.DONE, sweep.FAILED, sweep.PENDING):
                raise ValueError(f"the status on line {reader.line_num} is {row['status']!r}")
            if row["status"] == sweep.DONE and not row["folder"]:
                raise ValueError(f"line {reader.line_num} names no folder")
            rows.append(row)
    except InputError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a sweep's table: {error}. {remedy}") from error
    return rows
