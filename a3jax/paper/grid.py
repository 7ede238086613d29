"""Runs the sweep behind a table or a figure. A cell is one evaluation: a model, an attack and a seed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from a3jax import sweep
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.core.errors import checked_count
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.output.tables import grouped
from a3jax.paper.wrappers import Screen, Screened
from a3jax.publish.comparison import paired_difference
from a3jax.subjects import Subject, distinct
from a3jax.sweep import Row
from a3jax.sweep.cells import plan

_SCREENING_ATTACK = "a3-plus"


class ModelCells(NamedTuple):
    """One model's results. `cells` has a row for each seed of each attack that finished all its seeds."""

    subject: Subject
    cells: dict[str, list[Row]]
    error: str | None
    folder: Folder

    def heading(self) -> Row:
        """The columns that open a row: what was evaluated, and the clean accuracy."""
        first = next((cells[0] for cells in self.cells.values()), {})
        clean = round(100 * first["clean_accuracy"], 2) if first else None
        return heading(self.subject) | {"n": first.get("n"), "clean": clean}

    def ending(self, attacks: Iterable[str]) -> Row:
        """The columns that close a row: how far seeds differ, and the reasons to distrust it."""
        groups = [self.cells[attack] for attack in attacks if attack in self.cells]
        spreads = [np.ptp([cell["robust_accuracy"] for cell in cells]) for cells in groups if len(cells) > 1]
        findings = {code for cells in groups for cell in cells for code in cell["findings"].split()}
        spread = {"spread": round(100 * float(max(spreads)), 2)} if spreads else {}
        return spread | {"findings": " ".join(sorted(findings)), "error": self.error}

    def robust(self, attack: str) -> float | None:
        """The attack's robust accuracy in percent, as the mean over seeds, or None if it failed."""
        accuracies = [cell["robust_accuracy"] for cell in self.cells.get(attack, ())]
        return round(100 * float(np.mean(accuracies)), 2) if accuracies else None

    def passes(self, attack: str, direction: str) -> int | None:
        counts = [cell[f"{direction}_passes"] for cell in self.cells.get(attack, ())]
        return round(float(np.mean(counts))) if counts else None

    def reports(self, attack: str) -> Iterator[Report]:
        """Loads the attack's report for each seed."""
        return (storage.load_report(self.folder / cell["folder"]) for cell in self.cells[attack])

    def compare(self, first: str, second: str, title: str | None = None) -> Row:
        """The columns of a paired test. They are blank if either attack failed."""
        title = title or f"{first} - {second}"
        columns = title, f"{title} standard error", f"{title} p"
        if first not in self.cells or second not in self.cells:
            return dict.fromkeys(columns)
        robust = (np.array([report.robust for report in self.reports(name)]) for name in (first, second))
        images, error, p_value = paired_difference(*robust)
        return dict(zip(columns, (round(images, 2), round(error, 2), rounded_p(p_value)), strict=True))


def heading(subject: Subject) -> Row:
    return {"model": subject.name, "norm": subject.norm, "eps": format_eps(float(subject.eps))}


def rounded_p(p_value: float) -> float:
    """Rounds a p-value to two significant digits, for a table."""
    return float(f"{p_value:.2g}")


def checked(subjects: Iterable[Subject]) -> list[Subject]:
    """Lists the subjects. One without exactly one radius is refused now, and not when its turn comes."""
    listed = distinct(subjects)
    for subject in listed:
        heading(subject)
    return listed


def run(
    name: str,
    subjects: Iterable[Subject],
    attacks: AttackChoice,
    out_dir: StrPath,
    seeds: Sequence[int],
    progress: bool,
    screen: int | None = None,
) -> list[ModelCells]:
    """Runs every attack and seed on each subject. `screen` is how many near misses a screen keeps."""
    subjects = checked(subjects)
    if screen is None:
        table = f"{name}_cells.csv"
        rows = sweep.sweep(subjects, attacks, out_dir=out_dir, seeds=seeds, progress=progress, table=table)
        return [_outcome(subject, rows, out_dir) for subject in subjects]
    plan(subjects, attacks, None, seeds)  # refuses a mistake before the screens are paid for
    outcomes = []
    # Each model has its own screen, and so its own attacks and its own sweep.
    for number, (subject, found) in enumerate(screens(subjects, screen, out_dir, progress).items(), 1):
        if isinstance(found, str):
            outcomes.append(ModelCells(subject, {}, found, as_folder(out_dir)))
            continue
        screened = [Screened(attack, found) for attack in resolve(attacks)]
        table = f"{name}_cells_{number}.csv"
        rows = sweep.sweep([subject], screened, out_dir=out_dir, seeds=seeds, progress=progress, table=table)
        outcomes.append(_outcome(subject, rows, out_dir))
    return outcomes


def screens(
    subjects: Sequence[Subject], nearest: int, out_dir: StrPath, progress: bool
) -> dict[Subject, Screen | str]:
    """Each subject's screen, from one run of `a3-plus` that all experiments share, or why that run failed."""
    checked_count(nearest, "The number of images that a screen keeps", least=0)
    return {
        outcome.subject: outcome.error or Screen.of(next(outcome.reports(_SCREENING_ATTACK)), nearest)
        for outcome in run("screen", subjects, _SCREENING_ATTACK, out_dir, [0], progress)
    }


def _outcome(subject: Subject, rows: Sequence[Row], out_dir: StrPath) -> ModelCells:
    own = [row for row in rows if row["model"] == subject.name]
    errors = {row["attack"]: row["error"] for row in own if row["status"] != sweep.DONE}
    # A mean over some of the seeds would not compare with its neighbours.
    cells = grouped((row for row in own if row["attack"] not in errors), lambda row: row["attack"])
    return ModelCells(subject, cells, next(iter(errors.values()), None), as_folder(out_dir))
