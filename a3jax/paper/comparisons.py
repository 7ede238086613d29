"""Tables 1 to 3. Accuracies are in percent, and `out_dir` keeps each evaluation, as in a sweep.

A column "A - B" has how many more images attack A leaves robust than attack B, as a mean over the seeds.
Its standard error and p-value follow it, from `paired_difference`.

With `screen`, `a3-plus` runs first. The other attacks then run only on the images that it broke and on the
`screen` images that it came nearest to breaking, and the rest count as robust. That is many times faster,
and gives the same counts unless one of the attacks would have broken an image that was set aside.
"""

import csv
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from a3jax.attacks import Osd, Restarts, baselines
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.core.threat import make_threat
from a3jax.data.text import parse_fraction
from a3jax.output.folders import StrPath
from a3jax.paper import grid
from a3jax.subjects import Subject
from a3jax.sweep import Row

TABLE3_COLUMNS = ("alone", "with ADI", "with ADI and OSD")
_PUBLISHED_ACCURACIES = ("clean", "pgd", "odi", "autoattack", "a3", "a3 in Table 1")
# With no floor, so that the shares are the paper's on a test set of any size.
_OSD = Osd(floor=1)


def table1(
    subjects: Iterable[Subject],
    out_dir: StrPath,
    *,
    attacks: AttackChoice = ("pgd", "odi", "autoattack", "a3"),
    seeds: Sequence[int] = (0,),
    progress: bool = True,
) -> list[Row]:
    """Table 1: each attack's robust accuracy and passes, with any published figure beside ours."""
    names = [attack.name for attack in resolve(attacks)]
    outcomes = grid.run("table1", subjects, attacks, out_dir, seeds, progress)
    theirs = [published_figures(outcome.subject) for outcome in outcomes]
    rows = []
    for outcome, figures in zip(outcomes, theirs, strict=True):
        ours = outcome.heading() | {name: outcome.robust(name) for name in names}
        for name, way in itertools.product(names, ("forward", "backward")):
            ours[f"{name} {way}"] = outcome.passes(name, way)
        row: Row = {}
        for column, value in ours.items():
            row[column] = value
            for name in (column, f"{column} in Table 1"):
                if any(name in others for others in theirs):
                    row[f"published {name}"] = figures.get(name)
        rows.append(row | outcome.ending(names))
    return rows


def published_results() -> list[dict[str, str]]:
    """Reads the results of A3's authors. NOTICE, beside this file, gives their source."""
    return list(csv.DictReader(Path(__file__).with_name("published.csv").read_text("utf-8").splitlines()))


def published_figures(subject: Subject) -> dict[str, float]:
    """Accuracies in percent, and passes, if any were published for these weights under this threat model."""
    for row in published_results():
        if (row["dataset"], row["model"]) != subject.published_as:
            continue
        if make_threat(row["norm"], parse_fraction(row["eps"])) == make_threat(subject.norm, subject.eps):
            figures = {name: float(row[name]) for name in _PUBLISHED_ACCURACIES if row[name]}
            passes = [name for name in row if name.endswith(("forward", "backward")) and row[name]]
            return figures | {name: round(1e6 * float(row[name])) for name in passes}
    return {}


def table2(
    subjects: Iterable[Subject],
    out_dir: StrPath,
    *,
    restarts: int = 5,
    steps: int = 30,
    odi_steps: int = 10,
    seeds: Sequence[int] = (0,),
    screen: int | None = None,
    progress: bool = True,
) -> list[Row]:
    """Table 2: reversed (R-ADI), uniform (ODI) and adaptive (ADI) starting directions, at equal cost."""
    builders = baselines.r_adi_pgd, baselines.odi, baselines.adi_pgd
    attacks = [build(steps, restarts, odi_steps) for build in builders]
    names = [attack.name for attack in attacks]
    rows = []
    for outcome in grid.run("table2", subjects, attacks, out_dir, seeds, progress, screen):
        row = outcome.heading() | {name: outcome.robust(name) for name in names}
        for earlier, later in itertools.combinations(names, 2):
            row |= outcome.compare(later, earlier)
        rows.append(row | outcome.ending(names))
    return rows


def table3(
    subjects: Iterable[Subject],
    out_dir: StrPath,
    *,
    restarts: int = 5,
    steps: int = 100,
    odi_steps: int = 10,
    targets: int = 3,
    seeds: Sequence[int] = (0,),
    screen: int | None = None,
    progress: bool = True,
) -> list[Row]:
    """Table 3: four attacks alone, started by ADI, and with OSD as well. Each model and attack has a row."""
    multi_targeted = baselines.mt_pgd(steps, restarts, targets)
    # ADI replaces the start, which is all that these three differ in. So they share two evaluations.
    starts = baselines.ifgsm(steps), baselines.pgd(steps, restarts), baselines.odi(steps, restarts, odi_steps)
    adaptive = [(base, baselines.adi_pgd(steps, restarts, odi_steps)) for base in starts]
    adaptive.append((multi_targeted, multi_targeted.with_adi(odi_steps)))
    lines = [(base, with_adi, with_osd_at_equal_cost(with_adi)) for base, with_adi in adaptive]

    attacks = list({attack.name: attack for line in lines for attack in line}.values())
    rows = []
    for outcome in grid.run("table3", subjects, attacks, out_dir, seeds, progress, screen):
        for line in lines:
            names = dict(zip(TABLE3_COLUMNS, (attack.name for attack in line), strict=True))
            robust = {column: outcome.robust(name) for column, name in names.items()}
            costs = {f"{column} backward": outcome.passes(name, "backward") for column, name in names.items()}
            row = outcome.heading() | {"attack": line[0].name} | robust
            for earlier, later in itertools.combinations(TABLE3_COLUMNS, 2):
                row |= outcome.compare(names[later], names[earlier], f"{later} - {earlier}")
            rows.append(row | costs | outcome.ending(names.values()))
    return rows


def with_osd_at_equal_cost(attack: Restarts) -> Restarts:
    """Adds OSD to an attack, with as many more restarts as the passes that OSD saves can pay for."""
    restarts, spent = 0, 0.0
    while (spent := spent + _OSD.at(restarts).share) <= attack.restarts + 1e-9:
        restarts += 1
    return dataclasses.replace(attack.with_osd(_OSD), restarts=restarts)
