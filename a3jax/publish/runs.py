"""Opens the runs that a user names, and finds what to call them."""

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import PureWindowsPath
from typing import TypeVar

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.description import Description
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder, is_local
from a3jax.robustbench import entries

T = TypeVar("T")
RunOrFolder = Report | StrPath


def folder_of(path: StrPath) -> Folder:
    """A run's folder may also be named by the summary or the entry in it."""
    folder = as_folder(path)
    return folder.parent if folder.name in (storage.SUMMARY, entries.ENTRY) else folder


def open_run(run: RunOrFolder, name: str | None = None) -> tuple[Report, str]:
    """The report, and the first there is of `name`, its entry's name, its model's and its folder's."""
    report = run if isinstance(run, Report) else storage.load_report(folder_of(run))
    return report, first_name(name, *known_names(run, report))


def known_names(run: RunOrFolder, report: Report) -> tuple[str | None, str | None, str | None]:
    """What the run's benchmark entry, its flags and its folder call the model."""
    if isinstance(run, Report):
        return None, _model_name(report), None
    folder = folder_of(run)
    place = os.path.realpath(folder) if is_local(folder) else os.fspath(folder)
    return (entries.read_entry(folder) or {}).get("model_id"), _model_name(report), _last_part(place)


def open_finished(run: RunOrFolder, name: str | None = None) -> tuple[Report, str]:
    report, name = open_run(run, name)
    if report.partial:
        raise InputError(
            f"The run of {name} is partial: it was stopped, so it overstates robust accuracy and has no "
            "figure to quote. Finish it with the command that started it."
        )
    return report, name


def by_model(items: Iterable[T], description_of: Callable[[T], Description]) -> list[list[T]]:
    """Groups that are each of one model. An old report may know too little to tell two others apart."""
    groups: list[list[T]] = []
    for item in items:
        own = description_of(item)
        for group in groups:
            others = [description_of(other) for other in group]
            comparable = [other for other in others if other.data == own.data]
            if all(map(own.has_model_of, comparable)) and (comparable or any(map(own.has_model_of, others))):
                group.append(item)
                break
        else:
            groups.append([item])
    return groups


def robust_images(report: Report, eps: float) -> np.ndarray:
    return report.robust if eps == report.eps else report.robust_at(eps)


def first_name(*names: object) -> str:
    return next(filter(None, (tables.one_line(name or "") for name in names)), "model")


def name_each(
    runs: Sequence[RunOrFolder], names: Sequence[str] | None
) -> list[tuple[RunOrFolder, str | None]]:
    if isinstance(runs, str) or not isinstance(runs, Sequence):
        raise InputError("Pass the runs as a list, even if there is only one.")
    if names is not None and (isinstance(names, str) or len(names) != len(runs)):
        raise InputError(
            f"Give one name for each of the {len(runs)} runs, in their order, or none: not {names!r}."
        )
    return list(itertools.zip_longest(runs, names or ()))


def output_path(out: StrPath, *suffixes: str) -> Folder:
    """The suffix keeps a slip from replacing a checkpoint or a report."""
    path = as_folder(out)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Name a file that ends in {' or '.join(suffixes)}, not {os.fspath(out)!r}.")
    return path


def _model_name(report: Report) -> str | None:
    model, checkpoint = report.source.get("model"), report.source.get("checkpoint")
    file = _last_part(checkpoint or "")
    return f"{model} ({file})" if model and file.partition(".")[0] not in ("", model) else model


def _last_part(path: object) -> str:
    """Of a path from any system. The rest is private, and a page gets shared."""
    return PureWindowsPath(str(path)).name
