"""A sweep's *cells*. Each is one evaluation, with its own settings, folder and row of the table."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from a3jax.attacks import A3Plus, Attack
from a3jax.attacks.registry import AttackChoice
from a3jax.core.bounds import Bounds
from a3jax.core.errors import InputError, adding, checked_count
from a3jax.core.settings import digest_of
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.evaluate import run_or_resume
from a3jax.evaluation.inputs.request import Budget, Request, as_saved, choose_attacks, make_threats
from a3jax.evaluation.running.progress import Progress, ProgressChoice
from a3jax.evaluation.running.resuming import WantedRun
from a3jax.output.folders import Folder
from a3jax.subjects import Subject
from a3jax.sweep.listing import COLUMNS, DONE, FAILED, FROM_REPORT, KEY, Row, explain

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
        return as_saved(dict.fromkeys(COLUMNS) | dict(zip(KEY, key, strict=True)) | known | results)

    def evaluate(self, out_dir: Folder, progress: ProgressChoice, **arguments: Any) -> Row:
        arguments |= {name: getattr(self, name) for name in ("norm", "eps", "attack", "budget", "seed")}
        with Progress(progress) as display:
            wanted = WantedRun(Request(**arguments, source=self.subject.source), Hosts(together=False))
            folder = self._folder(out_dir / _FOLDER, wanted)
            report = run_or_resume(wanted, folder, display)
        results = {name: getattr(report, name) for name in FROM_REPORT} | {
            "seconds": round(report.seconds, 1),
            "findings": " ".join(finding.code for finding in report.findings),
            "conditions": "; ".join(report.condition_phrases),
        }
        return self.row(DONE, folder=f"{_FOLDER}/{folder.name}", **results)

    def _folder(self, parent: Folder, wanted: WantedRun) -> Folder:
        """The folder that holds this run, whichever hardware or version of a3jax began it, or a new one.

        A new one's name ends in a hash of the settings and then one of the model.
        """
        # The model's name in the table depends on the other models, so its source is preferred.
        source, run = self.subject.source, wanted.description
        label = PurePath(source.get("checkpoint") or source.get("model") or self.subject.name).name
        label = re.sub(r"[^A-Za-z0-9_+-]", "_", f"{label[:60]}-{self.attack.name[:30]}")
        settings = run.settings_key[:10]
        model = (run.model.fingerprint, run.attacks[0].version)
        names = (f"{label}-{settings}-{digest_of([model, number])[:6]}" for number in itertools.count())
        # Before a3jax 0.3.0, a name ended in one hash of everything.
        pattern = re.compile(rf"{re.escape(label)}-({settings}-\w{{6}}|\w{{16}})")
        taken = [path.name.rstrip("/") for path in parent.iterdir()] if parent.exists() else []
        own = next(names)
        for name in sorted(filter(pattern.fullmatch, taken), key=lambda name: (name != own, name)):
            try:
                saved = wanted.compare(parent / name)
            except InputError:
                if name == own:
                    raise
                continue  # it is damaged, or another host is writing it
            if (saved and not saved.differences) or (not saved and name == own):
                return parent / name
        return parent / next(name for name in itertools.chain([own], names) if name not in taken)


def plan(
    subjects: Sequence[Subject],
    attacks: AttackChoice | None,
    budget: Budget,
    seeds: Sequence[int],
    bounds: Bounds | None = None,
) -> list[Cell]:
    """Lists every cell of a sweep. A mistake in the settings is refused here, before any work."""
    seeds = list(dict.fromkeys(checked_count(seed, "A seed", least=0) for seed in seeds))
    if not seeds:
        raise InputError("No seed is given. Give at least one, such as 0.")
    cells = []
    for subject in subjects:
        with adding(f"For {subject.name}: "):
            threats = [t for norm, radii in subject.threats for t in make_threats(norm, radii, bounds)]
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


def run_subject(
    cells: Sequence[Cell], out_dir: Folder, progress: ProgressChoice, common: Mapping[str, Any]
) -> Iterator[Row]:
    """Runs the cells of one subject on this host alone. `common` holds the arguments that all cells share."""
    try:
        model, images, labels = cells[0].subject.load()
    except Exception as error:  # a user's loader can raise anything
        yield from (cell.row(FAILED, error=explain(error)) for cell in cells)
        return
    for cell in cells:
        try:
            row = cell.evaluate(out_dir, progress, model=model, images=images, labels=labels, **common)
        except Exception as error:  # running out of memory, say, need not stop the smaller models
            row = cell.row(FAILED, error=explain(error))
        yield row
