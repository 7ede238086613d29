"""Opens the runs and sweeps of a table, and finds which are of the same model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from a3jax import sweep
from a3jax.core.errors import InputError
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.output.folders import Folder
from a3jax.publish import runs
from a3jax.sweep import listing as sweep_listing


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
    finished, left_out = [], []
    for run, name in runs.name_each(given, names):
        for found in _open(run, name):
            if isinstance(found, str):
                left_out.append(found)
            elif found.report.partial:
                left_out.append(f"{runs.first_name(*found.names)} under {found.report.attack} (partial)")
            else:
                finished.append(found)
    groups = runs.by_model(finished, lambda found: found.report.description)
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
    rows = [row for row in sweep_listing.read(listing) if row["status"] != sweep.REPLACED]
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


def is_sweep(run: runs.RunOrFolder) -> bool:
    return not isinstance(run, Report) and _sweep_listing(runs.folder_of(run)) is not None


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
