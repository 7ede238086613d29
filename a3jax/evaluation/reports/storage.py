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
from a3jax.evaluation.reports import old_formats
from a3jax.evaluation.reports.description import Description
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.model_identity import Predictions
from a3jax.evaluation.reports.report import AttackShare, Finding, Report
from a3jax.output import folders
from a3jax.output.folders import Folder, StrPath, as_folder

FORMAT_VERSION = 3
_KINDS = {"evaluation": Report, "distances": Distances}
SUMMARY, ARRAYS, ADVERSARIAL = "report.json", "arrays.npz", "adversarial.npy"
# Files wait under this suffix until all three are whole. The summary is the last to arrive and to leave.
_NEW = ".new"

_ARRAY_FIELDS = [field.name for field in dataclasses.fields(Report) if field.type is np.ndarray]
_SUMMARY_FIELDS = [
    field.name
    for field in dataclasses.fields(Report)
    if field.type is not np.ndarray and field.default is dataclasses.MISSING and field.type is not Description
]
# Saved for readers of the JSON, and recomputed on loading.
_DERIVED = ("n", "clean_count", "robust_count", "clean_interval", "robust_interval", "curve")
_DESCRIBED = ("norm", "eps", "radii", "conditions", "attack", "seed", "model_fingerprint", "data_fingerprint")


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
    """Whenever this is cut short, the claimed folder holds either the report before or this one."""
    summary = {name: getattr(report, name) for name in (*_DERIVED, *_DESCRIBED, *_SUMMARY_FIELDS)}
    summary["description"] = report.description.as_json()
    if report.goal_labels is not None:
        summary["goal_labels"] = _outline(report.goal_labels)
    kind = next(name for name, kind in _KINDS.items() if type(report) is kind)
    text = json.dumps(
        {"format_version": FORMAT_VERSION, "kind": kind, **summary}, indent=2, default=dataclasses.asdict
    )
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
    if outline in (None, "array"):
        return outline and next(arrays)
    if "dict" in outline:
        return Fields({key: _filled(value, arrays) for key, value in outline["dict"]})
    parts = [_filled(part, arrays) for part in outline["tuple"]]
    return collections.namedtuple("Label", outline["fields"])(*parts) if outline["fields"] else tuple(parts)


def _current(folder: Folder, name: str) -> Folder:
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
    reading = SUMMARY
    try:
        summary = json.loads(_current(folder, SUMMARY).read_bytes())
        if is_old := summary["format_version"] in (1, 2):
            summary |= old_formats.missing_fields(summary)
        elif summary["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{folder} has report format {summary['format_version']!r}, and this a3jax reads up to "
                f"{FORMAT_VERSION}. Upgrade a3jax."
            )
        fields = {name: summary[name] for name in _SUMMARY_FIELDS}
        fields["findings"] = [Finding(**finding) for finding in summary["findings"]]
        fields["shares"] = [AttackShare(**share) for share in summary["shares"]]
        reading = ADVERSARIAL
        with folders.readable(path := _current(folder, ADVERSARIAL)) as file:
            fields["adversarial"] = np.load(path, mmap_mode="r") if folders.is_local(path) else np.load(file)
        reading = SUMMARY
        if is_old:
            shape = fields["adversarial"].shape[1:]
            description = old_formats.description(summary, summary["format_version"], shape)
        else:
            description = Description.from_json(summary["description"])
        reading = ARRAYS
        with folders.readable(_current(folder, ARRAYS)) as file, np.load(file) as arrays:
            fields |= {name: arrays[name] for name in _ARRAY_FIELDS if name != "adversarial"}
            fields |= {name: arrays[name] for name in ("mask", "targets") if name in summary["conditions"]}
            if "bounds" in summary["conditions"]:
                fields["bounds"] = arrays["low"], arrays["high"]
            rows = (arrays[f"goal_labels_{place}"] for place in itertools.count())
            fields["goal_labels"] = _filled(summary.get("goal_labels"), rows)
            scores = arrays.get("clean_scores")
        predictions = Predictions(fields["clean_predictions"], scores, fields["clean_accuracy"])
        description = description.with_predictions(predictions)
        report = _KINDS[summary["kind"]](description=description, **fields)
        reading = "its files"
        _check_agreement(report, summary)
        if is_old:
            description = old_formats.without_layout(
                description, report.clean_images, report.labels, report.restrictions
            )
            report = dataclasses.replace(report, description=description)
        _check_conditions(report)
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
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
        raise ValueError(
            f"the bounds, mask, targets or labels in {ARRAYS} are not those that {SUMMARY} names"
        )
    for name in ("reject_class", "top_k"):
        number = report.description.goal.get(name, 0)
        if not isinstance(number, int) or not 0 <= number < report.classes:
            raise ValueError(f"{name} is {number!r}")
