"""A table of models and attacks, and how it is written in LaTeX, Markdown, CSV and a notebook."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from a3jax.output import tables
from a3jax.output.folders import StrPath
from a3jax.output.tables import latex_row, latex_text
from a3jax.publish import runs
from a3jax.publish.styles import LATEX, PLAIN, Markup
from a3jax.robustbench.entries import percent

Ball = tuple[str, float]  # a norm and its radius

SUFFIXES = ".tex", ".md", ".csv"
HEADINGS = _DATA, _THREAT, _MODEL, _CLEAN, _WORST = "Data", "Threat model", "Model", "Clean", "Worst case"
_HEADING_WIDTH, _TITLE_WIDTH = 16, 64  # in characters, beyond which LaTeX gets a new line


class Figure(NamedTuple):
    """One accuracy in a table, as a fraction.

    Attributes:
        value: The mean over seeds.
        interval: The 95% Clopper-Pearson interval for the number of images, however many seeds there are.
        deviation: The sample standard deviation over seeds, or None with one seed.
        seeds: The number of seeds.
        mark: "‡" if a run has findings, "§" if one was cut short by its budget, and "†" for a worst case
            over fewer runs than another row's.
    """

    value: float
    interval: tuple[float, float]
    deviation: float | None
    seeds: int
    mark: str


class ModelRow(NamedTuple):
    """One model. `attacks` has a figure for each attack that it was run under."""

    model: str
    clean: Figure
    attacks: dict[str, Figure]
    worst_case: Figure | None


class Block(NamedTuple):
    """The rows for one set of images and one threat model."""

    data: str
    n: int
    norms: tuple[Ball, ...]  # several in a worst case over norms, and none in a table by norm
    conditions: str
    rows: list[ModelRow]

    def balls(self, style: Markup) -> str:
        each = [style.threat(*ball) for ball in self.norms]
        return "".join(each) if len(each) < 2 else f"Union of ({') and ('.join(each)})"

    def threat(self, style: Markup) -> str:
        return style.with_conditions(self.balls(style), self.conditions)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table of models and attacks, as `table` returns it. It prints as Markdown.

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
    threats: dict[str, Ball] = dataclasses.field(default_factory=dict)

    def write(self, out: StrPath) -> None:
        """Writes LaTeX, Markdown or CSV, by the file's suffix."""
        path = runs.output_path(out, *SUFFIXES)
        if path.suffix.lower() == ".csv":
            tables.write_csv(path, self.records)
        else:
            tables.write_text(path, f"{self.latex if path.suffix.lower() == '.tex' else self.markdown}\n")

    @property
    def markdown(self) -> str:
        """The table in Markdown, followed by its caption and notes."""
        caption = tables.markdown_text(" ".join([self._caption(PLAIN), *self.notes]))
        return f"{tables.markdown(self._text_rows())}\n\n{caption}"

    @property
    def latex(self) -> str:
        """The table as a LaTeX `table` environment. It needs booktabs, and with graphicx shrinks to fit."""
        headings = [_MODEL, *self._figures(self.blocks[0].rows[0])]
        count, title = len(self.attacks), _THREAT if self.threats else "Attack"
        lines = [
            r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a wide table shrinks to fit.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{' '.join([self._caption(LATEX), *map(latex_text, self.notes)])}}}",
            r"\smallskip\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'c' * (len(headings) - 1)}}}",
            r"\toprule",
            rf" & & \multicolumn{{{count}}}{{c}}{{{title}}} \\ \cmidrule(lr){{3-{2 + count}}}",
            latex_row(map(self._latex_heading, headings)),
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
            | dict(self._numbers(row))
            | {"marks": self.marks(row), "notes": " ".join(self.notes)}
            for block in self.blocks
            for row in block.rows
        ]

    def marks(self, row: ModelRow) -> str:
        return "".join(sorted({mark for f in self._figures(row).values() if f for mark in f.mark}))

    def __repr__(self) -> str:
        return self.markdown

    def _repr_html_(self) -> str:
        return tables.html(self._text_rows(), self._caption(PLAIN), self.notes)

    @property
    def _one_data(self) -> bool:
        return len({block.data for block in self.blocks}) == 1

    def _caption(self, style: Markup) -> str:
        """The caption's first sentence, which names the data and threat model if all rows share them."""
        block = self.blocks[0]
        data = f" on {style.text(block.data)}" if self._one_data else ""
        threat = f" ({block.threat(style)})" if len(self.blocks) == 1 and block.threat(style) else ""
        return f"{style.text('Clean and robust accuracy (%)')}{data}{threat}."

    def _figures(self, row: ModelRow) -> dict[str, Figure | None]:
        worst = {"Union" if self.threats else _WORST: row.worst_case} if self.has_worst_case else {}
        return {_CLEAN: row.clean, **{attack: row.attacks.get(attack) for attack in self.attacks}, **worst}

    def _spread(self, figure: Figure | None) -> str:
        if figure and self.spread == "interval":
            return "({}, {})".format(*map(percent, figure.interval))
        if figure and self.spread == "seeds" and figure.deviation is not None:
            return f"± {percent(figure.deviation)}"
        return ""

    def _numbers(self, row: ModelRow) -> Iterator[tuple[str, Any]]:
        for heading, figure in self._figures(row).items():
            yield f"accuracy: {heading}", figure and percent(figure.value)
            if self.spread == "interval":
                yield f"low: {heading}", figure and percent(figure.interval[0])
                yield f"high: {heading}", figure and percent(figure.interval[1])
            if self.spread == "seeds" and heading in self.attacks:
                yield f"sd: {heading}", self._spread(figure).removeprefix("± ") or None
            if heading in self.attacks:
                yield f"seeds: {heading}", figure and figure.seeds

    def _text_rows(self) -> Iterator[dict[str, str]]:
        shows_threats = len(self.blocks) > 1 and any(block.threat(PLAIN) for block in self.blocks)
        for block in self.blocks:
            setting = {} if self._one_data else {_DATA: block.data}
            if shows_threats:
                setting[_THREAT] = block.threat(PLAIN)
            for row in block.rows:
                figures = self._figures(row).items()
                cells = {h: f"{percent(f.value)}{f.mark} {self._spread(f)}" if f else "–" for h, f in figures}
                yield setting | {_MODEL: row.model} | cells

    def _latex_heading(self, heading: str) -> str:
        """A column's heading. An attack's settings go below its name in small type, to keep it narrow."""
        if heading in self.threats:
            return LATEX.threat(*self.threats[heading])
        name, _, settings = heading.partition(" (") if heading.endswith(")") else (heading, "", "")
        lines = _latex_lines(name, _HEADING_WIDTH)
        for detail in settings[:-1].split(", "):
            lines += [rf"{{\scriptsize {line}}}" for line in _latex_lines(detail, _HEADING_WIDTH)]
        text = r" \\ ".join(lines)
        return rf"\begin{{tabular}}[t]{{@{{}}c@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text

    def _latex_block(self, block: Block, columns: int) -> Iterator[str]:
        yield r"\midrule"
        if len(self.blocks) > 1:
            formula = "x" * len(block.balls(PLAIN))  # holds the formula's place while lines are broken
            data = "" if self._one_data else f"on {block.data}"
            title = ", ".join(filter(None, [PLAIN.with_conditions(formula, block.conditions), data]))
            first, *others = _latex_lines(title or "With no conditions", _TITLE_WIDTH)
            for line in (block.balls(LATEX) + first.removeprefix(formula), *others):
                yield rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{line}}}}} \\"
        for row in block.rows:
            figures = self._figures(row).values()
            yield latex_row([latex_text(row.model), *(_latex_figure(f) if f else "--" for f in figures)])
            # On a line of its own, the spread keeps the columns narrow.
            if any(spreads := [latex_text(self._spread(figure)) for figure in figures]):
                yield r"\noalign{\vskip -2pt}" + latex_row(["", *(rf"{{\scriptsize {s}}}" for s in spreads)])


def _latex_figure(figure: Figure) -> str:
    """An accuracy in LaTeX. Its mark takes no room, so that the digits of a column stay in line."""
    mark = rf"\rlap{{\textsuperscript{{{latex_text(figure.mark)}}}}}" if figure.mark else ""
    return percent(figure.value) + mark


def _latex_lines(text: str, width: int) -> list[str]:
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [latex_text(line) for line in lines]
