"""A run's charts. matplotlib draws each once, for the page and for a paper alike."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report, confidence_interval, format_eps
from a3jax.output import figures, tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import data_sets, runs, scores, styles

EPS, PASSES, CLASSES = "accuracy_vs_eps", "accuracy_vs_passes", "accuracy_by_class"
MOST_BARS = 20

# By the names of the page's CSS variables, which take their place there so that a dark page has dark charts.
_COLOURS = {"accent": "#1f5fbf", "pale": "#b9d0f2", "ink": "#1b2330", "faint": "#5b6678", "rule": "#e1e5eb"}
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
    run: runs.RunOrFolder, out: StrPath, *, class_names: Sequence[str] | None = None
) -> list[Folder]:
    """Saves each of a finished run's charts as a PDF and as an SVG file, and returns their paths.

    Args:
        run: A report, or the folder of one.
        out: The folder for the files. Those of the same names are replaced.
        class_names: One for each of the model's classes.
    """
    if as_folder(out).suffix.lower().removeprefix(".") in (*_METADATA, "png"):
        raise InputError(
            f"Name a folder for the charts, not the file {out}. Each is saved as PDF and as SVG."
        )
    report, paths = runs.open_finished(run)[0], []
    names = data_sets.class_names(report, class_names)
    with _style():
        for name, figure in draw(report, names).items():
            for kind in _METADATA:
                paths.append(as_folder(out) / f"{name}.{kind}")
                tables.write_bytes(paths[-1], _saved(figure, kind))
    return paths


def inline(report: Report, class_names: list[str]) -> dict[str, str]:
    """Each chart as an SVG element for the page, in which matplotlib has escaped all text."""
    with _style({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        files = {name: _saved(figure, "svg") for name, figure in draw(report, class_names, _ON_PAGE).items()}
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
        _against_eps(axes(EPS), report)
    if not minimal:
        _against_passes(axes(PASSES), report)
        _by_class(axes(CLASSES, "Accuracy (%)"), scores.class_scores(report, class_names), report.eps)
    return drawn


def _against_eps(axes: Any, report: Report) -> None:
    """Minimal distances give the accuracy at every radius, and a curve only at its own."""
    radii, accuracy = scores.accuracy_against_eps(report)
    low, high = 100 * np.array([confidence_interval(share, report.n) for share in accuracy]).T
    minimal = isinstance(report, Distances)
    in_levels = not minimal and all(format_eps(eps).endswith("/255") for eps in report.radii if eps)
    radii = radii * (255 if in_levels else 1)
    if minimal:
        axes.fill_between(radii, low, high, step="post", color=_COLOURS["pale"], linewidth=0)
        axes.step(radii, 100 * accuracy, where="post", color=_COLOURS["accent"])
    else:
        axes.fill_between(radii, low, high, color=_COLOURS["pale"], linewidth=0)
        axes.plot(radii, 100 * accuracy, "o-", markersize=3.5, color=_COLOURS["accent"], clip_on=False)
    if in_levels:
        axes.locator_params("x", integer=True, steps=[1, 2, 4, 8, 10])
    norm = styles.TEX_NORMS.get(report.norm) or figures.plain(tables.one_line(report.norm))
    unit = ", in units of 1/255" * in_levels
    axes.set(xlabel=rf"Radius $\epsilon$ ({norm}{unit})", xlim=(0, None), ylim=(0, 100))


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


def _by_class(axes: Any, classes: list[scores.ClassScore], eps: float) -> None:
    """Labelled bars for a few classes. For many, a profile from the least robust to the most."""
    labelled = len(classes) <= MOST_BARS
    if not labelled:
        classes = sorted(classes, key=lambda score: (score.robust, score.clean))
    places = np.arange(len(classes))
    labels = {"clean": "Clean", "robust": rf"Robust at $\epsilon$ = {format_eps(eps)}"}
    for series, colour in (("clean", _COLOURS["pale"]), ("robust", _COLOURS["accent"])):
        heights = [100 * getattr(score, series) for score in classes]
        if labelled:
            axes.bar(places, heights, 0.72, color=colour, label=labels[series])
        else:
            edges, tops = np.arange(len(classes) + 1), [*heights, heights[-1]]
            axes.fill_between(edges, tops, step="post", color=colour, linewidth=0, label=labels[series])
    if labelled:
        names = [score.name if len(score.name) <= 12 else f"{score.name[:11]}…" for score in classes]
        crowded = max(map(len, names)) * len(names) > 40
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(places, [figures.plain(name) for name in names], **slant)
        axes.set(xlabel="Class")
    else:
        axes.set(xlabel="Classes, from the least robust to the most", xlim=(0, len(classes)))
    axes.set(ylim=(0, 100))
    figures.with_legend(axes.figure)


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
