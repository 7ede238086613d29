"""`sweep`: deals out the cells, and keeps their table."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from a3jax.attacks.registry import AttackChoice
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs.request import Budget
from a3jax.kernels.base import checked_count
from a3jax.output import folders, tables
from a3jax.subjects import Subject, distinct
from a3jax.sweep import cells, sharing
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
    progress: bool = True,
    table: str = TABLE,
) -> list[Row]:
    """Evaluates each subject under each attack, at each of its radii and each seed.

    A cell that `out_dir` holds for the same weights, data and settings is resumed, or not run again.
    One that fails gets its error in its row, and the others go on. Under `jax.distributed`, every host
    makes this same call, runs whole cells on its own devices, and returns all the rows.

    Args:
        subjects: The models, each with its data, norm and radii.
        attacks: Names or attack objects. Each runs alone. The default is that of `evaluate`.
        out_dir: A folder or an object store's URL, for the table and each cell's report.
        seeds: One cell for each.
        budget: As in `evaluate`, for the cells of "a3-plus".
        batch_size: As in `evaluate`.
        progress: Whether to show progress on standard error.
        table: The name of the CSV file in `out_dir`. It is rewritten as cells finish.

    Returns:
        The table's rows, with the keys in `COLUMNS`.
    """
    hosts, rows = Hosts(), {}

    def enter(news: Iterable[Row]) -> None:
        rows.update({_key(row): row for row in news})
        if hosts.leads:
            tables.write_csv(folder / table, rows.values())

    with hosts.in_step():
        folder = folders.as_folder(out_dir)
        planned = cells.plan(distinct(subjects), attacks, budget, seeds)
        if batch_size is not None:
            checked_count(batch_size, "The batch size")
        enter(cell.row(cells.PENDING) for cell in planned)
        sharing.agree_on(list(rows), hosts)

    mine = sharing.deal(planned, hosts.index, hosts.count)
    results = cells.fill(mine, folder, batch_size, progress)
    sharing.pool(_announced(results, len(mine)) if progress else results, enter, hosts)
    return list(rows.values())


def _announced(rows: Iterator[Row], count: int) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield row
        print(f"[{number}/{count}] {cells.describe(row)}", file=sys.stderr, flush=True)


def _key(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in cells.KEY)
