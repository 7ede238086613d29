"""The commands that publish a run, from end to end."""

import dataclasses
import functools
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from a3jax import InputError, attacks, demo, evaluate, publish
from a3jax.cli.main import main
from tests.linear import QUICK
from tests.saved_runs import (
    BATCH_SIZE,
    Page,
    cifar10_run,
    linear_run,
    saved,
    with_distances,
)


def test_the_command_gives_the_exact_figures_in_every_form(linear, tmp_path, capsys):
    folder = saved(linear_run(), tmp_path / "my_run")
    robust = f"{100 * linear.exact('Linf', linear_run().eps).mean():.2f}"
    assert main(["report", folder]) == 0
    printed, page = capsys.readouterr().out, Page(tmp_path / "my_run/report.html")
    assert re.search(rf"^my\\_run & \$\\ell_\\infty\$, .* & 60 & 90\.00 & {robust} \\\\$", printed, re.M)
    assert re.search(rf"^\| my_run +\| Linf, .*\| 90\.00 +\| {robust} +\|$", printed, re.M)
    assert "multi-targeted PGD (Gowal et al., 2019), 12 steps, 9 runs over 9 targets" in printed
    assert r"PGD~\cite{gowal2019alternative}" in printed
    assert "@article{gowal2019alternative," in printed
    assert f"Robust accuracy{robust}%" in page.text
    assert "Not a full evaluation" in page.text
    assert "no reason to distrust" not in page.text


def test_minimal_distances_get_their_median_and_no_robust_accuracy_at_the_limit(tmp_path, capsys):
    folder = saved(with_distances([0.5, 1, 2, 4, np.inf]), tmp_path / "run")
    assert main(["report", folder, f"--charts={tmp_path}"]) == 0
    printed, page = capsys.readouterr().out, Page(tmp_path / "run/report.html")
    assert r"run & $\ell_2$ & Minimal distances & 5 & 100.00 & 2 \\" in printed
    assert "the 5 correctly classified images was 2. No adversarial image was found for 1 of them" in printed
    assert "Median distance2" in page.text
    assert "= 9" not in page.text + printed
    assert len(page.all("svg")) == 1
    pdf = (tmp_path / "accuracy_vs_eps.pdf").read_bytes()
    assert (pdf[:5], b"/FontFile2" in pdf, b"/Type3" in pdf) == (b"%PDF-", True, False)
    assert ElementTree.parse(tmp_path / "accuracy_vs_eps.svg").getroot().tag.endswith("svg")


@dataclasses.dataclass(frozen=True)
class Stopped(attacks.Restarts):
    def rounds(self, ledger):
        for round_ in super().rounds(ledger):
            yield round_
            if ledger.searched.any():
                raise KeyboardInterrupt


def test_a_partial_run_gives_no_figure(linear, tmp_path, capsys):
    folder = str(tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        linear.evaluate(attack=Stopped(**vars(QUICK)), batch_size=BATCH_SIZE, out_dir=folder)
    assert main(["report", folder]) == 1
    printed, page = capsys.readouterr(), Page(tmp_path / "run/report.html")
    assert (printed.out, "is partial" in printed.err) == ("", True)
    assert "Robust accuracyUnfinished" in page.text
    assert "No findings" not in page.text
    assert not page.all("pre")
    with pytest.raises(InputError, match="is partial"):
        publish.compare(linear_run(), folder)


def test_a_run_that_its_budget_cut_short_says_so_everywhere(tmp_path):
    run = cifar10_run(600, attacks.A3Plus(budget=20), cut_short=True)
    text, table = publish.paper_text(run), publish.table([run], spread="none")
    publish.write_leaderboard([run], tmp_path / "board.csv")
    board = (tmp_path / "board.csv").read_text(encoding="utf-8")
    for words in (
        *text[:4],
        table.markdown,
        table.latex,
        str(table.records),
        board,
        publish.compare(run, run),
    ):
        assert "cut short" in str(words)
    assert "6.00§" in table.markdown
    assert "cut short" not in str(publish.table([cifar10_run(600, attacks.A3Plus(budget=20))]))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("report missing", "missing holds no report.json"),
        ("report run --out=run/report.json", "ends in .html"),
        ("report run --examples=-1", "number of examples"),
        ("report run --classes=two.txt", "2 class names, and the model has 10"),
        ("report run --charts=a.pdf", "Name a folder"),
        ("compare run", "DIR is missing"),
        ("compare run run --name=a", "one name for each of the 2 runs"),
        ("leaderboard run missing", "missing holds no report.json"),
        ("leaderboard --out=sweep.csv", "a sweep's own list"),
        ("leaderboard --out=run", "ends in .html or .csv"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(command, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(linear_run(), tmp_path / "run")
    (tmp_path / "two.txt").write_text("cat\ndog\n")
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_the_manuals_examples_run(linear, tmp_path, monkeypatch, capsys):
    # The demo's network takes long to compile.
    monkeypatch.setattr(demo, "load_model", lambda: linear.model)
    monkeypatch.setattr(demo, "load_digits", lambda: (linear.images, linear.labels))
    monkeypatch.setattr("a3jax.evaluate", functools.partial(evaluate, batch_size=BATCH_SIZE))
    manual = (Path(__file__).parents[1] / "docs/publishing.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    saved(cifar10_run(400, n=1000), tmp_path / "runs/baseline")
    saved(cifar10_run(450, n=1000, model="b"), tmp_path / "runs/ours")
    (commands, *_), blocks = (re.findall(rf"```{kind}\n(.*?)```", manual, re.S) for kind in ("sh", "python"))
    code = "\n".join(blocks)
    assert [main(line.split()[1:]) for line in commands.splitlines()] == [0] * 5
    printed = capsys.readouterr().out
    assert "B is the more robust" in printed
    assert "the first 1,000 of the 10,000 CIFAR-10 test images" in printed
    exec(code, {})
    assert "20 steps of 0.25 eps" in capsys.readouterr().out
