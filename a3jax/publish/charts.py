"""A run's charts. matplotlib draws each once, for the page and for a paper alike."""

import contextlib
import io
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report, confidence_interval, format_eps, is_counted
from a3jax.output import figures, tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import curves, data_sets, runs, scores, styles
from a3jax.publish.curves import Curve
from a3jax.publish.table_inputs import is_sweep
from a3jax.publish.table_rows import told_apart

EPS, PASSES, CLASSES = "accuracy_vs_eps", "accuracy_vs_passes", "accuracy_by_class"
# Up to the first, classes get upright bars. Up to the second, they get a line each.
_MOST_COLUMNS, _MOST_ROWS = 10, 30
_MOST_BANDS, _PROFILE_STEPS = 4, 50

# By the names of the page's CSS variables, which take their place there so that a dark page has dark charts.
_COLOURS = {"accent": "#1f5fbf", "pale": "#b9d0f2", "ink": "#1b2330", "faint": "#5b6678", "rule": "#e1e5eb"}
# After the accent, Okabe and Ito's colours, which stay distinct for readers with colour blindness.
_SERIES = (_COLOURS["accent"], "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", _COLOURS["faint"])
_MARKERS, _DASHES = "os^Dv", ("-", "--", ":", "-.")
_SPARSE_AXES = {
    "L0": r"Pixels that may change ($\ell_0$)",
    "L0-entries": r"Entries that may change ($\ell_0$)",
    "patch": "Side of the patch, in pixels",
}
_LINE_HEIGHT = 0.15  # in inches
_COLUMN = (3.3, 2.3)  # in inches: one column of a two-column paper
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
        for name, figure in drawn.items():
            for kind in _METADATA:
                paths.append(as_folder(out) / f"{name}.{kind}")
                tables.write_bytes(paths[-1], _saved(figure, kind))
    return paths


def several(run: runs.RunOrFolder | Sequence[runs.RunOrFolder]) -> Sequence[runs.RunOrFolder] | None:
    """The runs and sweeps to draw together, or None for a single run."""
    if isinstance(run, Sequence) and not isinstance(run, str):
        return run
    return [run] if is_sweep(run) else None


def inline(drawing: Callable[[tuple[float, float]], dict[str, Any]]) -> dict[str, str]:
    """What is drawn at a page's size, as SVG elements in which matplotlib has escaped all text."""
    with _style({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        files = {name: _saved(figure, "svg") for name, figure in drawing(_ON_PAGE).items()}
    elements = {name: file[file.index(b"<svg") :].decode() for name, file in files.items()}
    for variable, colour in _COLOURS.items():
        painted = re.compile(rf"(?<=fill: ){colour}|(?<=stroke: ){colour}")
        elements = {name: painted.sub(f"var(--{variable})", svg) for name, svg in elements.items()}
    return elements


def draw(report: Report, class_names: list[str], size: tuple[float, float] = _COLUMN) -> dict[str, Any]:
    """The matplotlib figures that this run has, by name."""
    drawn = {}

    def axes(name: str, y_label: str = "Robust accuracy (%)") -> Any:
        drawn[name] = figures.new_figure(*size)
        return drawn[name].add_subplot(ylabel=y_label)

    minimal = isinstance(report, Distances)
    if (minimal or len(report.radii) > 1) and not report.partial:
        _against_eps(axes(EPS), [Curve("", [report])])
    if not minimal:
        _against_passes(axes(PASSES), report)
        classes = scores.class_scores(report, class_names)
        _by_class(axes(CLASSES, "Accuracy (%)"), classes, format_eps(report.eps, report.norm))
    return drawn


def draw_together(by_norm: dict[str, list[Curve]], size: tuple[float, float] = _COLUMN) -> dict[str, Any]:
    """A figure for each norm, by a name that suits a file."""
    drawn = {}
    suffixes = told_apart({norm: re.sub(r"[^A-Za-z0-9-]", "_", norm) for norm in by_norm})
    for norm, own in by_norm.items():
        labels = [textwrap.fill(curve.name, int(14 * size[0])) for curve in own]
        columns = max(min(int(14 * size[0]) // (max(map(len, labels)) + 7), len(own)), 1)
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        figure = figures.new_figure(size[0], size[1] + _LINE_HEIGHT * lines)
        named = [curve._replace(name=label) for curve, label in zip(own, labels, strict=True)]
        _against_eps(figure.add_subplot(ylabel="Robust accuracy (%)"), named)
        drawn[EPS if len(by_norm) == 1 else f"{EPS}_{suffixes[norm]}"] = figures.with_legend(figure, columns)
    return drawn


def _against_eps(axes: Any, shown: list[Curve]) -> None:
    norm = shown[0].reports[0].norm
    attacked = [eps for curve in shown if not curve.is_minimal for eps in curve.points[0].tolist() if eps]
    in_levels = bool(attacked) and all(format_eps(eps).endswith("/255") for eps in attacked)
    for number, (curve, marker) in enumerate(zip(shown, itertools.cycle(_MARKERS), strict=False)):
        radii, accuracy = curve.points
        radii = radii * (255 if in_levels else 1)
        round_, place = divmod(number, len(_SERIES))
        colour, step = _SERIES[place], "post" if curve.is_minimal else None
        if len(shown) <= _MOST_BANDS:
            low, high = 100 * np.array([confidence_interval(a, curve.reports[0].n) for a in accuracy]).T
            axes.fill_between(radii, low, high, step=step, color=colour, alpha=0.18, linewidth=0)
        look = (
            {"drawstyle": "steps-post"} if step else {"marker": marker, "markersize": 3.5, "clip_on": False}
        )
        dashes = _DASHES[round_ % len(_DASHES)]
        axes.plot(radii, 100 * accuracy, color=colour, ls=dashes, label=figures.plain(curve.name), **look)
    if in_levels or is_counted(norm):
        axes.locator_params("x", integer=True, steps=[1, 2, 4, 8, 10] if in_levels else [1, 2, 5, 10])
    name = styles.TEX_NORMS.get(norm) or figures.plain(tables.one_line(norm))
    unit = ", in units of 1/255" if in_levels else ""
    axes.set(
        xlabel=_SPARSE_AXES.get(norm, rf"Radius $\epsilon$ ({name}{unit})"), xlim=(0, None), ylim=(0, 100)
    )


def _against_passes(axes: Any, report: Report) -> None:
    passes, accuracy = scores.accuracy_against_passes(report)
    clean = 100 * report.clean_count / report.n
    passes, accuracy = np.append(passes[0] / 2, passes), np.append(clean, 100 * accuracy)
    axes.axhline(clean, color=_COLOURS["faint"], linestyle="--", linewidth=0.8, label="Clean accuracy")
    axes.step(passes, accuracy, "o-", where="post", markevery=[-1], markersize=3.5, color=_COLOURS["accent"])
    axes.set(xscale="log", xlabel="Forward and backward passes per image")
    axes.set(xlim=10.0 ** np.array([np.floor(np.log10(passes[0])), np.ceil(np.log10(1.1 * passes[-1]))]))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.minorticks_off()
    margin = max(0.06 * (clean - accuracy[-1]), 0.5)
    axes.set_ylim(accuracy[-1] - margin, clean + margin)
    figures.with_legend(axes.figure)


def _by_class(axes: Any, classes: list[scores.ClassScore], eps: str) -> None:
    """Beyond ten classes, they are sorted. Where there are too many to name, neighbours are pooled."""
    series = [("clean", "Clean", "pale"), ("robust", rf"Robust at $\epsilon$ = {eps}", "accent")]
    if len(classes) > _MOST_COLUMNS:
        classes = sorted(classes, key=lambda score: score.robust)
    pools = np.array_split(np.arange(len(classes)), min(len(classes), _PROFILE_STEPS))
    for field, label, colour in series:
        look = {"color": _COLOURS[colour], "label": label}
        shares = 100 * np.array([getattr(score, field) for score in classes])
        if len(classes) <= _MOST_ROWS:
            bars = axes.bar if len(classes) <= _MOST_COLUMNS else axes.barh
            bars(np.arange(len(classes)), shares, 0.72, **look)
        else:
            edges, tops = [0, *(pool[-1] + 1 for pool in pools)], [shares[pool].mean() for pool in pools]
            axes.fill_between(edges, [*tops, tops[-1]], step="post", linewidth=0, **look)

    if len(classes) <= _MOST_COLUMNS:
        names = _shortened(classes, 12)
        crowded = max(map(len, names)) * len(names) > 40
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(range(len(classes)), names, **slant)
        axes.set(xlabel="Class", ylim=(0, 100))
    elif len(classes) <= _MOST_ROWS:
        axes.figure.set_figheight(0.8 + 0.9 * _LINE_HEIGHT * len(classes))
        axes.set_yticks(range(len(classes)), _shortened(classes, 20))
        axes.set(xlabel=axes.get_ylabel(), ylabel="Class", xlim=(0, 100), ylim=(len(classes) - 0.4, -0.6))
        axes.grid(axis="x")
        axes.grid(False, axis="y")
    else:
        pooled = f"\n(each step is the mean of about {len(pools[0])})" if len(pools[0]) > 1 else ""
        title = f"{len(classes):,} classes, from the least robust to the most{pooled}"
        axes.set(xlabel=title, xlim=(0, len(classes)), ylim=(0, 100))
    figures.with_legend(axes.figure)


def _shortened(classes: list[scores.ClassScore], most: int) -> list[str]:
    names = (score.name if len(score.name) <= most else f"{score.name[: most - 1]}…" for score in classes)
    return list(map(figures.plain, names))


@contextlib.contextmanager
def _style(extra: dict[str, Any] | None = None) -> Iterator[None]:
    """Whatever the user's own settings are, and without changing them."""
    import matplotlib.style  # only here, since it is slow to import

    with matplotlib.style.context(["default", _STYLE, extra or {}]):
        yield


def _saved(figure: Any, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_METADATA[kind])
    return file.getvalue()
