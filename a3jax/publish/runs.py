"""Opens the runs and sweeps that a user names, and finds which belong together and what to call them."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple, Self, TypeVar

import numpy as np

from a3jax import sweep
from a3jax.core.errors import InputError
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder, is_local
from a3jax.robustbench import entries
from a3jax.sweep import listing

K = TypeVar("K", bound=Hashable)
RunOrFolder = Report | StrPath


class NamedRun(NamedTuple):
    """A run's report, the possible names of its model, and its benchmark entry, which may be empty."""

    report: Report
    # What the user, a sweep, a benchmark's entry, the flags and the folder call the model. The first wins.
    names: tuple[str | None, ...]
    entry: entries.ModelInfo

    @property
    def name(self) -> str:
        return model_name([self])

    def without_images(self) -> Self:
        """Drops the images, since those of a table's hundreds of runs would not fit in memory."""
        empty = np.zeros(0)
        return self._replace(report=dataclasses.replace(self.report, adversarial=empty, originals=empty))


class Setting(NamedTuple):
    """What runs must share, with the radius, for their figures to stand side by side."""

    data: str
    conditions: frozenset[tuple[str, str]]
    norm: tuple[str, str]  # its name, and the hash of a user's own


def folder_of(path: StrPath) -> Folder:
    """A run's folder may also be named by the summary or the entry in it."""
    folder = as_folder(path)
    return folder.parent if folder.name in (storage.SUMMARY, entries.ENTRY) else folder


def open_run(run: RunOrFolder, name: str | None = None, name_in_sweep: str | None = None) -> NamedRun:
    if isinstance(run, Report):
        return NamedRun(run, (name, name_in_sweep, None, _name_in_flags(run), None), {})
    folder = folder_of(run)
    report, entry = storage.load_report(folder), entries.read_entry(folder) or {}
    place = _last_part(os.path.realpath(folder) if is_local(folder) else folder)
    return NamedRun(
        report, (name, name_in_sweep, entry.get("model_id"), _name_in_flags(report), place), entry
    )


def open_finished(given: RunOrFolder, name: str | None = None) -> tuple[Report, str]:
    """Returns a run's report and its model's name, and refuses a partial run."""
    run = open_run(given, name)
    if run.report.partial:
        raise InputError(
            f"The run of {run.name} is partial: it was stopped, so it overstates robust accuracy and has no "
            "figure to quote. Finish it with the command that started it."
        )
    return run.report, run.name


def open_all(named: Iterable[tuple[RunOrFolder, str | None]]) -> tuple[list[NamedRun], list[str]]:
    """Opens runs and sweeps. Returns the finished runs, and a phrase that names each unfinished one."""
    finished, left_out = [], []
    for given, name in named:
        found: list[tuple[RunOrFolder, str | None]] = [(given, None)]
        if path := sweep_listing(given):
            rows = [row for row in listing.read(path) if row["status"] != sweep.REPLACED]
            if name and len({row["model"] for row in rows}) > 1:
                raise InputError(
                    f"The sweep in {path.parent} has several models, so {name!r} can't name it. Give it an "
                    "empty name, and its models keep their own."
                )
            found = [(path.parent / r["folder"], r["model"]) for r in rows if r["status"] == sweep.DONE]
            left_out += [
                "{} under {attack} at {norm} {eps}, seed {seed} ({status})".format(name or r["model"], **r)
                for r in rows
                if r["status"] != sweep.DONE
            ]
        for place, name_in_sweep in found:
            run = open_run(place, name, name_in_sweep).without_images()
            if run.report.partial:
                left_out.append(f"{run.name} under {run.report.attack} (partial)")
            else:
                finished.append(run)
    return finished, left_out


def sweep_listing(run: RunOrFolder) -> Folder | None:
    """The path of a sweep's CSV file, which says which of its cells count, or None for a single run."""
    if isinstance(run, Report):
        return None
    path = folder_of(run)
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


def by_model(runs: Iterable[NamedRun]) -> list[list[NamedRun]]:
    """Groups the runs by model.

    An old report may know too little to tell two models apart. So a run joins a group only if it matches all
    of the group's runs on the same data or, if there are none, any of its runs.
    """
    groups: list[list[NamedRun]] = []
    for run in runs:
        own = run.report.description
        for group in groups:
            others = [other.report.description for other in group]
            comparable = [other for other in others if other.data == own.data]
            if all(map(own.has_model_of, comparable)) and (comparable or any(map(own.has_model_of, others))):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def model_name(runs: Sequence[NamedRun]) -> str:
    """Names the model of these runs by the best kind of name that they have, as `NamedRun.names` ranks them.

    Several names of that kind are joined by " = ". Of folders, often named after the attack, only one is
    used.
    """
    *named, folders = (
        dict.fromkeys(filter(None, (tables.one_line(name or "") for name in kind)))
        for kind in zip(*(run.names for run in runs), strict=True)
    )
    return next(filter(None, [*map(" = ".join, named), *folders]), "model")


def setting(report: Report) -> Setting:
    threat = report.description.threat
    return Setting(report.data_fingerprint, frozenset(report.conditions.items()), (threat.norm, threat.code))


def worst_accuracy(reports_at: Sequence[tuple[Report, float]]) -> float:
    """The share of the images that withstood each of these runs at its radius.

    A randomised model's accuracy is a mean over draws that its report doesn't hold, so it gets the lowest.
    """
    if any(report.stochastic for report, _ in reports_at):
        return min(report.robust_accuracy for report, _ in reports_at)
    robust = [report.robust if eps == report.eps else report.robust_at(eps) for report, eps in reports_at]
    return float(np.all(robust, axis=0).mean())


def told_apart(labels: Mapping[K, str], taken: Sequence[str] = ()) -> dict[K, str]:
    """Makes the labels unique, by adding #1, #2 and so on to those that repeat or are `taken`."""
    counts = collections.Counter([*taken, *labels.values()])
    used, unique = set(counts), {}
    for key, label in labels.items():
        if counts[label] > 1:
            label = next(text for number in itertools.count(1) if (text := f"{label} #{number}") not in used)
        used.add(label)
        unique[key] = label
    return unique


def output_path(out: StrPath, *suffixes: str) -> Folder:
    """Checks an output file's name, so that a slip can't replace a checkpoint, a report or a sweep's list."""
    path = as_folder(out)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Name a file that ends in {' or '.join(suffixes)}, not {os.fspath(out)!r}.")
    if path.name == sweep.TABLE:
        raise InputError(f"{sweep.TABLE} is the name of a sweep's own list of cells. Choose another.")
    return path


def _name_in_flags(report: Report) -> str | None:
    model, file = report.source.get("model"), _last_part(report.source.get("checkpoint") or "")
    return f"{model} ({file})" if model and file.partition(".")[0] not in ("", model) else model


def _last_part(path: object) -> str:
    """The last part of a Windows or POSIX path. The rest is private, and a page gets shared."""
    return PureWindowsPath(str(path)).name
