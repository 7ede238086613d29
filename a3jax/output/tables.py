"""Rows as CSV, Markdown, HTML and LaTeX, in which a name is always text and never a formula or markup."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any, TypeVar

from a3jax.core.errors import InputError
from a3jax.output.folders import StrPath, as_folder, replacing

T = TypeVar("T")
K = TypeVar("K")
Rows = Iterable[Mapping[str, Any]]

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?")
# An underscore inside a word is no emphasis, and model names are full of them.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# These are set as formulas, since pdfLaTeX lacks most of them in text. Unicode spells lambda without its b.
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_SYMBOLS = {letter: name.title() if letter.isupper() else name for letter, name in _GREEK.items()} | {
    "\N{PLUS-MINUS SIGN}": "pm",
    "\N{DAGGER}": "dagger",
    "\N{DOUBLE DAGGER}": "ddagger",
    "\N{INFINITY}": "infty",
    "\N{SCRIPT SMALL L}": "ell",
    "\N{LESS-THAN OR EQUAL TO}": "leq",
    "\N{GREATER-THAN OR EQUAL TO}": "geq",
}
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {symbol: rf"\ensuremath{{\{name}}}" for symbol, name in _SYMBOLS.items()}
    | {'"': r"\texttt{\char34}"}  # which LaTeX's usual fonts lack, and babel may make a command of
    # After the \\ that ends a row, these would be read as its options.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
# What else pdfLaTeX can set with no package, by trial.
_IN_PDFLATEX = frozenset(
    "¡¢£¤¥¦§¨©ª¬®¯°²³µ¶·¹º¼½¾¿ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖ×ØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõö÷øùúûüýÿĀāĂăĆćČčĎďĒēĖėĚěĞğ"
    "ĪīİıĹĺĽľŁłŃńŇňŌōŐőŒœŔŕŘřŚśŞşŠšŢţŤťŪūŮůŰűŸŹźŻżŽžȘșȚț–—“”•…‰€™←↑→↓"
    "\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups the items by key. The groups, and the items of each, are in the order first seen."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def write_csv(path: StrPath, rows: Rows) -> None:
    """Writes rows as CSV, replacing the file in one step. The columns are the keys, as first seen."""
    text = io.StringIO()
    csv.writer(text).writerows([_spreadsheet_cell(cell) for cell in line] for line in _grid(rows))
    write_text(path, text.getvalue())


def write_text(path: StrPath, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: StrPath, data: bytes) -> None:
    """Writes a file, under another name at first, so that a failure leaves the old file whole."""
    target = as_folder(path)
    try:
        if target.is_dir():
            raise InputError(f"{target} is a folder. Name a file to write.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            file.write(data)
    except OSError as error:
        raise InputError(f"Can't write {target}: {error.strerror or error}. Choose another path.") from error


def markdown(rows: Rows) -> str:
    """A table with aligned columns. Floats get six significant digits; pass text for any other form."""
    cells = ((f"{cell:g}" if isinstance(cell, float) else cell for cell in line) for line in _grid(rows))
    grid = [list(map(markdown_text, line)) for line in cells]
    if not grid:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(*grid, strict=True)]
    lines = [grid[0], ["-" * width for width in widths], *grid[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def html(rows: Rows, caption: str = "", notes: Iterable[str] = ()) -> str:
    """A table for a notebook, with a paragraph for each note."""

    def tagged(tag: str, value: object) -> str:
        # A notebook would read what stands between two dollar signs as TeX, unless tags part them.
        text = escape(one_line(value)).replace("$", "<span>$</span>")
        return f'<{tag} style="text-align: left">{text}</{tag}>'

    lines = (
        f"<tr>{''.join(tagged('td' if number else 'th', cell) for cell in line)}</tr>"
        for number, line in enumerate(_grid(rows))
    )
    paragraphs = "".join(tagged("p", note) for note in notes)
    return f"{tagged('p', caption)}<table>{''.join(lines)}</table>{paragraphs}"


def latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def markdown_text(value: object) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(value)).translate(_ENTITIES)


def latex_text(value: object) -> str:
    text = re.sub(r"-(?=-)", "-{}", unicodedata.normalize("NFC", one_line(value)).translate(_LATEX))
    return "".join(c if c.isascii() or c in _IN_PDFLATEX else _rare_in_latex(c) for c in text)


def _rare_in_latex(character: str) -> str:
    """Writes a character that pdfLaTeX lacks as its nearest likeness. XeLaTeX and LuaLaTeX get it as is."""
    if (usual := unicodedata.normalize("NFKC", character)) in _SYMBOLS:  # as for another form of epsilon
        return usual.translate(_LATEX)
    parts = [part for part in unicodedata.normalize("NFKD", character) if not unicodedata.combining(part)]
    is_near = all(part.isascii() or part in _SYMBOLS for part in parts)
    nearest = "".join(parts) if is_near else f"[U+{ord(character):04X}]"
    return rf"{{\ifdefined\Umathchar {character}\else {nearest.translate(_LATEX)}\fi}}"


def one_line(value: object) -> str:
    """Turns line breaks and control characters, which would end a row or steer a terminal, into spaces."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(value)).split())


def _grid(rows: Rows) -> list[list[Any]]:
    """The header and the rows. What a row lacks, or holds as None, is blank."""
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = [["" if row.get(column) is None else row[column] for column in columns] for row in rows]
    return [columns, *body] if columns else []


def from_spreadsheet(cell: str) -> str:
    """The text that `write_csv` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def _spreadsheet_cell(value: object) -> str:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    text = str(value)
    is_text = not isinstance(value, int | float) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_text and _FORMULA.match(text) else text
