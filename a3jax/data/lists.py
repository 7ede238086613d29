"""Reads lists of class names, and tables of labels and paths. An ambiguous table is refused."""

import re
from collections.abc import Mapping

import numpy as np

from a3jax.core.errors import InputError, shortened
from a3jax.data.text import TextRow, composed, read_rows, read_text
from a3jax.output.folders import StrPath

Names = Mapping[str, int]

# Headers are compared in lower case, and without spaces, hyphens and underscores.
_SURE_LABEL_HEADS = {"label", "labels", "truelabel", "trueclass", "groundtruth", "gt", "gtlabel", "ytrue"}
_LIKELY_LABEL_HEADS = {"class", "classid", "classindex", "classname", "labelid"}
_VAGUE_LABEL_HEADS = {"target", "y"}  # they may hold an attack's target, or a coordinate
_LABEL_HEADS = _SURE_LABEL_HEADS | _LIKELY_LABEL_HEADS | _VAGUE_LABEL_HEADS
_PATH_HEADS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagename"}
_ID_HEADS = {"id", "imageid", "index", "idx"}
_NIPS_2017_HEADS = {"imageid", "truelabel"}
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]*)?([eE]\+?0?[0-8])?")  # np.savetxt writes 12 as 1.2e+01
_ID = re.compile(r"[0-9]+(\.0*)?")
_THOUSANDS = re.compile(r"([1-9][0-9]{0,2})\.000")
_QUOTED = re.compile(r'"(.*)"')
# A lone # may well be a class, in a set of printed characters.
_COMMENT = re.compile(r"(#|//)\s*\S.*|```.*")
_HEADER_OF_CLASSES = re.compile(
    r"(?i)(class|label|category|synset|wnid|name)s?([ _-]?(name|id|label|list)s?)?"
    r"|(.*[ _-])?(classes|labels|categories|names)|.+:|sep=."
)
_FIRST_LABEL = (
    "Give --first_label=1 if label 1 is the model's class 0, or --first_label=0 to take the labels as they "
    "are, for a model whose class 0 is the background."
)


def read_classes(path: StrPath) -> dict[str, int]:
    """Reads one class name from each line, and returns their numbers. A stray line would shift those."""
    numbers: dict[str, int] = {}
    for line in read_text(path).rstrip().split("\n"):
        quoted = _QUOTED.fullmatch(line.strip())
        name = composed(quoted[1].replace('""', '"') if quoted else line.strip())
        problems = {
            "is blank": not name,
            f"repeats {shortened(name)!r}": name in numbers,
            "opens a quote that it doesn't close": re.fullmatch('"[^"]+', name),
            f"looks like a comment, {shortened(name)!r}": _COMMENT.fullmatch(name),
            f"looks like a header, {shortened(name)!r}": not numbers and _HEADER_OF_CLASSES.fullmatch(name),
        }
        if problem := next((problem for problem, applies in problems.items() if applies), None):
            remedy = "List each class once, from class 0 on, with nothing else in the file."
            raise InputError(f"Line {len(numbers) + 1} of {path} {problem}. {remedy}")
        numbers[name] = len(numbers)
    return numbers


def read_label_column(path: StrPath, names: Names, first_label: int | None) -> np.ndarray:
    """Reads a text file that has one label in each row, in the images' order."""
    table = _Table(path, read_rows(path), names)
    table.check_width(1, "one label, or the file a header that names the `label` column")
    column = table.label_column() if table.heads else 0
    table.check_order(column)
    return table.labels(column, first_label)


def read_labelled_files(path: StrPath, names: Names, first_label: int | None) -> tuple[list[str], np.ndarray]:
    """Reads a text file that has an image's path and its label in each row."""
    rows = read_rows(path)
    if all(len(row.cells) == 1 for row in rows):  # Caffe's lists have a space between them
        rows = [row._replace(cells=row.cells[0].rsplit(maxsplit=1)) for row in rows]
    table = _Table(path, rows, names)
    table.check_width(2, "a path and a label, or the file a header that names those columns")
    file, label = (table.path_column(), table.label_column()) if table.heads else (0, 1)
    return file_names(table.rows, file), table.labels(label, first_label)


def file_names(rows: list[TextRow], column: int) -> list[str]:
    """Returns a column of paths, with forward slashes. A repeat is refused, since it would count twice."""
    names: dict[str, None] = {}
    for row in rows:
        name = row.cell(column).replace("\\", "/").removeprefix("./")
        if not name or name in names:
            problem = f"repeats {shortened(name)}" if name else "has no path"
            raise InputError(f"{row.place} {problem}. Remove that line.")
        names[name] = None
    return list(names)


class _Table:
    """The rows of a text file below its header, if it has one.

    `titles` are the header's cells as written, and `heads` the same in lower case and without spaces, hyphens
    or underscores. Both are empty if there is no header.
    """

    def __init__(self, path: StrPath, rows: list[TextRow], names: Names) -> None:
        """Finds the header. There may be a title above it, but no data."""
        self.path, self.names, start = path, names, 0
        self.titles: list[str] = []
        self.heads: list[str] = []
        for index, row in enumerate(rows):
            heads = [re.sub(r"[ _-]", "", cell.lower()) for cell in row.cells]
            # ImageNet has a class called "file", which doesn't make "file,label" a row of data.
            no_labels = _PATH_HEADS if _LABEL_HEADS.intersection(heads) else ()
            cells = (cell for cell, head in zip(row.cells, heads, strict=True) if head not in no_labels)
            if any(self._label(cell) is not None for cell in cells):
                break
            # A later row is the header only if it is wider, as it is below a title such as "Labels".
            if _LABEL_HEADS.intersection(heads) and len(heads) > len(self.heads):
                start, self.titles, self.heads = index + 1, row.cells, heads
        self.rows = rows[start:]

    def check_width(self, without_header: int, expected: str) -> None:
        for place, cells in self.rows:
            if len(cells) > (len(self.heads) or without_header):
                raise InputError(f"{place} has {len(cells)} cells, {shortened(cells)}. Give it {expected}.")

    def path_column(self) -> int:
        columns = self._columns({"path"}) or self._columns(_PATH_HEADS) or self._columns(_ID_HEADS)
        if len(columns) != 1:
            found = self._titles(columns or list(range(len(self.heads))))
            raise InputError(f"The header of {self.path} has {found}, and needs one column named `path`.")
        return columns[0]

    def label_column(self) -> int:
        """The column that says it holds the true labels, or else the only one that could hold them."""
        named = self._columns(_LABEL_HEADS)
        rivals_by_name = named if self._columns(_VAGUE_LABEL_HEADS) else []
        candidates = self._columns(_SURE_LABEL_HEADS) or [
            column
            for column in self._columns(set(self.heads) - {"", *_PATH_HEADS, *_ID_HEADS})
            if column in rivals_by_name or any(self._label(row.cell(column)) is not None for row in self.rows)
        ]
        if not set(candidates) & set(named):  # its cells are then refused by line
            return named[0]
        if any(len({self._label(row.cell(column)) for column in candidates}) > 1 for row in self.rows):
            raise InputError(
                f"The labels of {self.path} could be in any of the columns {self._titles(candidates)}. Call "
                "the right one `label`, and rename or remove any other that also names a true label."
            )
        return candidates[0]

    def check_order(self, label_column: int) -> None:
        """Refuses rows that a column of ids shows to be shuffled, since they match images by position."""
        for column, head in enumerate(self.heads):
            cells = [row.cell(column) for row in self.rows]
            if column == label_column or head in _LABEL_HEADS or not all(map(_ID.fullmatch, cells)):
                continue
            numbers = list(map(float, cells))
            ordered = sorted(numbers)
            counts_rows = ordered in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
            if numbers != ordered and (column == 0 or head in _ID_HEADS or counts_rows):
                raise InputError(
                    f"The column {self._titles([column])} of {self.path} is out of order. Sort the rows as "
                    "the images are, or remove that column if they already are."
                )

    def labels(self, column: int, first_label: int | None) -> np.ndarray:
        labels = np.empty(len(self.rows), np.int64)
        has_plain_integers = any(row.cell(column).isdecimal() for row in self.rows)
        for index, row in enumerate(self.rows):
            cell = row.cell(column)
            if has_plain_integers and (unclear := _THOUSANDS.fullmatch(cell)):
                choices = f"{unclear[1]} or {unclear[1]}000"
                raise InputError(f"{row.place} has the label {cell}. Write {choices}, whichever it is.")
            if (label := self._label(cell)) is None:
                raise InputError(
                    f"{row.place} has {f'the label {shortened(cell)!r}' if cell else 'no label'}. Labels are "
                    "whole numbers from 0, or names from a --classes file, and a header calls their column "
                    "`label`."
                )
            labels[index] = label
        if first_label is None and len(labels) and labels.min() > 0:
            subject = f"The labels of {self.path}"
            if _NIPS_2017_HEADS.issubset(self.heads):
                raise InputError(f"{subject} count from 1, as the NIPS 2017 set's do. {_FIRST_LABEL}")
            if labels.max() == len(set(self.names.values())):
                evidence = f"none is 0, and they reach {labels.max()}"
                raise InputError(f"{subject} seem to count from 1: {evidence}. {_FIRST_LABEL}")
        return labels

    def _columns(self, heads: set[str]) -> list[int]:
        return [column for column, head in enumerate(self.heads) if head in heads]

    def _titles(self, columns: list[int]) -> str:
        return shortened([self.titles[column] for column in columns], 200)

    def _label(self, cell: str) -> int | None:
        is_whole_number = _NUMBER.fullmatch(cell) and float(cell).is_integer()
        return self.names.get(composed(cell), int(float(cell)) if is_whole_number else None)
