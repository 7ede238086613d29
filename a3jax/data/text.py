"""Reads text that users write: whole files, rows of CSV, names and fractions."""

import csv
import decimal
import unicodedata
from typing import NamedTuple

from a3jax.core.errors import InputError, refusing, shortened
from a3jax.data.paths import local_path
from a3jax.output.folders import StrPath

MAX_BYTES = 256 << 20
_SAVE_AS_UTF8 = "Save it as UTF-8 text or as CSV UTF-8."
_CHECK_QUOTES = 'Check its quotes: a cell that starts with " must end with one, and doubles any inside it.'


class TextRow(NamedTuple):
    place: str  # as in "Line 3 of labels.csv"
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: StrPath) -> str:
    file = local_path(path)
    with refusing(ValueError, f"The file {path} can't be read as UTF-8 text", _SAVE_AS_UTF8):
        try:
            if file.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            text = file.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise InputError(f"The file {shortened(path, 200)} can't be read: {error.strerror}.") from error
        if "\0" in text:
            raise ValueError("it holds zero bytes, as UTF-16 does")
    return text


def read_rows(path: StrPath) -> list[TextRow]:
    """The rows that aren't blank, split at tabs, semicolons or commas, whichever most lines have."""
    lines = [line.rstrip(" ") + "\n" for line in read_text(path).split("\n")]
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, place = [], f"Line 1 of {path}"
    try:
        for record in reader:
            # Two stray quotes make one valid cell of all the rows between them.
            if any("\n" in cell and cell.count(delimiter) >= len(record) - 1 for cell in record):
                raise csv.Error(f"a quoted cell runs on to line {reader.line_num}, and seems to hold rows")
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(TextRow(place, cells))
            place = f"Line {reader.line_num + 1} of {path}"
    except csv.Error as error:
        raise InputError(f"{place} can't be read: {error}. {_CHECK_QUOTES}") from error
    if not rows:
        raise InputError(f"The file {path} is empty.")
    return rows


def composed(name: str) -> str:
    """Brings a name to Unicode's NFC form. macOS spells é as e and an accent, and editors as one letter."""
    return unicodedata.normalize("NFC", name)


def parse_fraction(text: str) -> float:
    """Parses a number such as 8/255 or 0.3. `fractions.Fraction` would take minutes on 1e9999999."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(decimal.Decimal(numerator) / decimal.Decimal(denominator)) if slash else float(text)
    except (ArithmeticError, ValueError) as error:
        raise ValueError(f"{shortened(text)} is not a number") from error
