"""`a3jax table`, on runs of four images whose figures can be worked out by hand."""

import csv
import shutil
import subprocess

import numpy as np
import pytest

from a3jax import Finding, InputError, attacks, publish, sweep
from a3jax.cli.main import main
from a3jax.output import tables
from a3jax.subjects import Subject
from tests.linear import QUICK
from tests.saved_runs import BATCH_SIZE, MARKUP, attacked_by, saved, under, with_distances, with_outcomes


def run(robust, attack="pgd", model="a", eps=0.1, **fields):
    """`robust` has a digit for each image."""
    known = {"eps": eps, "radii": [eps], "model_fingerprint": model, "source": {"model": model}}
    return with_outcomes([digit == "1" for digit in robust], **attacked_by(attack) | known | fields)


def figures(*runs, **options):
    """For each row: the model, its accuracy under each attack, and its worst case."""
    return [
        (
            row.model,
            {name: f.value for name, f in row.attacks.items()},
            row.worst_case and row.worst_case.value,
        )
        for block in publish.table(runs, **options).blocks
        for row in block.rows
    ]


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in str(table).splitlines()[2:-2]]


def test_the_worst_case_is_for_each_image_and_a_missing_cell_is_marked():
    table = publish.table([run("1100"), run("1010", "odi"), run("1110", model="b")], spread="none")
    assert table.attacks == ["PGD", "ODI-PGD"]
    assert cells(table) == [
        ["a", "100.00", "50.00", "50.00", "25.00"],
        ["b", "100.00", "75.00", "–", "75.00†"],
    ]
    assert "† marks a worst case over fewer attacks" in str(table)


def test_intervals_and_the_spread_over_seeds():
    # With all of n robust, the lower limit is 0.025 ** (1 / n).
    assert cells(publish.table([run("1111")])) == [["a", *["100.00 (39.76, 100.00)"] * 2]]
    seeds = [run("1110"), run("0110", seed=1), run("0001", seed=2)]
    assert cells(publish.table(seeds)) == [["a", "100.00", "50.00 ± 25.00", "0.00"]]
    assert cells(publish.table(seeds, spread="interval"))[0][2] == "50.00 (6.76, 93.24)"


def test_a_repeated_seed_counts_once_by_its_lowest_accuracy():
    table = publish.table([run("1110"), run("1110"), run("1100"), run("1111", seed=1)])
    assert table.blocks[0].rows[0].attacks["PGD"][::3] == (0.75, 2)
    assert "the lowest accuracy is used" in str(table)


@pytest.mark.parametrize(
    "other",
    [
        lambda: run("0011", "odi", data_fingerprint="other"),
        lambda: run("001100", "odi", data_fingerprint="other"),
        lambda: run("0011", "odi", model_fingerprint="other"),
        lambda: run("0011", "odi", eps=0.1001),
        lambda: run("0011", "odi", norm="L2"),
        lambda: under(run("0011", "odi"), bounds=(0, 2)),
        lambda: under(run("0011", "odi"), mask=np.ones((1, 1), bool)),
        lambda: under(run("0011", "odi"), targets=np.ones(4, int)),
        lambda: under(run("0011", "odi"), surrogate="abc"),
    ],
)
def test_unlike_runs_are_never_pooled_and_can_be_told_apart(other):
    runs = [run("1100"), other()]
    assert [len(row[1]) for row in figures(*runs)] == [1, 1]
    assert all(row[2] for row in figures(*runs))
    first, second = (line[:-3] for line in cells(publish.table(runs)))
    assert first != second


def test_things_of_one_name_are_numbered():
    masked = [under(run("1100"), mask=np.array([[True], [True], [a], [not a]])) for a in (True, False)]
    assert [block.conditions[-2:] for block in publish.table(masked).blocks] == ["#1", "#2"]
    own = [run("1100", norm="mine", code=code) for code in "ab"]
    table = publish.table(own)
    assert (table.attacks, [b.norms[0][0] for b in table.blocks]) == (["PGD"], ["mine #1", "mine #2"])
    changed = [run("1100", attacks.pgd(step_size=size)) for size in (0.1, 0.2)]
    assert publish.table(changed).attacks == ["PGD, modified #1", "PGD, modified #2"]
    assert publish.table([with_outcomes([1], attack="Clean")]).attacks == ["Clean #1"]


def test_the_worst_case_over_norms():
    runs = [run("1110"), run("1101", norm="L2", eps=1.0), run("0111", "odi"), run("1111", model="b")]
    assert figures(*runs, over_norms=True)[-2:] == [("a", {"PGD": 0.5}, 0.25), ("b", {}, None)]
    runs.append(run("0000", eps=1.0))
    with pytest.raises(InputError, match="Linf has 2"):
        publish.table(runs, over_norms=True)
    assert figures(*runs, over_norms=True, eps={"linf": 0.1, "L2": 1})[-2][2] == 0.25
    with pytest.raises(InputError, match="No model here was"):
        publish.table([runs[0], under(runs[1], surrogate="abc")], over_norms=True)


def test_one_row_for_each_model_with_each_norm_and_their_union():
    a = [run("1110"), run("0111", "odi"), run("1101", norm="L2", eps=1.0)]
    b = [run("1110", model="b"), run("0111", model="b", norm="L2", eps=1.0), run("1111", model="c")]
    table = publish.table([*a, *b], by_norm=True, spread="none")
    assert table.attacks == ["Linf, eps = 0.1", "L2, eps = 1.0"]
    assert cells(table) == [
        ["a", "100.00", "50.00", "75.00", "25.00"],
        ["b", "100.00", "75.00†", "75.00", "50.00†"],
        ["c", "100.00", "100.00†", "–", "–"],
    ]
    assert table.records[0]["accuracy: Union"] == "25.00"
    assert r"& $\ell_\infty$, $\epsilon = 0.1$ & $\ell_2$, $\epsilon = 1.0$ & Union \\" in table.latex
    masked = publish.table([*a, under(a[0], mask=np.ones((1, 1), bool))], by_norm=True, spread="none")
    assert [line[-3:] for line in cells(masked)] == [["50.00", "75.00", "25.00"], ["75.00", "–", "–"]]


def test_curves_and_minimal_distances_count_at_each_radius():
    distances = np.array([0.05, 0.15, np.inf, np.inf])
    curve = run("0011", norm="L2", eps=0.2, radii=[0.1, 0.2], witness_distance=distances)
    minimal = with_distances([0.3, 0.3, 0.08, 0.15], model_fingerprint="a")
    assert figures(curve, minimal) == [
        ("a", {"PGD": 0.75, "Minimal distances": 0.75}, 0.5),
        ("a", {"PGD": 0.5, "Minimal distances": 0.5}, 0),
    ]
    assert figures(minimal, eps=0.5) == [("model", {"Minimal distances": 0}, 0)]
    assert publish.table([curve, run("1111", norm="L2")]).attacks == ["PGD (curve)", "PGD"]
    with pytest.raises(InputError, match="Give the radii"):
        publish.table([minimal, run("1111")])


def test_randomised_flagged_and_partial_runs():
    random = {"stochastic": True, "findings": [Finding("randomised", "")]}
    runs = [run("1100", robust_accuracy=0.45, **random), run("0110", "odi", robust_accuracy=0.4, **random)]
    table = publish.table([*runs, run("1111", model="b", partial=True)], spread="none")
    assert cells(table) == [["a", "100.00", "45.00‡", "40.00‡", "–"]]
    for note in ("flagged a: randomised", "no worst case", "Left out as unfinished: b under pgd (partial)"):
        assert note in str(table)


def test_a_sweep_gives_its_names_and_its_latest_cells_only(linear, tmp_path, capsys):
    eps = linear.half_eps("Linf")
    subjects = [
        Subject.of("-ours", linear.model, linear.images, linear.labels, eps),
        Subject("lost", lambda: 1 / 0, radii=(eps,)),
    ]
    sweep.sweep(subjects, [QUICK], out_dir=tmp_path, batch_size=BATCH_SIZE, progress=False)
    saved(run("1111", model="stale"), tmp_path / "cells/stale")
    assert main(["table", str(tmp_path), "--spread=none"]) == 0
    printed = capsys.readouterr().out
    assert cells(printed) == [["-ours", "90.00", f"{100 * linear.exact('Linf', eps).mean():.2f}"]]
    assert "Left out as unfinished: lost under mt-pgd" in printed
    with pytest.raises(InputError, match="has several models"):
        publish.table([tmp_path], names=["one"])


def test_names_stay_text(tmp_path):
    table = publish.table([run("1100"), run("1000", model="b")], tmp_path / "t.csv", names=["=1+1", "a|*b*"])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["model"], row["accuracy: PGD"], row["high: Clean"]) for row in csv.DictReader(file)]
    assert rows == [("'=1+1", "50.00", "100.00"), ("a|*b*", "25.00", "100.00")]
    assert r"| a\|\*b\* |" in table.markdown
    assert "<script" not in publish.table([run("1")], names=[MARKUP])._repr_html_()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_booktabs_alone(tmp_path):
    name = r"[1]\undefined{x}} $a^b_c$ & 50% #1 ~ ^^5c <|> (`Müller, β=6 λ Δ ≤ ∞ ϵ ą 模)" + '"'
    own = {"attack": name, "norm": name, "findings": [Finding(name, "")], "source": {"dataset": name}}
    odd = with_outcomes([1, 0], data_fingerprint="other", **own)
    runs = [run("1100"), run("0110", seed=1), run("1110", norm="L2"), run("1111", model="b")]
    runs += [under(odd, bounds=(-np.inf, np.arange(1, 6)))]
    publish.table(runs, tmp_path / "a.tex", names=[name] * 5, over_norms=True)
    publish.table([odd, *runs], tmp_path / "b.tex", by_norm=True)
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{a}\input{b}\end{document}"
    tables.write_text(tmp_path / "paper.tex", paper)
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-no-shell-escape", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run missing", "missing holds no report.json and no sweep.csv"),
        ("run old.csv", "old.csv is not a sweep's table: it has no column 'model'"),
        ("run --out=run/report.json", "ends in .tex or .md or .csv"),
        ("run --out=sweep.csv", "a sweep's own list"),
        ("run --spread=wide", "Choose from auto"),
        ("run --spread=seeds", "No figure has several seeds"),
        ("run --eps=0.2", "They are at Linf:0.1"),
        ("run --eps=Linf:0.1,0.2", "each norm one radius"),
        ("run --eps=nan", "finite radii"),
        ("run --name=a --name=b", "one name for each"),
        ("stopped", "no finished run"),
    ],
)
def test_mistakes_are_named_and_the_old_file_stays(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(run("1100"), tmp_path / "run")
    saved(run("1100", partial=True), tmp_path / "stopped")
    (tmp_path / "old.csv").write_text("old")
    assert main(["table", "--out=old.csv", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err
    assert (tmp_path / "old.csv").read_text() == "old"
