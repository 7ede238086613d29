"""A cell is one evaluation: its settings, its folder and its row."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.registry import AttackChoice
from a3jax.core.errors import InputError
from a3jax.core.images import Images, read_labels
from a3jax.evaluation.evaluate import evaluate
from a3jax.evaluation.inputs.admission import admit
from a3jax.evaluation.inputs.request import Budget, choose_attacks, make_threats
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.fingerprint import Fingerprint
from a3jax.evaluation.reports.report import Report, format_eps
from a3jax.kernels.base import checked_count
from a3jax.output import tables
from a3jax.output.folders import Folder
from a3jax.subjects import Subject
from a3jax.transforms.tracing import first_line
from a3jax.version import __version__

Row = dict[str, Any]

DONE, FAILED, PENDING = "done", "failed", "pending"
KEY = ("model", "norm", "eps", "attack", "seed")
_FROM_REPORT = (
    "n",
    "clean_count",
    "robust_count",
    "clean_accuracy",
    "robust_accuracy",
    "forward_passes",
    "backward_passes",
    "seconds",
)
COLUMNS = (*KEY, "status", *_FROM_REPORT, "findings", "checkpoint", "folder", "error")


@dataclasses.dataclass(frozen=True)
class Cell:
    subject: Subject
    norm: str
    eps: float
    attack: Attack
    budget: Budget
    seed: int

    def row(self, status: str, **results: Any) -> Row:
        key = (self.subject.name, self.norm, self.eps, self.attack.name, self.seed)
        known = {"status": status, "checkpoint": self.subject.source.get("checkpoint")}
        return storage.as_json(dict.fromkeys(COLUMNS) | dict(zip(KEY, key, strict=True)) | known | results)

    def folder(self, fingerprints: Sequence[str]) -> str:
        """Named by all that decides the result: a changed cell gets a new folder, and the old one stays."""
        settings = [self.norm, self.eps, repr(self.attack), self.budget, self.seed, __version__]
        digest = hashlib.sha256(json.dumps([*fingerprints, *settings]).encode()).hexdigest()[:16]
        # Not by the model's name in the table where there is another, since that changes with its neighbours.
        source = self.subject.source
        label = PurePath(source.get("checkpoint") or source.get("model") or self.subject.name).name
        return "cells/" + re.sub(r"[^A-Za-z0-9_+-]", "_", f"{label[:60]}-{self.attack.name[:30]}-{digest}")


def plan(
    subjects: Sequence[Subject], attacks: AttackChoice | None, budget: Budget, seeds: Sequence[int]
) -> list[Cell]:
    """Every cell. A mistake in the settings is refused here, before any work."""
    seeds = list(dict.fromkeys(checked_count(seed, "A seed", least=0) for seed in seeds))
    if not seeds:
        raise InputError("No seed is given. Give at least one, such as 0.")
    cells = []
    for subject in subjects:
        try:
            threats = make_threats(subject.norm, subject.radii)
        except InputError as error:
            raise InputError(f"For {subject.name}: {error}") from error
        chosen = choose_attacks(attacks, None, threats)
        if len({attack.name for attack in chosen}) < len(chosen):
            raise InputError("Two attacks have one name, so their rows would look alike. Name each once.")
        for threat, attack, seed in itertools.product(threats, chosen, seeds):
            own_budget = budget if isinstance(attack, A3Plus) else None
            choose_attacks(attack, own_budget, [threat])
            cells.append(Cell(subject, threat.name, threat.eps, attack, own_budget, seed))
    if budget is not None and all(cell.budget is None for cell in cells):
        raise InputError("A budget is for 'a3-plus', which is not among the attacks.")
    return cells


def fill(cells: Sequence[Cell], out_dir: Folder, batch_size: int | None, progress: bool) -> Iterator[Row]:
    """Runs the cells in turn on this host alone."""
    for subject, own in itertools.groupby(cells, lambda cell: cell.subject):
        yield from _fill_subject(subject, list(own), out_dir, batch_size, progress)


def _fill_subject(
    subject: Subject, cells: Sequence[Cell], out_dir: Folder, batch_size: int | None, progress: bool
) -> Iterator[Row]:
    """Loads a model once for its cells. It is freed before the next is loaded."""
    try:
        model, images, labels = subject.load()
        fingerprints = _fingerprints(model, images, labels)
    except Exception as error:  # a user's loader can raise anything
        yield from (cell.row(FAILED, error=explain(error)) for cell in cells)
        return
    for cell in cells:
        folder = cell.folder(fingerprints)
        try:
            results = _results(
                evaluate(
                    model,
                    images,
                    labels,
                    norm=cell.norm,
                    eps=cell.eps,
                    attack=cell.attack,
                    seed=cell.seed,
                    batch_size=batch_size,
                    out_dir=out_dir / folder,
                    progress=progress,
                    budget=cell.budget,
                    source=subject.source,
                    all_hosts=False,
                )
            )
        except Exception as error:  # running out of memory, say, need not stop the smaller models
            yield cell.row(FAILED, error=explain(error))
        else:
            yield cell.row(DONE, folder=folder, **results)


def _fingerprints(model: Any, images: Any, labels: Any) -> tuple[str, str]:
    images = Images(images)
    labels = read_labels(labels, len(images))
    return Fingerprint.of(admit(model, images, labels, 0), images).digest, images.fingerprint(labels)


def _results(report: Report) -> Row:
    findings = " ".join(finding.code for finding in report.findings)
    results = {name: getattr(report, name) for name in _FROM_REPORT}
    return results | {"seconds": round(report.seconds, 1), "findings": findings}


def explain(error: Exception) -> str:
    """An error as the text for a failed cell."""
    return tables.one_line(error if isinstance(error, InputError) else first_line(error))


def describe(row: Row) -> str:
    """One line on a cell that has been tried."""
    outcome = f"robust {row['robust_accuracy']:.2%}" if row["status"] == DONE else row["error"]
    cell = f"{row['model']}, {row['attack']} at {row['norm']} {format_eps(row['eps'])}, seed {row['seed']}"
    return tables.one_line(f"{cell}: {outcome}")
