"""A report as a folder: `report.json`, `arrays.npz` and `adversarial.npy`."""

import collections
import contextlib
import dataclasses
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.outputs import Fields
from a3jax.evaluation.identity import old_formats
from a3jax.evaluation.identity.description import Description
from a3jax.evaluation.identity.model_identity import Predictions
from a3jax.evaluation.reports.report import AttackShare, Distances, Finding, Report
from a3jax.output import folders
from a3jax.output.folders import Folder, StrPath, as_folder

FORMAT_VERSION = 3
_KINDS = {cls.kind: cls for cls in (Report, Distances)}
SUMMARY, ARRAYS, ADVERSARIAL = "report.json", "arrays.npz", "adversarial.npy"
# Files wait under this suffix until all three are whole. The summary is the last to arrive and to leave.
_NEW = ".new"

_FIELDS = {f.name: f.type for f in dataclasses.fields(Report) if f.default is dataclasses.MISSING}
_ARRAY_FIELDS = [name for name, kind in _FIELDS.items() if kind is np.ndarray]
_SUMMARY_FIELDS = [name for name, kind in _FIELDS.items() if kind not in (np.ndarray, Description)]
_COUNTS = ("n", "clean_count", "robust_count")
# Saved for readers of the JSON, and recomputed on loading.
_DERIVED = (*_COUNTS, "clean_interval", "robust_interval", "curve")
_DESCRIBED = ("norm", "eps", "radii", "conditions", "attack", "seed", "model_fingerprint", "data_fingerprint")
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError)


@contextlib.contextmanager
def claim(out_dir: StrPath) -> Iterator[Folder]:
    """Makes the folder and holds it for one run, so that a bad path fails before the work and not after."""
    folder = as_folder(out_dir)
    with folders.locked(folder):
        strays = [name for name in (ARRAYS, ADVERSARIAL) if (folder / name).exists()]
        if strays and not holds_report(folder):
            raise InputError(f"{folder} already holds {strays[0]}. Move it, or choose another folder.")
        _move_into_place(folder)
        yield folder


def holds_report(folder: Folder) -> bool:
    return _current(folder, SUMMARY).is_file()


def save_report(report: Report, folder: Folder) -> None:
    """Saves a report in a claimed folder. If that is cut short, the folder holds the old report or this."""
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": report.kind}
    summary |= {name: getattr(report, name) for name in (*_DERIVED, *_DESCRIBED, *_SUMMARY_FIELDS)}
    summary["description"] = report.description.as_json()
    if report.goal_labels is not None:
        summary["goal_labels"] = _outline(report.goal_labels)
    text = json.dumps(summary, indent=2, default=dataclasses.asdict)
    arrays: Any = {name: getattr(report, name) for name in _ARRAY_FIELDS} | _optional_arrays(report)
    folder = as_folder(folder)
    try:
        with folders.replacing(folder / (ADVERSARIAL + _NEW)) as file:
            np.save(file, arrays.pop("adversarial"))
        with folders.replacing(folder / (ARRAYS + _NEW)) as file:
            np.savez_compressed(file, **arrays)
        with folders.replacing(folder / (SUMMARY + _NEW)) as file:
            file.write(f"{text}\n".encode())
    except OSError:
        for name in (ADVERSARIAL, ARRAYS):
            (folder / (name + _NEW)).unlink(missing_ok=True)
        raise
    _move_into_place(folder)


def _optional_arrays(report: Report) -> dict[str, np.ndarray]:
    low, high = report.bounds if "bounds" in report.conditions else (None, None)
    arrays = {"low": low, "high": high, "mask": report.mask, "targets": report.targets}
    arrays |= {f"goal_labels_{place}": rows for place, rows in enumerate(jax.tree.leaves(report.goal_labels))}
    if predictions := report.description.model.predictions:
        arrays["clean_scores"] = predictions.scores
    return {name: array for name, array in arrays.items() if array is not None}


def _outline(tree: Any) -> Any:
    """A goal's labels as JSON, with "array" in the place of each array."""
    if isinstance(tree, dict):
        return {"dict": [[key, _outline(value)] for key, value in tree.items()]}
    if isinstance(tree, tuple):
        return {"tuple": list(map(_outline, tree)), "fields": getattr(tree, "_fields", None)}
    return None if tree is None else "array"


def _filled(outline: Any, arrays: Iterator[np.ndarray]) -> Any:
    """Undoes `_outline`, with the next of `arrays` in the place of each "array"."""
    if outline in (None, "array"):
        return next(arrays) if outline else None
    if "dict" in outline:
        return Fields({key: _filled(value, arrays) for key, value in outline["dict"]})
    parts = [_filled(part, arrays) for part in outline["tuple"]]
    return collections.namedtuple("Label", outline["fields"])(*parts) if outline["fields"] else tuple(parts)


def _current(folder: Folder, name: str) -> Folder:
    """The file to read. If a save stopped after writing all three files, it may still have its suffix."""
    new = folder / (name + _NEW)
    return new if (folder / (SUMMARY + _NEW)).exists() and new.exists() else folder / name


def _move_into_place(folder: Folder) -> None:
    for name in (ADVERSARIAL, ARRAYS, SUMMARY):
        if (current := _current(folder, name)).name != name:
            current.replace(folder / name)


def load_report(out_dir: StrPath) -> Report:
    """A saved report. A local `adversarial` is memory-mapped, and nothing in the folder is run as code."""
    folder = as_folder(out_dir)
    if not holds_report(folder):
        raise InputError(f"{folder} holds no {SUMMARY}. Name the output folder of a finished evaluation.")
    with _reading(folder, SUMMARY):
        summary = json.loads(_current(folder, SUMMARY).read_bytes())
        if (version := summary["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{folder} has report format {version!r}, and this a3jax reads up to {FORMAT_VERSION}. "
                "Upgrade a3jax."
            )
    with _reading(folder, ADVERSARIAL), folders.readable(path := _current(folder, ADVERSARIAL)) as file:
        adversarial = np.load(path, mmap_mode="r") if folders.is_local(path) else np.load(file)
    with _reading(folder, SUMMARY):
        if is_old := version < FORMAT_VERSION:
            summary |= old_formats.missing_fields(summary)
            description = old_formats.description(summary, version, adversarial.shape[1:])
        else:
            description = Description.from_json(summary["description"])
        fields = {name: summary[name] for name in _SUMMARY_FIELDS}
        fields["findings"] = [Finding(**finding) for finding in summary["findings"]]
        fields["shares"] = [AttackShare(**share) for share in summary["shares"]]
    with (
        _reading(folder, ARRAYS),
        folders.readable(_current(folder, ARRAYS)) as file,
        np.load(file) as arrays,
    ):
        fields |= {name: arrays[name] for name in _ARRAY_FIELDS if name != "adversarial"}
        fields |= {name: arrays[name] for name in ("mask", "targets") if name in summary["conditions"]}
        if "bounds" in summary["conditions"]:
            fields["bounds"] = arrays["low"], arrays["high"]
        rows = (arrays[f"goal_labels_{place}"] for place in itertools.count())
        fields["goal_labels"] = _filled(summary.get("goal_labels"), rows)
        predictions = Predictions(
            arrays["clean_predictions"], arrays.get("clean_scores"), summary["clean_accuracy"]
        )
    with _reading(folder, "its files"):
        report = _KINDS[summary["kind"]](
            description.with_predictions(predictions), adversarial=adversarial, **fields
        )
        _check_agreement(report, summary)
        if is_old:
            arguments = report.description, report.clean_images, report.labels, report.restrictions
            report = dataclasses.replace(report, description=old_formats.without_layout(*arguments))
        _check_conditions(report)
    return report


@contextlib.contextmanager
def _reading(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"The report in {folder} is damaged. In {name}: {cause}") from error


def _check_agreement(report: Report, summary: dict[str, Any]) -> None:
    for name in _COUNTS:
        if summary[name] != (count := getattr(report, name)):
            raise ValueError(f"{name} is {summary[name]} in {SUMMARY} and {count} in {ARRAYS}")
    for name in _DESCRIBED:
        if summary[name] != getattr(report, name):
            raise ValueError(f"{name} in {SUMMARY} is not that of the run's description")
    if summary["curve"][:-1] != [dataclasses.asdict(point) for point in report.curve[:-1]]:
        raise ValueError(f"the curve in {SUMMARY} is not that of {ARRAYS}")
    for name in _ARRAY_FIELDS:
        if name != "originals" and len(getattr(report, name)) != report.n:
            raise ValueError(f"{name} does not have {report.n} rows")
    if report.originals.shape != (report.perturbed.sum(), *report.adversarial.shape[1:]):
        raise ValueError("originals does not match adversarial")


def _check_conditions(report: Report) -> None:
    saved = "bounds", "mask", "targets", "goal_labels"
    named = {name: digest for name, digest in report.conditions.items() if name in saved}
    if report.restrictions.digests(report.adversarial.shape[1:]) != named:
        raise ValueError(f"the bounds, mask, targets or labels in {ARRAYS} are not those of {SUMMARY}")
    for name in ("reject_class", "top_k"):
        number = report.description.goal.get(name, 0)
        if not isinstance(number, int) or not 0 <= number < report.classes:
            raise ValueError(f"{name} is {number!r}")
