"""`a3jax sweep`: many evaluations into one CSV file."""

from collections.abc import Sequence

from absl import flags

from a3jax import sweep
from a3jax.cli import conditions, options, subjects
from a3jax.cli.command import Values, command, text
from a3jax.cli.process import POD_FLAGS
from a3jax.core.errors import InputError
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.reports.printing import format_eps
from a3jax.output import folders, tables


def parse_seeds(texts: Sequence[str]) -> list[int]:
    try:
        return list(map(int, texts))
    except ValueError as error:
        raise InputError(f"--seeds={','.join(texts)} must list whole numbers, as in 0,1,2.") from error


@command(
    "sweep",
    **subjects.FLAGS,
    **options.shared("budget", "batch_size", "progress", "trust_labels"),
    **{name: conditions.FLAGS[name] for name in ("bounds", "mask", "targets", "goal", "reject_class")},
    attack=text("Attacks by name, with commas between. Each runs alone."),
    seeds=(flags.DEFINE_list, ["0"], "One run for each, as in 0,1,2."),
    out=text(f"A folder or a URL, for {sweep.TABLE} and each cell's report."),
    **POD_FLAGS,
)
def run(values: Values) -> None:
    """Evaluate models × attacks × norms × radii into one CSV file."""
    if not values.out or values.out.lower().endswith(".csv"):
        raise InputError(f"--out must name a folder, which gets {sweep.TABLE} and each cell's report.")
    given, whole_output = conditions.read(values)
    rows = sweep.sweep(
        subjects.from_flags(values, whole_output=whole_output),
        values.attack,
        out_dir=values.out,
        seeds=parse_seeds(values.seeds),
        budget=options.parse_budget(values.budget),
        batch_size=values.batch_size,
        progress=values.progress,
        trust_labels=values.trust_labels,
        **given,
    )
    if not Hosts().leads:
        return
    if done := [_summary(row) for row in rows if row["status"] == sweep.DONE]:
        print(tables.markdown(done))
    print(f"Saved {folders.as_folder(values.out) / sweep.TABLE}")
    if missing := [sweep.describe(row) for row in rows if row["status"] != sweep.DONE]:
        heading = f"{len(missing)} of {len(rows)} cells failed. The same command tries just these again:"
        raise InputError("\n  ".join([heading, *missing]))


def _summary(row: sweep.Row) -> sweep.Row:
    return {
        **{name: row[name] for name in ("model", "attack", "norm")},
        "eps": format_eps(row["eps"], row["norm"]),
        **{name: row[name] for name in ("seed", "n")},
        "clean": f"{row['clean_accuracy']:.2%}",
        "robust": f"{row['robust_accuracy']:.2%}" + (" (cut short)" if row["cut_short"] else ""),
        "findings": row["findings"],
    }
