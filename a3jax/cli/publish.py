"""The commands that turn saved runs into pages, tables and sentences."""

import sys

from absl import flags

from a3jax import publish
from a3jax.cli import commands, options
from a3jax.cli.command import Command
from a3jax.core.errors import InputError
from a3jax.data.classes import read_classes
from a3jax.evaluation.reports.storage import load_report
from a3jax.output import tables
from a3jax.publish import charts, leaderboard, runs


def report(values: flags.FlagValues, *folders: str) -> None:
    runs.name_each(folders, values.name)
    given, is_one = (
        (folders[0], charts.several(folders[0]) is None) if len(folders) == 1 else (folders, False)
    )
    classes = None if values.classes is None else list(read_classes(values.classes))
    name, naming = values.name and values.name[0], {"names": values.name, "class_names": classes}
    if values.charts:
        for chart in publish.write_charts(given, values.charts, **naming):
            print(f"Wrote {chart}", file=sys.stderr)
    page = publish.write_report(given, values.out, name=name, examples=values.examples, **naming)
    print(f"Wrote {page}", file=sys.stderr)
    if is_one:
        print(publish.paper_text(folders[0], name))


def table(values: flags.FlagValues, *folders: str) -> None:
    result = publish.table(
        folders,
        values.out,
        names=values.name,
        eps=_radii(values.eps),
        over_norms=values.over_norms,
        by_norm=values.by_norm,
        spread=values.spread,
    )
    if values.out is None:
        print(result)
    else:
        print(*result.notes, f"Wrote {values.out}", sep="\n", file=sys.stderr)


def _radii(text: str | None) -> list[float] | dict[str, float] | None:
    """Radii with commas between, or one for each norm, as in Linf:8/255,L2:0.5."""
    if not (by_norm := options.parse_norms(text)):
        return options.parse_radii(text)
    if any(len(radii) > 1 for radii in by_norm.values()):
        raise InputError(f"--eps={text} must give each norm one radius, as in Linf:8/255,L2:0.5.")
    return {norm: eps for norm, (eps,) in by_norm.items()}


def witnesses(values: flags.FlagValues, folder: str) -> None:
    saved = load_report(place := runs.folder_of(folder))
    goal, model = commands.saved_goal(saved, values, folder), commands.saved_model(saved, values, folder)
    print(publish.write_witnesses(saved, model, values.out or place / "witnesses", goal=goal))


def compare(values: flags.FlagValues, first: str, second: str) -> None:
    print(publish.compare(first, second, names=values.name))


def rank(values: flags.FlagValues, *folders: str) -> None:
    boards = publish.write_leaderboard(
        folders, values.out, names=values.name, dataset=values.dataset, title=values.title
    )
    own = [
        {
            "Model": row.name + " (flagged)" * bool(row.flags),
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


_NAMES = (flags.DEFINE_multi_string, None, "What to call the model of each DIR, in order")
COMMANDS = {
    "report": Command(
        report,
        "Write a run's page, table rows and methods, or several runs' curves.",
        {
            "out": (
                flags.DEFINE_string,
                None,
                "The .html file to write. By default report.html, in DIR if there is one.",
            ),
            "name": _NAMES,
            "charts": (flags.DEFINE_string, None, "A folder to save each chart in, as PDF and as SVG."),
            "classes": (
                flags.DEFINE_string,
                None,
                "A file of class names in the model's order, one to a line.",
            ),
            "examples": (
                flags.DEFINE_integer,
                12,
                "How many broken images to show. With 0, no image is in the page.",
            ),
        },
        ("DIR...",),
    ),
    "table": Command(
        table,
        "Set out runs or sweeps as one table of models and attacks.",
        {
            "out": (flags.DEFINE_string, None, "A .tex, .md or .csv file. By default Markdown is printed."),
            "name": _NAMES,
            "eps": (
                flags.DEFINE_string,
                None,
                "Only these radii, as in 4/255,8/255, or one for each norm, as in Linf:8/255,L2:0.5.",
            ),
            "over_norms": (flags.DEFINE_boolean, False, "Add each image's worst case over the norms."),
            "by_norm": (
                flags.DEFINE_boolean,
                False,
                "One row for each model, with each norm and their union.",
            ),
            "spread": (
                flags.DEFINE_string,
                "auto",
                "interval, seeds or none. By default seeds if a figure has several, and else interval.",
            ),
        },
        ("DIR...",),
    ),
    "witnesses": Command(
        witnesses,
        "Save a run's adversarial images as 8-bit PNG files, each verified again.",
        {"out": (flags.DEFINE_string, None, "A new or empty folder. By default DIR/witnesses.")}
        | options.shared(*options.MODEL)
        | commands.SAVED_GOAL,
        ("DIR",),
    ),
    "compare": Command(compare, "Compare two runs on the same images.", {"name": _NAMES}, ("DIR", "DIR")),
    "leaderboard": Command(
        rank,
        "Write a page that ranks your runs among the published entries.",
        {
            "out": (
                flags.DEFINE_string,
                leaderboard.PAGE,
                f"An .html or .csv file. By default {leaderboard.PAGE}.",
            ),
            "name": _NAMES,
            "dataset": (
                flags.DEFINE_string,
                None,
                "The data set of the runs that don't say, such as cifar100.",
            ),
            "title": (flags.DEFINE_string, leaderboard.TITLE, "The page's heading."),
        },
        ("[DIR...]",),
    ),
}
