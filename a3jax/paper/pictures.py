"""A matplotlib figure for each experiment's rows. Models that failed are left out."""

from collections.abc import Mapping, Sequence
from typing import Any

from a3jax.output.figures import new_figure, panels, plain, with_legend
from a3jax.output.tables import grouped
from a3jax.paper.comparisons import TABLE3_COLUMNS
from a3jax.paper.figures import TOP_SHARES
from a3jax.sweep import Row

_MARKERS = "osD^vP*X"
_FEW_IMAGES = 25


def draw_table1(rows: Sequence[Row]) -> Any:
    attacks = [column for column in rows[0] if f"{column} forward" in rows[0]]
    ours = [attack for attack in attacks if not attack.startswith("published ")]
    return _gaps({row["model"]: row for row in rows}, ours)


def draw_table2(rows: Sequence[Row]) -> Any:
    return _gaps({row["model"]: row for row in rows}, ["r-adi", "odi", "adi"])


def draw_table3(rows: Sequence[Row]) -> Any:
    return _gaps({f"{row['model']}, {row['attack']}": row for row in rows}, TABLE3_COLUMNS)


def draw_figure1(rows: Sequence[Row]) -> Any:
    rows = [row for row in rows if "true" in row]
    figure, axes = _one_line_each([f"{row['model']} ({row['successes']})" for row in rows])
    for name, shift in (("true", -0.19), ("reached", 0.19)):
        means, errors = ([row[column] for row in rows] for column in (name, f"{name} standard error"))
        places = [place + shift for place in range(len(rows))]
        axes.barh(places, means, 0.38, xerr=errors, label=f"At the {name} class")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel="Mean direction of successful restarts, with its standard error")
    axes.set(ylabel="Model (successes)")
    return with_legend(figure, 4)


def draw_figure2(rows: Sequence[Row]) -> Any:
    figure, drawn = _by_model(rows)
    for axes, own in drawn:
        ranked = [row for row in own if row["breakable"]]
        for kind in ("lowest", "median"):
            points = ([row[name] for row in ranked] for name in ("iterations", f"{kind} rank"))
            axes.plot(*points, marker=".", label=f"{kind.title()} breakable image")
        last = max(own[-1]["iterations"], 1)
        for share in TOP_SHARES:
            axes.axhline(share, color="0.4", linestyle=":", label="The paper's bounds")
        axes.set(xlabel="Iterations", xlim=(-last / 50, last))
        axes.set(ylabel="Rank by loss (top %)", yscale="log", ylim=(120, 80 / own[0]["n"]))
        axes.yaxis.set_major_formatter("{x:g}")
    return with_legend(figure, 4)


def draw_figure3(rows: Sequence[Row]) -> Any:
    figure, drawn = _by_model(rows)
    attacks = list(dict.fromkeys(row["attack"] for row in rows if "attack" in row))
    for axes, own in drawn:
        curves = grouped(own, lambda row: row["attack"])
        for attack, curve in curves.items():
            points = ([row[name] for row in curve] for name in ("iterations", "robust"))
            colour = f"C{attacks.index(attack)}"
            axes.step(*points, colour, where="post", marker="o", markevery=[-1], label=plain(attack))
        # The attacks differ in the last few images, which the whole range would hide.
        finals = [curve[-1]["robust"] for curve in curves.values()]
        span = max(max(finals) - min(finals), min(2, 100 * _FEW_IMAGES / own[0]["n"]))
        axes.set(xscale="log", xlim=(5, None), ylim=(min(finals) - span / 6, max(finals) + 2 * span))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")  # they would overlap in a short run
        axes.set(xlabel="Iterations per image", ylabel="Robust accuracy (%)")
    return with_legend(figure, 4)


def _gaps(rows: Mapping[str, Row], columns: Sequence[str]) -> Any:
    """Each accuracy less the lowest of its row. Models differ by far more than attacks do."""
    rows = {label: row for label, row in rows.items() if any(row[column] is not None for column in columns)}
    lowest = [min(row[column] for column in columns if row[column] is not None) for row in rows.values()]
    figure, axes = _one_line_each([f"{label} ({low:.2f}%)" for label, low in zip(rows, lowest, strict=True)])
    for number, column in enumerate(columns):
        shift = 0.6 * ((number + 0.5) / len(columns) - 0.5)
        style = {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)], "linestyle": ""}
        for name, face in ((column, None), (f"published {column}", "none")):
            points = [
                (row[name] - low, place + shift)
                for place, (row, low) in enumerate(zip(rows.values(), lowest, strict=True))
                if row.get(name) is not None
            ]
            if points:
                axes.plot(*zip(*points, strict=True), **style, markerfacecolor=face, label=plain(name))
    axes.set(xlabel="Robust accuracy above our lowest (points)", ylabel="Model (our lowest)")
    axes.grid(axis="x", alpha=0.3)
    return with_legend(figure, 4)


def _one_line_each(labels: Sequence[str]) -> tuple[Any, Any]:
    figure = new_figure(5.5 + 0.08 * max(map(len, labels), default=0), 1.8 + 0.36 * len(labels))
    axes = figure.subplots()
    axes.set_yticks(range(len(labels)), [plain(label) for label in labels])
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    for place in range(1, len(labels), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
    return figure, axes


def _by_model(rows: Sequence[Row]) -> tuple[Any, list[tuple[Any, list[Row]]]]:
    points = (row for row in rows if "iterations" in row)
    return panels(grouped(points, lambda row: f"{row['model']}, n = {row['n']:,}"), least_width=7)
