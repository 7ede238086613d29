"""`sweep`: plans the cells, runs those of this host, and keeps the table up to date."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from a3jax.attacks.registry import AttackChoice
from a3jax.core.bounds import read_bounds
from a3jax.core.errors import InputError, checked_count
from a3jax.core.goal import GoalChoice, Rule
from a3jax.core.settings import digest_of
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs.request import Budget
from a3jax.evaluation.running.progress import ProgressChoice
from a3jax.output import folders
from a3jax.subjects import Subject, distinct
from a3jax.sweep import cells, listing, sharing
from a3jax.sweep.listing import KEY, PENDING, TABLE, Row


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

    Each such evaluation is a *cell*. One that `out_dir` holds for the same weights, data and settings is
    resumed, or not run again. A cell that fails gets its error in its row, and the others go on. The table
    keeps the rows of earlier sweeps into that folder. Under `jax.distributed`, every host makes this same
    call, runs whole cells on its own devices, and returns all the rows.

    Args:
        subjects: The models, each with its data, norms and radii.
        attacks: Names or attack objects. Each runs alone. The default is that of `evaluate`.
        out_dir: A folder or an object store's URL, for the table and each cell's report.
        seeds: The random seeds. Each gets its own cells.
        budget: As in `evaluate`, for the cells of "a3-plus".
        batch_size: As in `evaluate`, and so are `progress`, `bounds`, `mask`, `targets`, `goal`,
            `reject_class` and `trust_labels`. They hold for every cell.
        table: The name of the CSV file in `out_dir`. It is rewritten as cells finish.

    Returns:
        This sweep's rows, with the keys in `COLUMNS`.
    """
    hosts, rows = Hosts(), {}
    common = {"bounds": bounds, "mask": mask, "targets": targets, "goal": goal, "reject_class": reject_class}
    common |= {"trust_labels": trust_labels, "batch_size": batch_size}

    def enter(changed: Iterable[Row]) -> None:
        rows.update({tuple(row[name] for name in KEY): row for row in changed})
        if hosts.leads:
            listing.update(folder / table, rows.values())

    def run(mine: list[cells.Cell]) -> Iterator[Row]:
        # Each model is loaded once for its cells, and freed before the next is loaded.
        groups = (list(own) for _, own in itertools.groupby(mine, lambda cell: cell.subject))
        finished = (row for own in groups for row in cells.run_subject(own, folder, progress, common))
        for number, row in enumerate(finished, 1):
            yield row
            if progress is True:
                print(f"[{number}/{len(mine)}] {listing.describe(row)}", file=sys.stderr, flush=True)

    with hosts.in_step():
        folder = folders.as_folder(out_dir)
        planned = cells.plan(distinct(subjects), attacks, budget, seeds, read_bounds(bounds))
        Rule.read(goal, reject_class, targets is not None)
        if batch_size is not None:
            checked_count(batch_size, "The batch size")
        enter(cell.row(PENDING) for cell in planned)
        if len(set(hosts.gather_json(digest_of(list(rows))))) > 1:
            raise InputError(
                "The hosts have different lists of cells. Give each the same flags, and the same files "
                "for any checkpoint pattern."
            )
    sharing.run_and_share(run(sharing.deal(planned, hosts.index, hosts.count)), enter, hosts)
    return list(rows.values())
