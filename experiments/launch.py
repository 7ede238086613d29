"""Starts an experiment, which then reads flag files, joins a pod and fails as `a3jax` does."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from absl import app, flags, logging

import a3jax
from a3jax.cli import options, process
from a3jax.output import tables
from experiments import reference

Row = dict[str, Any]


def run(main: Callable[[], None]) -> None:
    options.define(process.POD_FLAGS, flags.FLAGS)

    def parse(argv: list[str]) -> list[str]:
        if others := options.parse(flags.FLAGS, argv[1:]):
            raise a3jax.InputError(f"{others[0]!r} is not a flag. --helpfull lists them.")
        return argv[:1]

    def start(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)  # absl would show JAX's notes on absent backends
        process.cache_compilations()
        process.join_pod(flags.FLAGS)
        with process.hosts_in_step():
            main()

    sys.exit(process.exit_status(lambda: app.run(start, flags_parser=parse)))


def tabulate(measure: Callable[[], Iterable[Row]]) -> None:
    """Prints the rows as Markdown while they are measured. A row with other columns starts a new table."""
    folder = flags.DEFINE_string("reference_dir", reference.default_folder(), "The reference folder.")
    out = flags.DEFINE_string("out", None, "A CSV file for the rows.")

    def main() -> None:
        os.environ[reference.VARIABLE] = folder.value
        rows: list[Row] = []
        for row in measure():
            if not rows or row.keys() != rows[-1].keys():
                print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
            cells = (f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row.values())
            print(f"| {' | '.join(cells)} |", flush=True)
            rows.append(row)
            if out.value:
                tables.write_csv(out.value, rows)

    run(main)
