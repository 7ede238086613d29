"""What the matplotlib pictures of the reports, the experiments and the analyses share."""

from typing import Any

_UNNAMED = ("_child", "_container", "_nolegend_")


def new_figure(width: float = 6, height: float = 4) -> Any:
    from matplotlib.figure import Figure  # only here, since it is slow to import

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def with_legend(figure: Any, columns: int = 3) -> Any:
    # The names are collected and set by hand, as matplotlib drops one that starts with an underscore.
    artists = (a for axes in figure.axes for a in (*axes.lines, *axes.collections, *axes.containers))
    named = {a.get_label(): a for a in artists if not a.get_label().startswith(_UNNAMED)}
    if named:
        blanks = [" "] * len(named)
        legend = figure.legend(
            named.values(), blanks, loc="outside upper center", ncols=columns, frameon=False
        )
        for text, name in zip(legend.get_texts(), named, strict=True):
            text.set_text(name)
    return figure


def plain(name: str) -> str:
    """matplotlib reads what stands between dollar signs as TeX."""
    return name.replace("$", r"\$")
