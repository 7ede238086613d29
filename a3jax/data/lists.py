"""Tables of labels, with or without the images' paths. A column is never picked from among rivals."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from a3jax.core.errors import InputError
from a3jax.data.classes import composed
from a3jax.data.paths import StrPath
from a3jax.data.rows import Row, read_rows
from a3jax.data.text import shortened

Names = Mapping[str, int]

# Headers are compared in lower case, and without spaces, hyphens and underscores.
_SURE_LABEL_HEADS = {"label", "labels", "truelabel", "trueclass", "groundtruth", "gt", "gtlabel", "ytrue"}
_VAGUE_LABEL_HEADS = {"target", "y"}  # they may hold an attack's target, or a coordinate
_LABEL_HEADS = {
    *_SURE_LABEL_HEADS,
    *_VAGUE_LABEL_HEADS,
    "class",
    "classid",
    "classindex",
    "classname",
    "labelid",
}
_PATH_HEADS = {"path", "file", "filename", "filepath", "image", "imagepath", "imagename"}
_ID_HEADS = {"id", "imageid", "index", "idx"}
_NIPS_2017_HEADS = {"imageid", "truelabel"}
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]*)?([eE]\+?0?[0-8])?")  # np.savetxt writes 12 as 1.2e+01
_ID = re.compile(r"[0-9]+(\.0*)?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.000")
_FIRST_LABEL = (
    "Give --first_label=1 if label 1 is the model's class 0, or --first_label=0 to take the labels as they "
    "are, for a model whose class 0 is the background."
)


class _Table(NamedTuple):
    header: Row | None
    heads: list[str]
    rows: list[Row]

    def columns(self, names: set[str]) -> list[int]:
        return [column for column, head in enumerate(self.heads) if head in names]

    def titles(self, columns: list[int]) -> str:
        assert self.header
        return shortened([self.header.cells[column] for column in columns], 200)


def read_label_column(path: StrPath, names: Names, first_label: int | None) -> np.ndarray:
    """One label to a row, in the images' order."""
    table = _table(read_rows(path), names)
    _check_width(table, 1, "one label, or the file a header that names the `label` column")
    column = _label_column(table, names, path) if table.header else 0
    _check_order(table, column, path)
    return _labels(table, column, names, first_label, path)


def read_labelled_files(path: StrPath, names: Names, first_label: int | None) -> tuple[list[str], np.ndarray]:
    """Rows of an image's path and its label."""
    rows = read_rows(path)
    if all(len(row.cells) == 1 for row in rows):  # Caffe's lists have a space between them
        rows = [row._replace(cells=row.cells[0].rsplit(maxsplit=1)) for row in rows]
    table = _table(rows, names)
    _check_width(table, 2, "a path and a label, or the file a header that names those columns")
    file, label = (_path_column(table, path), _label_column(table, names, path)) if table.header else (0, 1)
    return file_names(table.rows, file), _labels(table, label, names, first_label, path)


def file_names(rows: list[Row], column: int) -> list[str]:
    """A column of paths, with forward slashes. A repeat would count twice in the accuracy."""
    names: dict[str, None] = {}
    for row in rows:
        name = row.cell(column).replace("\\", "/").removeprefix("./")
        if not name or name in names:
            problem = f"repeats {shortened(name)}" if name else "has no path"
            raise InputError(f"{row.place} {problem}. Remove that line.")
        names[name] = None
    return list(names)


def _table(rows: list[Row], names: Names) -> _Table:
    """Finds the header, if there is one. Above it there may be a title, but no data."""
    start = 0
    heads: list[str] = []
    for index, row in enumerate(rows):
        plain = [re.sub(r"[ _-]", "", cell.lower()) for cell in row.cells]
        # ImageNet has a class called "file", which doesn't make "file,label" a row of data.
        titles = _PATH_HEADS if _LABEL_HEADS.intersection(plain) else ()
        cells = (cell for cell, head in zip(row.cells, plain, strict=True) if head not in titles)
        if any(_label(cell, names) is not None for cell in cells):
            break
        # A later row is the header only if it is wider, as it is below a title such as "Labels".
        if _LABEL_HEADS.intersection(plain) and len(plain) > len(heads):
            start, heads = index + 1, plain
    return _Table(rows[start - 1] if start else None, heads, rows[start:])


def _check_width(table: _Table, without_header: int, expected: str) -> None:
    for row in table.rows:
        if len(row.cells) > (len(table.heads) or without_header):
            raise InputError(
                f"{row.place} has {len(row.cells)} cells, {shortened(row.cells)}. Give it {expected}."
            )


def _path_column(table: _Table, path: StrPath) -> int:
    columns = table.columns({"path"}) or table.columns(_PATH_HEADS) or table.columns(_ID_HEADS)
    if len(columns) != 1:
        found = table.titles(columns or list(range(len(table.heads))))
        raise InputError(f"The header of {path} has {found}, and needs one column named `path`.")
    return columns[0]


def _label_column(table: _Table, names: Names, path: StrPath) -> int:
    """The column that says it holds the true labels, or else the only one that could hold them."""
    named = table.columns(_LABEL_HEADS)
    rivals_by_name = set(named) if table.columns(_VAGUE_LABEL_HEADS) else set()

    def could_hold_labels(column: int) -> bool:
        return table.heads[column] not in {"", *_PATH_HEADS, *_ID_HEADS} and (
            column in rivals_by_name or any(_label(row.cell(column), names) is not None for row in table.rows)
        )

    candidates = table.columns(_SURE_LABEL_HEADS) or list(filter(could_hold_labels, range(len(table.heads))))
    if not set(candidates) & set(named):  # its cells are then refused by line
        return named[0]
    if any(len({_label(row.cell(column), names) for column in candidates}) > 1 for row in table.rows):
        raise InputError(
            f"The labels of {path} could be in any of the columns {table.titles(candidates)}. Call the right "
            "one `label`, and rename or remove any other that also names a true label."
        )
    return candidates[0]


def _check_order(table: _Table, label_column: int, path: StrPath) -> None:
    """Rows are matched to images by position, so a column that numbers them must agree."""
    for column, head in enumerate(table.heads):
        cells = (row.cell(column) for row in table.rows)
        if column == label_column or head in _LABEL_HEADS or not all(map(_ID.fullmatch, cells)):
            continue
        numbers = [float(row.cell(column)) for row in table.rows]
        ordered = sorted(numbers)
        counts_rows = ordered in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
        if numbers != ordered and (column == 0 or head in _ID_HEADS or counts_rows):
            raise InputError(
                f"The column {table.titles([column])} of {path} is out of order. Sort the rows as the images "
                "are, or remove that column if they already are."
            )


def _labels(table: _Table, column: int, names: Names, first_label: int | None, path: StrPath) -> np.ndarray:
    labels = np.empty(len(table.rows), np.int64)
    has_plain_integers = any(row.cell(column).isdecimal() for row in table.rows)
    for index, row in enumerate(table.rows):
        cell = row.cell(column)
        if has_plain_integers and _THOUSANDS.fullmatch(cell):
            raise InputError(
                f"{row.place} has the label {cell}. Write {cell[:-4]} or {cell[:-4]}000, whichever it is."
            )
        if (label := _label(cell, names)) is None:
            raise InputError(
                f"{row.place} has {f'the label {shortened(cell)!r}' if cell else 'no label'}. Labels are "
                "whole numbers from 0, or names from a --classes file, and a header calls their column "
                "`label`."
            )
        labels[index] = label
    if first_label is None and len(labels) and labels.min() > 0:
        if _NIPS_2017_HEADS.issubset(table.heads):
            raise InputError(f"The labels of {path} count from 1, as the NIPS 2017 set's do. {_FIRST_LABEL}")
        if labels.max() == len(set(names.values())):
            raise InputError(
                f"The labels of {path} seem to count from 1: none is 0, and they reach {labels.max()}. "
                + _FIRST_LABEL
            )
    return labels


def _label(cell: str, names: Names) -> int | None:
    return names.get(composed(cell), _whole_number(cell))


def _whole_number(cell: str) -> int | None:
    return int(float(cell)) if _NUMBER.fullmatch(cell) and float(cell).is_integer() else None
