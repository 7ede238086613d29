"""A run's charts. matplotlib draws each once, for the page and for a paper alike."""

import contextlib
import io
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from a3jax.analyses.accuracy import by_class
from a3jax.core.errors import InputError
from a3jax.evaluation.reports.printing import confidence_interval, format_eps, is_counted
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output import figures, tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import curves, data_sets, runs, styles
from a3jax.publish.curves import Curve

Size = tuple[float, float]  # in inches

EPS, PASSES, CLASSES = "accuracy_vs_eps", "accuracy_vs_passes", "accuracy_by_class"
# Up to the first, classes get upright bars. Up to the second, they get a line each.
_MOST_COLUMNS, _MOST_ROWS = 10, 30
_MOST_BANDS, _PROFILE_STEPS = 4, 50

# The keys are CSS variables. On a page they replace these colours, so that a dark page has dark charts.
_COLOURS = {"accent": "#1f5fbf", "pale": "#b9d0f2", "ink": "#1b2330", "faint": "#5b6678", "rule": "#e1e5eb"}
# After the accent, Okabe and Ito's colours, which stay distinct for readers with colour blindness.
_SERIES = (_COLOURS["accent"], "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", _COLOURS["faint"])
_MARKERS, _DASHES = "os^Dv", ("-", "--", ":", "-.")
_SPARSE_AXES = {
    "L0": r"Pixels that may change ($\ell_0$)",
    "L0-entries": r"Entries that may change ($\ell_0$)",
    "patch": "Side of the patch, in pixels",
}
_ROBUST = "Robust accuracy (%)"
_LINE_HEIGHT = 0.15  # in inches
_CHARACTERS_PER_INCH, _KEY_WIDTH = 14, 7  # in a legend, where the key before a name takes some characters
_COLUMN = (3.3, 2.3)  # one column of a two-column paper
_ON_PAGE = (4.6, 2.8)
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": _COLOURS["rule"],
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["ink"]),
    "axes.edgecolor": _COLOURS["faint"],
    "savefig.transparent": True,
    "pdf.fonttype": 42,  # publishers refuse matplotlib's usual Type 3 fonts
    "svg.hashsalt": "a3jax",  # with no dates either, one run always gives the same files
}
_METADATA = {"pdf": {"CreationDate": None}, "svg": dict.fromkeys(("Date", "Creator", "Format", "Type"))}


def write_charts(
    run: runs.RunOrFolder | Sequence[runs.RunOrFolder],
    out: StrPath,
    *,
    class_names: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
) -> list[Folder]:
    """Saves each of a finished run's charts as a PDF and as an SVG file, and returns their paths.

    Args:
        run: A report, or the folder of one. With a sweep, or a list of runs and sweeps, there is one chart
            for each norm, which has a curve of accuracy against the radius for each model and attack.
        out: The folder for the files. Those of the same names are replaced.
        class_names: One for each of the model's classes.
        names: What to call each item of a list.
    """
    if as_folder(out).suffix.lower().removeprefix(".") in (*_METADATA, "png"):
        raise InputError(
            f"Name a folder for the charts, not the file {out}. Each is saved as PDF and as SVG."
        )
    paths = []
    with _style():
        if (together := several(run)) is not None:
            drawn = draw_together(curves.of_runs(together, names))
        else:
            report = runs.open_finished(cast(runs.RunOrFolder, run))[0]
            drawn = draw(report, data_sets.class_names(report, class_names))
        for name, kind in itertools.product(drawn, _METADATA):
            paths.append(as_folder(out) / f"{name}.{kind}")
            tables.write_bytes(paths[-1], _saved(drawn[name], kind))
    return paths


def several(run: runs.RunOrFolder | Sequence[runs.RunOrFolder]) -> Sequence[runs.RunOrFolder] | None:
    """The runs and sweeps to draw together, or None for a single run."""
    if isinstance(run, Sequence) and not isinstance(run, str):
        return run
    return [run] if runs.sweep_listing(run) else None


def inline(drawing: Callable[[Size], dict[str, Any]]) -> dict[str, str]:
    """Calls `drawing` at a page's size, and returns each figure as an SVG element with escaped text."""
    with _style({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        files = {name: _saved(figure, "svg") for name, figure in drawing(_ON_PAGE).items()}
    elements = {name: file[file.index(b"<svg") :].decode() for name, file in files.items()}
    for variable, colour in _COLOURS.items():
        painted = re.compile(rf"(?<=fill: ){colour}|(?<=stroke: ){colour}")
        elements = {name: painted.sub(f"var(--{variable})", svg) for name, svg in elements.items()}
    return elements


def draw(report: Report, class_names: list[str], size: Size = _COLUMN) -> dict[str, Any]:
    """Draws the charts that apply to this run, and returns their matplotlib figures by name."""
    drawn, minimal = {}, isinstance(report, Distances)
    if (minimal or len(report.radii) > 1) and not report.partial:
        drawn[EPS] = _against_eps(size, [Curve("", [report])])
    if not minimal:
        drawn[PASSES] = _against_passes(size, report)
        drawn[CLASSES] = _by_class(size, report, class_names)
    return drawn


def draw_together(by_norm: dict[str, list[Curve]], size: Size = _COLUMN) -> dict[str, Any]:
    """Draws all the curves of each norm in one figure, and returns the figures by file name."""
    drawn, width = {}, int(_CHARACTERS_PER_INCH * size[0])
    suffixes = runs.told_apart({norm: re.sub(r"[^A-Za-z0-9-]", "_", norm) for norm in by_norm})
    for norm, own in by_norm.items():
        labels = [textwrap.fill(curve.name, width) for curve in own]
        columns = max(min(width // (max(map(len, labels)) + _KEY_WIDTH), len(own)), 1)
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        named = [curve._replace(name=label) for curve, label in zip(own, labels, strict=True)]
        figure = _against_eps((size[0], size[1] + _LINE_HEIGHT * lines), named)
        drawn[EPS if len(by_norm) == 1 else f"{EPS}_{suffixes[norm]}"] = figures.with_legend(figure, columns)
    return drawn


def _against_eps(size: Size, shown: list[Curve]) -> Any:
    axes, norm = figures.new_figure(*size).add_subplot(ylabel=_ROBUST), shown[0].reports[0].norm
    attacked = [eps for curve in shown if not curve.is_minimal for eps in curve.points[0].tolist() if eps]
    in_levels = bool(attacked) and all(format_eps(eps).endswith("/255") for eps in attacked)
    looks = zip(itertools.cycle(itertools.product(_DASHES, _SERIES)), itertools.cycle(_MARKERS))
    for curve, ((dashes, colour), marker) in zip(shown, looks, strict=False):
        radii, accuracy = curve.points
        radii = 255 * radii if in_levels else radii
        step = "post" if curve.is_minimal else None
        if len(shown) <= _MOST_BANDS:
            low, high = 100 * np.array([confidence_interval(a, curve.reports[0].n) for a in accuracy]).T
            axes.fill_between(radii, low, high, step=step, color=colour, alpha=0.18, linewidth=0)
        look = {"drawstyle": "steps-post"} if step else {"marker": marker, "clip_on": False}
        axes.plot(radii, 100 * accuracy, color=colour, ls=dashes, label=figures.plain(curve.name), **look)
    if in_levels or is_counted(norm):
        axes.locator_params("x", integer=True, steps=[1, 2, 4, 8, 10] if in_levels else [1, 2, 5, 10])
    name = styles.TEX_NORMS.get(norm) or figures.plain(tables.one_line(norm))
    radius = rf"Radius $\epsilon$ ({name}{', in units of 1/255' if in_levels else ''})"
    axes.set(xlabel=_SPARSE_AXES.get(norm, radius), xlim=(0, None), ylim=(0, 100))
    return axes.figure


def _against_passes(size: Size, report: Report) -> Any:
    """Draws accuracy against passes, with points at the start, at each fall of images, and at the end."""
    total = max(report.forward_passes + report.backward_passes, 1)
    fell_at = (report.broken_at_forward + report.broken_at_backward)[report.status == "broken"]
    passes, fallen = np.unique(fell_at.clip(1, total), return_counts=True)
    passes = np.array([min([*passes, total]) / 2, *passes, total]) / report.n
    accuracy = 100 * (report.clean_count - np.cumsum([0, *fallen, 0])) / report.n
    clean, margin = accuracy[0], max(0.06 * np.ptp(accuracy), 0.5)
    axes = figures.new_figure(*size).add_subplot(ylabel=_ROBUST)
    axes.axhline(clean, color=_COLOURS["faint"], linestyle="--", linewidth=0.8, label="Clean accuracy")
    axes.step(passes, accuracy, "o-", where="post", markevery=[-1], color=_COLOURS["accent"])
    axes.set(xscale="log", xlabel="Forward and backward passes per image")
    axes.set(xlim=10.0 ** np.array([np.floor(np.log10(passes[0])), np.ceil(np.log10(1.1 * passes[-1]))]))
    axes.set(ylim=(accuracy[-1] - margin, clean + margin))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.minorticks_off()
    return figures.with_legend(axes.figure)


def _by_class(size: Size, report: Report, class_names: list[str]) -> Any:
    """Draws each class's accuracy. Beyond 10 classes they are sorted, and beyond 50 neighbours are pooled."""
    axes, scores = figures.new_figure(*size).add_subplot(ylabel="Accuracy (%)"), by_class(report)
    count, eps = len(scores.classes), format_eps(report.eps, report.norm)
    order = np.argsort(scores.robust_accuracy, kind="stable") if count > _MOST_COLUMNS else np.arange(count)
    pools = np.array_split(order, min(count, _PROFILE_STEPS))
    for accuracy, look in (
        (scores.clean_accuracy, {"color": _COLOURS["pale"], "label": "Clean"}),
        (scores.robust_accuracy, {"color": _COLOURS["accent"], "label": rf"Robust at $\epsilon$ = {eps}"}),
    ):
        heights = [(100 * accuracy[pool]).mean() for pool in pools]
        if count <= _MOST_ROWS:
            (axes.bar if count <= _MOST_COLUMNS else axes.barh)(range(count), heights, 0.72, **look)
        else:
            edges = np.cumsum([0, *map(len, pools)])
            axes.fill_between(edges, [*heights, heights[-1]], step="post", linewidth=0, **look)

    longest = 12 if count <= _MOST_COLUMNS else 20
    names = [class_names[label] for label in scores.classes[order]]
    names = [figures.plain(name if len(name) <= longest else f"{name[: longest - 1]}…") for name in names]
    if count <= _MOST_COLUMNS:
        crowded = max(map(len, names)) * count > 40
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(range(count), names, **slant)
        axes.set(xlabel="Class", ylim=(0, 100))
    elif count <= _MOST_ROWS:
        axes.figure.set_figheight(0.8 + 0.9 * _LINE_HEIGHT * count)
        axes.set_yticks(range(count), names)
        axes.set(xlabel=axes.get_ylabel(), ylabel="Class", xlim=(0, 100), ylim=(count - 0.4, -0.6))
        axes.grid(axis="x")
        axes.grid(False, axis="y")
    else:
        pooled = f"\n(each step is the mean of about {len(pools[0])})" if len(pools[0]) > 1 else ""
        title = f"{count:,} classes, from the least robust to the most{pooled}"
        axes.set(xlabel=title, xlim=(0, count), ylim=(0, 100))
    return figures.with_legend(axes.figure)


def _style(extra: dict[str, Any] | None = None) -> contextlib.AbstractContextManager[None]:
    """A context in which matplotlib uses our style, whatever the user's own settings are."""
    import matplotlib.style  # only here, since it is slow to import

    return matplotlib.style.context(["default", _STYLE, extra or {}])


def _saved(figure: Any, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_METADATA[kind])
    return file.getvalue()
