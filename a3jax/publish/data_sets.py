"""Which images a run was on. A page names a standard test set only on evidence."""

import csv
import functools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.publish.styles import counted
from a3jax.robustbench import entries

TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "imagenet": "ImageNet", "mnist": "MNIST"}
_SIZES = {**entries.SIZES, "mnist": 10_000}
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
# The flags that make a data set's images other than its standard ones.
_CHANGES = ("split", "corruption", "severity", "preprocessing", "channels", "image_list")


class Data(NamedTuple):
    dataset: str | None  # None unless the images are that set's first test images
    phrase: str
    altered: bool = False  # known to be another split, or corrupted or resized


def identify(report: Report) -> Data:
    """Says which images a run was on, from their fingerprint or else from the flags that loaded them."""
    images = counted(report.n, "image")
    known = (name for (name, _), digest in fingerprints().items() if digest == report.data_fingerprint)
    if not (dataset := next(known, None)):
        dataset = None if "data" in report.source else report.source.get("dataset")
        if not isinstance(dataset, str):
            return Data(None, images)
        if changes := ", ".join(_changes(report, dataset)):
            return Data(None, f"{images} of {TITLES.get(dataset, dataset)} ({changes})", altered=True)
        if is_refuted(dataset, report.n, report.data_fingerprint):
            return Data(None, images)
    if dataset not in _SIZES:
        return Data(dataset, f"{images} of {dataset}")
    whole = f"the {_SIZES[dataset]:,} {TITLES[dataset]} test images"
    if dataset == "imagenet":
        whole = "RobustBench's 5,000 ImageNet validation images"
    return Data(dataset, whole if report.n == _SIZES[dataset] else f"the first {report.n:,} of {whole}")


def class_names(report: Report, given: Sequence[str] | None) -> list[str]:
    """The given names, or the data set's, or else the classes' numbers."""
    classes = report.classes
    if report.has_goal_function:  # the classes are then known only from the labels
        classes = max(int(report.labels.max()) + 1, 0 if given is None else len(given))
    if given is not None and len(given) != classes:
        raise InputError(
            f"There are {len(given)} class names, and the model has {classes} classes. "
            "Give one name for each, from class 0."
        )
    if given is None and (identify(report).dataset, report.classes) == ("cifar10", 10):
        given = _CIFAR10_CLASSES
    if given is None and report.has_goal_function and classes == 1:
        given = ["all images"]
    return [tables.one_line(name) for name in (range(classes) if given is None else given)]


def usual_name(dataset: str | None) -> str | None:
    """Respells a standard data set's name, such as CIFAR-10 as cifar10. Any other stays as it is."""
    plain = (dataset or "").lower().replace("-", "")
    return plain if plain in TITLES else dataset


def is_refuted(dataset: str | None, n: int, fingerprint: object) -> bool:
    """Whether the fingerprint shows that these are not the first `n` test images of that data set."""
    return fingerprints().get((dataset or "", n), fingerprint) != fingerprint


@functools.cache
def fingerprints() -> dict[tuple[str, int], str]:
    """The fingerprints of each standard set's first n test images in their authors' order, for usual n."""
    text = resources.files(__package__).joinpath("fingerprints.csv").read_text(encoding="utf-8")
    return {(row["dataset"], int(row["n"])): row["fingerprint"] for row in csv.DictReader(text.splitlines())}


def _changes(report: Report, dataset: str) -> list[str]:
    given = {flag: report.source[flag] for flag in _CHANGES if flag in report.source}
    if given.get("split") in (("val", "validation") if dataset == "imagenet" else ("test",)):
        del given["split"]
    if dataset == "imagenet":  # each model has its own preprocessing there
        given.pop("preprocessing", None)
    return [
        "from a list of files" if flag == "image_list" else f"{flag} {value}" for flag, value in given.items()
    ]
