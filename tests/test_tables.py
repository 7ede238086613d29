"""Names stay text in CSV, Markdown and LaTeX."""

import csv

import pytest

from a3jax import InputError
from a3jax.output import tables


def test_a_spreadsheet_runs_no_cell_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "-2+3"]
    plain = ["-0.5", "+3%", -2, 1e-9, 'a,"b"\nc', "Müller", "a=b"]
    tables.write_csv(tmp_path / "t.csv", [{"=head": cell} for cell in formulas + plain])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=head", *(f"'{cell}" for cell in formulas), *map(str, plain)]


def test_markdown_keeps_its_columns():
    rows = [{"a": "x|y\n*z*", "b": 0.123456789}, {"a": "<b>_w_1", "c": None}]
    assert tables.markdown(rows).split("\n") == [
        r"| a              | b        | c   |",
        r"| -------------- | -------- | --- |",
        r"| x\|y \*z\*     | 0.123457 |     |",
        r"| &lt;b&gt;\_w_1 |          |     |",
    ]


@pytest.mark.parametrize(
    ("name", "latex"),
    [
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("R&D_1 50% #2 $", r"R\&D\_1 50\% \#2 \$"),
        ("a^^5c~", r"a\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[1]*", "{[}1{]}{*}"),
        ('ϵ "é"', r"\ensuremath{\epsilon} \texttt{\char34}é\texttt{\char34}"),
        ("ę模", r"{\ifdefined\Umathchar ę\else e\fi}{\ifdefined\Umathchar 模\else {[}U+6A21{]}\fi}"),
        ("a--b\n\nc", "a-{}-b c"),
    ],
)
def test_latex(name, latex):
    assert tables.latex_text(name) == latex


def test_a_path_that_cannot_be_written_is_refused_and_nothing_is_lost(tmp_path):
    (tmp_path / "file").write_text("kept")
    for path, cause in ((tmp_path, "is a folder"), (tmp_path / "file/t.csv", "Can't write")):
        with pytest.raises(InputError, match=cause):
            tables.write_text(path, "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "kept"}
