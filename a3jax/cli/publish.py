"""The commands that turn saved runs into pages, tables and sentences."""

import sys

from absl import flags

from a3jax import publish
from a3jax.cli import commands, options
from a3jax.cli.command import Values, command, integer, switch, text
from a3jax.core.errors import InputError
from a3jax.data.lists import read_classes
from a3jax.evaluation.reports.storage import load_report
from a3jax.output import tables
from a3jax.publish import charts, leaderboard, runs

_NAMES = (flags.DEFINE_multi_string, None, "What to call the model of each DIR, in order")


@command(
    "report DIR...",
    out=text("The .html file to write. By default report.html, in DIR if there is one."),
    name=_NAMES,
    charts=text("A folder to save each chart in, as PDF and as SVG."),
    classes=text("A file of class names in the model's order, one to a line."),
    examples=integer("How many broken images to show. With 0, no image is in the page.", 12),
)
def report(values: Values, *folders: str) -> None:
    """Write a run's page, table rows and methods, or several runs' curves."""
    runs.name_each(folders, values.name)  # refuses the wrong number of names
    given = folders[0] if len(folders) == 1 else folders
    is_one = len(folders) == 1 and charts.several(folders[0]) is None
    classes = None if values.classes is None else list(read_classes(values.classes))
    name = values.name[0] if values.name else None
    naming = {"names": values.name, "class_names": classes}
    if values.charts:
        for chart in publish.write_charts(given, values.charts, **naming):
            print(f"Wrote {chart}", file=sys.stderr)
    page = publish.write_report(given, values.out, name=name, examples=values.examples, **naming)
    print(f"Wrote {page}", file=sys.stderr)
    if is_one:
        print(publish.paper_text(folders[0], name))


@command(
    "table DIR...",
    out=text("A .tex, .md or .csv file. By default Markdown is printed."),
    name=_NAMES,
    eps=text("Only these radii, as in 4/255,8/255, or one for each norm, as in Linf:8/255,L2:0.5."),
    over_norms=switch("Add each image's worst case over the norms."),
    by_norm=switch("One row for each model, with each norm and their union."),
    spread=text(
        "interval, seeds or none. By default seeds if a figure has several, and else interval.", "auto"
    ),
)
def table(values: Values, *folders: str) -> None:
    """Set out runs or sweeps as one table of models and attacks."""
    by_norm = options.parse_norms(values.eps)
    if any(len(radii) > 1 for radii in by_norm.values()):
        raise InputError(f"--eps={values.eps} must give each norm one radius, as in Linf:8/255,L2:0.5.")
    eps = {norm: radius for norm, (radius,) in by_norm.items()} or options.parse_radii(values.eps)
    layout = {name: values[name].value for name in ("over_norms", "by_norm", "spread")}
    result = publish.table(folders, values.out, names=values.name, eps=eps, **layout)
    if values.out is None:
        print(result)
    else:
        print(*result.notes, f"Wrote {values.out}", sep="\n", file=sys.stderr)


@command(
    "witnesses DIR",
    out=text("A new or empty folder. By default DIR/witnesses."),
    **options.MODEL,
    goal=commands.SAVED_GOAL,
)
def witnesses(values: Values, folder: str) -> None:
    """Save a run's adversarial images as 8-bit PNG files, each verified again."""
    saved = load_report(place := runs.folder_of(folder))
    goal, model = commands.saved_goal(saved, values, folder), commands.saved_model(saved, values, folder)
    print(publish.write_witnesses(saved, model, values.out or place / "witnesses", goal=goal))


@command("compare DIR DIR", name=_NAMES)
def compare(values: Values, first: str, second: str) -> None:
    """Compare two runs on the same images."""
    print(publish.compare(first, second, names=values.name))


@command(
    "leaderboard [DIR...]",
    out=text(f"An .html or .csv file. By default {leaderboard.PAGE}.", leaderboard.PAGE),
    name=_NAMES,
    dataset=text("The data set of the runs that don't say, such as cifar100."),
    title=text("The page's heading.", leaderboard.TITLE),
)
def rank(values: Values, *folders: str) -> None:
    """Write a page that ranks your runs among the published entries."""
    boards = publish.write_leaderboard(
        folders, values.out, names=values.name, dataset=values.dataset, title=values.title
    )
    own = [
        {
            "Model": f"{row.name} (flagged)" if row.flags else row.name,
            "Table": board.title,
            "Best known": None if row.best_known is None else f"{row.best_known:.2%}",
            "Rank": f"{row.rank} of {board.ranked}" if row.rank else f"none: {'; '.join(row.departures)}",
        }
        for board in boards
        for row in board.rows
        if row.own
    ]
    if own:
        print(tables.markdown(own))
    print(f"Wrote {values.out}", file=sys.stderr)
