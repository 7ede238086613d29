"""What the matplotlib pictures of the reports, the experiments and the analyses share."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_UNNAMED = ("_child", "_container", "_nolegend_")
_PANELS_ACROSS = 4


def new_figure(width: float = 6, height: float = 4) -> Any:
    from matplotlib.figure import Figure  # only here, since it is slow to import

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def panels(results: Mapping[str, T], least_width: float = 5) -> tuple[Any, list[tuple[Any, T]]]:
    """Makes a figure with a titled panel for each result. Returns it, and each panel's axes and result."""
    down = max(math.ceil(len(results) / _PANELS_ACROSS), 1)
    across = math.ceil(len(results) / down)
    figure = new_figure(max(3.4 * across, least_width), 0.4 + 3.2 * down)
    for place, name in enumerate(results, 1):
        figure.add_subplot(down, across, place).set_title(plain(name), fontsize="medium")
    return figure, list(zip(figure.axes, results.values(), strict=True))


def with_legend(figure: Any, columns: int = 3) -> Any:
    # The names are collected and set by hand, as matplotlib drops one that starts with an underscore.
    artists = (a for axes in figure.axes for a in (*axes.lines, *axes.collections, *axes.containers))
    named = {a.get_label(): a for a in artists if not a.get_label().startswith(_UNNAMED)}
    if named:
        blanks, place = [" "] * len(named), "outside upper center"
        legend = figure.legend(named.values(), blanks, loc=place, ncols=columns, frameon=False)
        for text, name in zip(legend.get_texts(), named, strict=True):
            text.set_text(name)
    return figure


def plain(name: str) -> str:
    """Escapes dollar signs, between which matplotlib would read TeX."""
    return name.replace("$", r"\$")
