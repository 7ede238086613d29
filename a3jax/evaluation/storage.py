"""A report as a folder: `report.json`, `arrays.npz` and `adversarial.npy`."""

import contextlib
import dataclasses
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from a3jax.errors import InputError
from a3jax.evaluation.checks import Finding
from a3jax.evaluation.report import AttackShare, Report
from a3jax.version import __version__

FORMAT_VERSION = 1
SUMMARY, ARRAYS, ADVERSARIAL = "report.json", "arrays.npz", "adversarial.npy"

_ARRAY_FIELDS = [field.name for field in dataclasses.fields(Report) if field.type is np.ndarray]
_SUMMARY_FIELDS = [field.name for field in dataclasses.fields(Report) if field.type is not np.ndarray]
# Saved for readers of the JSON, and recomputed on loading.
_DERIVED = ("n", "clean_count", "robust_count", "clean_interval", "robust_interval", "curve")

StrPath = str | os.PathLike[str]


@contextlib.contextmanager
def claim(out_dir: StrPath) -> Iterator[Path]:
    """Makes the folder and holds it for one run, so that a bad path fails before the work and not after."""
    folder = Path(out_dir).expanduser()
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another evaluation is writing to {folder}. Choose another folder.") from error
    except OSError as error:
        raise InputError(f"Can't write to the output folder {folder}: {error.strerror}.") from error
    try:
        strays = [name for name in (ARRAYS, ADVERSARIAL) if (folder / name).exists()]
        if strays and not (folder / SUMMARY).exists():
            raise InputError(f"{folder} already holds {strays[0]}. Move it, or choose another folder.")
        yield folder
    finally:
        lock.release()


def as_json(value: Any) -> Any:
    """`value` as it will be once saved and loaded. What JSON can't hold, such as a path, becomes text."""
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def finished_report(folder: Path, settings: dict[str, Any]) -> Report | None:
    """The folder's report if it is of this same evaluation. A report of another is never replaced."""
    if not (folder / SUMMARY).exists():
        return None
    report = load_report(folder)
    differences = [
        f"the {name.removesuffix('_fingerprint')}" + " or its weights" * name.startswith("model")
        if name.endswith("_fingerprint")
        else f"{name} ({getattr(report, name)} there, {value} now)"
        for name, value in settings.items()
        if getattr(report, name) != value
        and (name != "attack_settings" or report.attack == settings["attack"])
    ]
    if report.versions.get("a3jax") != __version__:
        differences.append(f"the version of a3jax ({report.versions.get('a3jax')} there, {__version__} now)")
    if differences:
        raise InputError(
            f"{folder} holds the report of another evaluation, which differs in {', '.join(differences)}. "
            "Choose another folder, or delete that one."
        )
    return report


def save_report(report: Report, folder: Path) -> None:
    summary = {name: getattr(report, name) for name in (*_DERIVED, *_SUMMARY_FIELDS)}
    text = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2, default=dataclasses.asdict)
    arrays = {name: getattr(report, name) for name in _ARRAY_FIELDS}
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        np.save(staging / ADVERSARIAL, arrays.pop("adversarial"))
        np.savez_compressed(staging / ARRAYS, **arrays)
        (staging / SUMMARY).write_text(text + "\n", encoding="utf-8")
        # The summary goes last: a folder that has it is whole.
        for name in (ADVERSARIAL, ARRAYS, SUMMARY):
            (staging / name).replace(folder / name)


def load_report(out_dir: StrPath) -> Report:
    """A saved report. `adversarial` is memory-mapped, and nothing in the folder is run as code."""
    folder = Path(out_dir).expanduser()
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{folder} holds no {SUMMARY}. Name the output folder of a finished evaluation.")
    reading = SUMMARY
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{folder} has report format {summary['format_version']!r}, and this a3jax reads format "
                f"{FORMAT_VERSION}. Upgrade a3jax."
            )
        fields = {name: summary[name] for name in _SUMMARY_FIELDS}
        fields["findings"] = [Finding(**finding) for finding in summary["findings"]]
        fields["shares"] = [AttackShare(**share) for share in summary["shares"]]
        reading = ADVERSARIAL
        fields["adversarial"] = np.load(folder / ADVERSARIAL, mmap_mode="r")
        reading = ARRAYS
        with np.load(folder / ARRAYS) as arrays:
            fields |= {name: arrays[name] for name in _ARRAY_FIELDS if name != "adversarial"}
        report = Report(**fields)
        reading = "its files"
        _check_agreement(report, summary)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"The report in {folder} is damaged. In {reading}: {type(error).__name__}: {error}"
        ) from error
    return report


def _check_agreement(report: Report, summary: dict[str, Any]) -> None:
    for name in ("n", "clean_count", "robust_count"):
        if summary[name] != getattr(report, name):
            raise ValueError(
                f"{name} is {summary[name]} in {SUMMARY} and {getattr(report, name)} in {ARRAYS}"
            )
    if summary["curve"][:-1] != [dataclasses.asdict(point) for point in report.curve[:-1]]:
        raise ValueError(f"the curve in {SUMMARY} is not that of {ARRAYS}")
    for name in _ARRAY_FIELDS:
        if name != "originals" and len(getattr(report, name)) != report.n:
            raise ValueError(f"{name} does not have {report.n} rows")
    if report.originals.shape != (report.perturbed.sum(), *report.adversarial.shape[1:]):
        raise ValueError("originals does not match adversarial")
