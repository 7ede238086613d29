"""`sweep`: deals out the cells, and keeps their table."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from a3jax.attacks.registry import AttackChoice
from a3jax.core.bounds import read_bounds
from a3jax.core.goal import GoalChoice, Rule
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs.request import Budget
from a3jax.evaluation.running.progress import ProgressChoice
from a3jax.kernels.base import checked_count
from a3jax.output import folders
from a3jax.subjects import Subject, distinct
from a3jax.sweep import cells, listing, sharing
from a3jax.sweep.cells import Row

TABLE = "sweep.csv"


def sweep(
    subjects: Iterable[Subject],
    attacks: AttackChoice | None = None,
    *,
    out_dir: folders.StrPath,
    seeds: Sequence[int] = (0,),
    budget: Budget = None,
    batch_size: int | None = None,
    progress: ProgressChoice = True,
    table: str = TABLE,
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    trust_labels: bool = False,
) -> list[Row]:
    """Evaluates each subject under each attack, at each of its norms and radii, and with each seed.

    A cell that `out_dir` holds for the same weights, data and settings is resumed, or not run again.
    The table keeps the rows of earlier sweeps into that folder.
    One that fails gets its error in its row, and the others go on. Under `jax.distributed`, every host
    makes this same call, runs whole cells on its own devices, and returns all the rows.

    Args:
        subjects: The models, each with its data, norms and radii.
        attacks: Names or attack objects. Each runs alone. The default is that of `evaluate`.
        out_dir: A folder or an object store's URL, for the table and each cell's report.
        seeds: One cell for each.
        budget: As in `evaluate`, for the cells of "a3-plus".
        batch_size: As in `evaluate`, and so are `progress`, `bounds`, `mask`, `targets`, `goal`,
            `reject_class` and `trust_labels`. They hold for every cell.
        table: The name of the CSV file in `out_dir`. It is rewritten as cells finish.

    Returns:
        This sweep's rows, with the keys in `COLUMNS`.
    """
    hosts, rows = Hosts(), {}

    def enter(news: Iterable[Row]) -> None:
        rows.update({_key(row): row for row in news})
        if hosts.leads:
            listing.update(folder / table, rows.values())

    with hosts.in_step():
        folder = folders.as_folder(out_dir)
        planned = cells.plan(distinct(subjects), attacks, budget, seeds, read_bounds(bounds))
        Rule.read(goal, reject_class, targets is not None)
        if batch_size is not None:
            checked_count(batch_size, "The batch size")
        enter(cell.row(cells.PENDING) for cell in planned)
        sharing.agree_on(list(rows), hosts)

    mine = sharing.deal(planned, hosts.index, hosts.count)
    common = {"bounds": bounds, "mask": mask, "targets": targets, "trust_labels": trust_labels}
    common |= {"goal": goal, "reject_class": reject_class}
    results = cells.fill(mine, folder, progress, common | {"batch_size": batch_size})
    sharing.pool(_announced(results, len(mine)) if progress is True else results, enter, hosts)
    return list(rows.values())


def _announced(rows: Iterator[Row], count: int) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield row
        print(f"[{number}/{count}] {cells.describe(row)}", file=sys.stderr, flush=True)


def _key(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in cells.KEY)
