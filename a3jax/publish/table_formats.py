"""A table of models and attacks, and how it is written in LaTeX, Markdown, CSV and a notebook."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from a3jax import sweep
from a3jax.core.errors import InputError
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath
from a3jax.publish import runs
from a3jax.publish.styles import LATEX, PLAIN, Style
from a3jax.publish.table_rows import Figure
from a3jax.robustbench.entries import percent

HEADINGS = _DATA, _THREAT, _MODEL, _CLEAN, _WORST = "Data", "Threat model", "Model", "Clean", "Worst case"
_UNION = "Union"
_MISSING = "–"
_HEADING_WIDTH, _TITLE_WIDTH = 16, 64  # in characters, beyond which LaTeX gets a new line


class Row(NamedTuple):
    """One model. `attacks` has a figure for each attack that it was run under."""

    model: str
    clean: Figure
    attacks: dict[str, Figure]
    worst_case: Figure | None


class Block(NamedTuple):
    """The rows for one set of images and one threat model. A worst case over norms has several `norms`,
    and a table by norm has none."""

    data: str
    n: int
    norms: tuple[tuple[str, float], ...]  # each with its radius
    conditions: str
    rows: list[Row]

    def balls(self, style: Style) -> str:
        each = [style.threat(norm, [eps]) for norm, eps in self.norms]
        return "".join(each) if len(each) < 2 else f"Union of ({') and ('.join(each)})"

    def threat(self, style: Style) -> str:
        return ", ".join(filter(None, [self.balls(style), style.text(self.with_conditions)]))

    @property
    def with_conditions(self) -> str:
        return f"with {self.conditions}" if self.conditions else ""

    def title(self, style: Style) -> str:
        return f"{self.threat(style)}, on {style.text(self.data)}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `table` returns. It prints as Markdown.

    Attributes:
        attacks: The columns' labels.
        blocks: The rows, grouped by their images and threat model.
        spread: "interval", "seeds" or "none".
        has_worst_case: Whether that column is shown, which it is if any row has several runs.
        notes: The sentences that explain and qualify the figures.
        threats: In a table by norm, the norm and the radius of each column. Its worst case is their union.
    """

    attacks: list[str]
    blocks: list[Block]
    spread: str
    has_worst_case: bool
    notes: list[str]
    threats: dict[str, tuple[str, float]] = dataclasses.field(default_factory=dict)

    def write(self, out: StrPath) -> None:
        """Writes LaTeX, Markdown or CSV, by the file's suffix."""
        path = checked_path(out)
        if path.suffix.lower() == ".csv":
            tables.write_csv(path, self.records)
        else:
            tables.write_text(path, f"{self.latex if path.suffix.lower() == '.tex' else self.markdown}\n")

    @property
    def markdown(self) -> str:
        caption = tables.markdown_text(" ".join([self._caption(PLAIN), *self.notes]))
        return f"{tables.markdown(self._text_rows())}\n\n{caption}"

    @property
    def latex(self) -> str:
        """A whole `table` environment. It needs booktabs, and with graphicx it shrinks to fit the line."""
        headings = [_MODEL, *self._figures(self.blocks[0].rows[0])]
        first, last, title = 3, 2 + len(self.attacks), _THREAT if self.threats else "Attack"
        lines = [
            r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{' '.join([self._caption(LATEX), *map(tables.latex_text, self.notes)])}}}",
            r"\smallskip\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(headings) - 1)}}}",
            r"\toprule",
            rf" & & \multicolumn{{{len(self.attacks)}}}{{c}}{{{title}}} \\ \cmidrule(lr){{{first}-{last}}}",
            _latex_row([self._latex_heading(heading) for heading in headings]),
            *(line for block in self.blocks for line in self._latex_block(block, len(headings))),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    @property
    def records(self) -> list[dict[str, Any]]:
        """The rows of the CSV file, with accuracies in percent and a column for each number."""
        return [
            {"data": block.data, "n": block.n, "threat_model": block.threat(PLAIN), "model": row.model}
            | {
                f"{part}: {heading}": value
                for heading, figure in self._figures(row).items()
                for part, value in self._numbers(figure, heading in self.attacks).items()
            }
            | {"marks": self.marks(row), "notes": " ".join(self.notes)}
            for block in self.blocks
            for row in block.rows
        ]

    def __repr__(self) -> str:
        return self.markdown

    def _repr_html_(self) -> str:
        return tables.html(self._text_rows(), self._caption(PLAIN), self.notes)

    @property
    def _one_data(self) -> bool:
        return len({block.data for block in self.blocks}) == 1

    def _caption(self, style: Style) -> str:
        """It holds what all the rows share."""
        block = self.blocks[0]
        data = f" on {style.text(block.data)}" if self._one_data else ""
        threat = f" ({block.threat(style)})" if len(self.blocks) == 1 and block.threat(style) else ""
        return f"{style.text('Clean and robust accuracy (%)')}{data}{threat}."

    def _figures(self, row: Row) -> dict[str, Figure | None]:
        worst = {_UNION if self.threats else _WORST: row.worst_case} if self.has_worst_case else {}
        return {_CLEAN: row.clean, **{attack: row.attacks.get(attack) for attack in self.attacks}, **worst}

    def marks(self, row: Row) -> str:
        return "".join(sorted({mark for f in self._figures(row).values() if f for mark in f.mark}))

    def _spread(self, figure: Figure | None) -> str:
        if figure and self.spread == "interval":
            return "({}, {})".format(*map(percent, figure.interval))
        if figure and self.spread == "seeds" and figure.deviation is not None:
            return f"± {percent(figure.deviation)}"
        return ""

    def _numbers(self, figure: Figure | None, is_attack: bool) -> dict[str, Any]:
        numbers: dict[str, Any] = {"accuracy": figure and percent(figure.value)}
        if self.spread == "interval":
            numbers["low"], numbers["high"] = map(percent, figure.interval) if figure else (None, None)
        if self.spread == "seeds" and is_attack:
            numbers["sd"] = None if not figure or figure.deviation is None else percent(figure.deviation)
        return numbers | ({"seeds": figure and figure.seeds} if is_attack else {})

    def _text_rows(self) -> Iterator[dict[str, str]]:
        for block in self.blocks:
            setting = {} if self._one_data else {_DATA: block.data}
            setting |= (
                {_THREAT: block.threat(PLAIN)}
                if len(self.blocks) > 1 and any(b.threat(PLAIN) for b in self.blocks)
                else {}
            )
            for row in block.rows:
                yield (
                    setting
                    | {_MODEL: row.model}
                    | {
                        heading: f"{percent(f.value)}{f.mark} {self._spread(f)}" if f else _MISSING
                        for heading, f in self._figures(row).items()
                    }
                )

    def _latex_heading(self, heading: str) -> str:
        if heading not in self.threats:
            return _latex_heading(heading)
        norm, eps = self.threats[heading]
        return LATEX.threat(norm, [eps])

    def _latex_block(self, block: Block, columns: int) -> Iterator[str]:
        yield r"\midrule"
        if len(self.blocks) > 1:
            indent = "x" * len(block.balls(PLAIN))  # which stands in for the formula while lines are broken
            parts = [indent, block.with_conditions, "" if self._one_data else f"on {block.data}"]
            title = ", ".join(filter(None, parts)) or "With no conditions"
            for number, line in enumerate(_latex_lines(title, _TITLE_WIDTH)):
                line = line if number else block.balls(LATEX) + line.removeprefix(indent)
                yield rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{line}}}}} \\"
        for row in block.rows:
            figures = self._figures(row).values()
            values = [percent(f.value) + _latex_mark(f.mark) if f else "--" for f in figures]
            yield _latex_row([tables.latex_text(row.model), *values])
            # On a line of its own, the spread keeps the columns narrow.
            if any(spreads := [tables.latex_text(self._spread(figure)) for figure in figures]):
                yield r"\noalign{\vskip -2pt}" + _latex_row(["", *(rf"{{\scriptsize {s}}}" for s in spreads)])


def checked_path(out: StrPath) -> Folder:
    path = runs.output_path(out, ".tex", ".md", ".csv")
    if path.name == sweep.TABLE:
        raise InputError(f"{sweep.TABLE} is the name of a sweep's own list of cells. Choose another.")
    return path


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_mark(mark: str) -> str:
    """It takes no room, so that the digits of a column stay in line."""
    return rf"\rlap{{\textsuperscript{{{tables.latex_text(mark)}}}}}" if mark else ""


def _latex_heading(heading: str) -> str:
    """An attack's settings go below its name in small type, to keep the column narrow."""
    name, bracket, settings = heading.partition(" (")
    if not settings.endswith(")"):
        name, bracket = heading, ""
    details = settings[:-1].split(", ") if bracket else []
    lines = _latex_lines(name, _HEADING_WIDTH)
    lines += [rf"{{\scriptsize {line}}}" for text in details for line in _latex_lines(text, _HEADING_WIDTH)]
    text = r" \\ ".join(lines)
    return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text


def _latex_lines(text: str, width: int) -> list[str]:
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [tables.latex_text(line) for line in lines]
