"""A cell is one evaluation: its settings, its folder and its row."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.registry import AttackChoice
from a3jax.core.bounds import Bounds
from a3jax.core.errors import InputError
from a3jax.core.settings import digest_of
from a3jax.evaluation.inputs.request import Arguments, Budget, choose_attacks, make_threats
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import format_eps
from a3jax.evaluation.running.conduct import conduct
from a3jax.evaluation.running.progress import ProgressChoice
from a3jax.evaluation.running.resuming import WantedRun
from a3jax.kernels.base import checked_count
from a3jax.output import tables
from a3jax.output.folders import Folder
from a3jax.subjects import Subject
from a3jax.transforms.tracing import first_line

Row = dict[str, Any]

DONE, FAILED, PENDING, REPLACED = "done", "failed", "pending", "replaced"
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
    "cut_short",
)
_SETTINGS = ("attack_version", "budget", "conditions", "checkpoint")
COLUMNS = (*KEY, "status", *_FROM_REPORT, "findings", *_SETTINGS, "folder", "error")
_FOLDER = "cells"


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
        known = {"status": status, "attack_version": self.attack.revision, "budget": self.budget}
        known["checkpoint"] = self.subject.source.get("checkpoint")
        return storage.as_json(dict.fromkeys(COLUMNS) | dict(zip(KEY, key, strict=True)) | known | results)

    def folder(self, out_dir: Folder, wanted: WantedRun) -> Folder:
        """The folder that holds this run, whichever hardware or version of a3jax began it, or a new one.

        A new one's name ends in a hash of the settings and then one of the model.
        """
        # Not by the model's name in the table where there is another, since that changes with its neighbours.
        source, run = self.subject.source, wanted.description
        label = PurePath(source.get("checkpoint") or source.get("model") or self.subject.name).name
        label = re.sub(r"[^A-Za-z0-9_+-]", "_", f"{label[:60]}-{self.attack.name[:30]}")
        attacks = [(attack.settings, attack.code) for attack in run.attacks]
        settings = digest_of([run.data, dataclasses.asdict(run.threat), run.goal, attacks, run.seed])[:10]
        model = (run.model.fingerprint, run.attacks[0].version)
        names = (f"{label}-{settings}-{digest_of([model, number])[:6]}" for number in itertools.count())

        folder = out_dir / _FOLDER
        # Before a3jax 0.3.0, a name ended in one hash of everything.
        pattern = re.compile(rf"{re.escape(label)}-({settings}-\w{{6}}|\w{{16}})")
        taken = [path.name.rstrip("/") for path in folder.iterdir()] if folder.exists() else []
        own = next(names)
        for name in sorted(filter(pattern.fullmatch, taken), key=lambda name: (name != own, name)):
            try:
                saved = wanted.compare(folder / name)
            except InputError:
                if name == own:
                    raise
                continue  # it is damaged, or another host is writing it
            if not saved.differences if saved else name == own:
                return folder / name
        return folder / next(name for name in itertools.chain([own], names) if name not in taken)


def settings_in(folder: str) -> str:
    """The part of a folder's name that is the same for other weights and other versions of the attack."""
    return re.sub(r"-\w{6}$", "", folder)


def plan(
    subjects: Sequence[Subject],
    attacks: AttackChoice | None,
    budget: Budget,
    seeds: Sequence[int],
    bounds: Bounds | None = None,
) -> list[Cell]:
    """Every cell. A mistake in the settings is refused here, before any work."""
    seeds = list(dict.fromkeys(checked_count(seed, "A seed", least=0) for seed in seeds))
    if not seeds:
        raise InputError("No seed is given. Give at least one, such as 0.")
    cells = []
    for subject in subjects:
        try:
            threats = [t for norm, radii in subject.threats for t in make_threats(norm, radii, bounds)]
        except InputError as error:
            raise InputError(f"For {subject.name}: {error}") from error
        distinct = {(threat.name, threat.eps): threat for threat in threats}.values()
        chosen = choose_attacks(attacks, None, threats)
        if len({attack.name for attack in chosen}) < len(chosen):
            raise InputError("Two attacks have one name, so their rows would look alike. Name each once.")
        for threat, attack, seed in itertools.product(distinct, chosen, seeds):
            own_budget = budget if isinstance(attack, A3Plus) else None
            choose_attacks(attack, own_budget, [threat])
            cells.append(Cell(subject, threat.name, threat.eps, attack, own_budget, seed))
    if budget is not None and all(cell.budget is None for cell in cells):
        raise InputError("A budget is for 'a3-plus', which is not among the attacks.")
    return cells


def fill(
    cells: Sequence[Cell], out_dir: Folder, progress: ProgressChoice, common: Mapping[str, Any]
) -> Iterator[Row]:
    """Runs the cells in turn on this host alone. `common` holds the arguments that all of them share."""
    for subject, own in itertools.groupby(cells, lambda cell: cell.subject):
        yield from _fill_subject(subject, list(own), out_dir, progress, common)


def _fill_subject(
    subject: Subject,
    cells: Sequence[Cell],
    out_dir: Folder,
    progress: ProgressChoice,
    common: Mapping[str, Any],
) -> Iterator[Row]:
    """Loads a model once for its cells. It is freed before the next is loaded."""
    try:
        inputs = dict(zip(("model", "images", "labels"), subject.load(), strict=True))
    except Exception as error:  # a user's loader can raise anything
        yield from (cell.row(FAILED, error=explain(error)) for cell in cells)
        return
    for cell in cells:
        try:
            row = _run(cell, Arguments.among(vars(cell), **inputs, **common), out_dir, progress)
        except Exception as error:  # running out of memory, say, need not stop the smaller models
            row = cell.row(FAILED, error=explain(error))
        yield row


def _run(cell: Cell, arguments: Arguments, out_dir: Folder, progress: ProgressChoice) -> Row:
    chosen = []

    def choose(wanted: WantedRun) -> Folder:
        chosen.append(cell.folder(out_dir, wanted))
        return chosen[0]

    report = conduct(arguments, choose, progress, cell.subject.source, all_hosts=False)
    results = {name: getattr(report, name) for name in _FROM_REPORT} | {
        "seconds": round(report.seconds, 1),
        "findings": " ".join(finding.code for finding in report.findings),
        "conditions": "; ".join(report.condition_phrases),
    }
    return cell.row(DONE, folder=f"{_FOLDER}/{chosen[0].name}", **results)


def explain(error: Exception) -> str:
    """An error as the text for a failed cell."""
    return tables.one_line(error if isinstance(error, InputError) else first_line(error))


def describe(row: Row) -> str:
    """One line on a cell that has been tried."""
    outcome = f"robust {row['robust_accuracy']:.2%}" if row["status"] == DONE else row["error"]
    if row["cut_short"]:
        outcome += ", cut short by its budget"
    threat = f"{row['norm']} {format_eps(row['eps'], row['norm'])}"
    cell = f"{row['model']}, {row['attack']} at {threat}, seed {row['seed']}"
    return tables.one_line(f"{cell}: {outcome}")
