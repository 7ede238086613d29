"""The A3 paper's experiments, on the linear model."""

import csv
import dataclasses
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from absl import flags
from scipy import stats

import a3jax
from a3jax import paper
from a3jax.attacks import A3, adi_pgd, odi, r_adi_pgd
from a3jax.cli import options
from a3jax.core.settings import as_data
from a3jax.core.threat import Linf
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.model import Verdict
from a3jax.paper import comparisons, figures
from a3jax.paper.figures import AblatedA3
from a3jax.paper.wrappers import Screen, Screened
from experiments import reference, subjects
from tests.linear import Linear

FLAG_FILES = Path(__file__).parents[1] / "experiments/paper"
EPS = 8 / 255
NOT_TEX = r"$\oops$"


def load_linear():
    return Linear.make().model


def parsed(define_flags, *arguments):
    values = flags.FlagValues()
    define_flags(values)
    options.parse(values, arguments)
    return values


@pytest.fixture
def run_binary(linear, tmp_path, monkeypatch):
    """Runs a binary on a model that won't load and on the linear one, and returns the latter's rows."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    # This one needs no kernels beyond those that the experiments compile anyway.
    monkeypatch.setattr("a3jax.paper.grid._SCREENING_ATTACK", "pgd")
    np.savez(tmp_path / "test.npz", images=linear.images, labels=linear.labels)

    def run(name, *settings):
        binary = importlib.import_module(f"experiments.paper.{name}").BINARY
        models = [
            f"--model={__name__}:missing --name=bad",
            f"--model={__name__}:load_linear --name={NOT_TEX}",
        ]
        common = [f"--data={tmp_path}/test.npz", "--eps=8/255", f"--out={tmp_path}"]
        with pytest.raises(a3jax.InputError, match=r"bad: .*AttributeError"):
            binary.run(parsed(binary.define_flags, *models, *common, *settings))
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        rows = csv.DictReader((tmp_path / f"{name}.csv").read_text(encoding="utf-8").splitlines())
        return [{key: number(cell) for key, cell in row.items()} for row in rows if row["model"] == NOT_TEX]

    return run


def number(text):
    try:
        return float(text)
    except ValueError:
        return text


def percent(linear, eps):
    return round(100 * linear.exact("Linf", eps).mean(), 2)


def test_table1_has_each_attacks_accuracy_and_cost(run_binary, linear):
    (row,) = run_binary("table1", "--attacks=pgd")
    report = linear.evaluate(eps=EPS, attack="pgd")
    assert (row["n"], row["clean"], row["pgd"]) == (60, 90, round(100 * report.robust_accuracy, 2))
    assert (row["pgd forward"], row["pgd backward"]) == (report.forward_passes, report.backward_passes)


def test_table1_sets_published_figures_beside_ours(tmp_path):
    carmon = paper.Subject("carmon", lambda: 1 / 0, "Linf", (EPS,), {}, ("cifar10", "Carmon2019Unlabeled"))
    other_radius = dataclasses.replace(carmon, name="other radius", radii=(0.031,))
    row, unpublished = paper.table1([carmon, other_radius], tmp_path, progress=False)
    columns = ("clean", "pgd", "odi", "autoattack", "a3", "a3 in Table 1", "a3 backward")
    assert [row[f"published {name}"] for name in columns] == [
        89.69,
        60.64,
        59.44,
        59.53,
        59.43,
        59.42,
        2.01e6,
    ]
    assert unpublished["published a3"] is None


def test_table2_has_the_three_starts(run_binary, linear):
    (row,) = run_binary("table2", "--restarts=3", "--steps=1", "--odi_steps=1")
    assert list(row)[5:8] == ["r-adi", "odi", "adi"]
    attacks = r_adi_pgd(1, 3, 1), odi(1, 3, 1), adi_pgd(1, 3, 1)
    reports = [linear.evaluate(eps=EPS, attack=attack) for attack in attacks]
    for attack, report in zip(attacks, reports, strict=True):
        assert row[attack.name] == round(100 * report.robust_accuracy, 2)
    reversed_, _, adaptive = (report.robust for report in reports)
    gained, lost = int(np.sum(adaptive & ~reversed_)), int(np.sum(reversed_ & ~adaptive))
    assert row["adi - r-adi"] == gained - lost != 0
    assert row["adi - r-adi p"] == pytest.approx(stats.binomtest(gained, gained + lost).pvalue, rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_the_paired_test_is_that_of_listing_every_choice_of_signs(seed):
    first, second = np.random.default_rng(seed).random((2, 5, 9)) < [[[0.4]], [[0.6]]]
    means = first.mean(axis=0), second.mean(axis=0)
    listed = stats.permutation_test(
        (first.sum(axis=0) - second.sum(axis=0),), np.sum, permutation_type="samples", n_resamples=np.inf
    )
    error = 9 * stats.sem(means[0] - means[1], ddof=0)
    assert paper.paired_difference(first, second) == pytest.approx(
        (listed.statistic / 5, error, listed.pvalue)
    )


def test_seeds_that_repeat_each_other_add_no_evidence():
    # Six images differ, all the same way. Two of the 64 choices of signs are as extreme.
    first, second = np.arange(100) < 50, np.arange(100) < 56
    once = paper.paired_difference(first, second)
    assert (once.images, once.p_value) == pytest.approx((-6, 2 / 64))
    assert paper.paired_difference([first] * 20, [second] * 20) == pytest.approx(once)
    assert paper.paired_difference(first, first) == (0, 0, 1)
    with pytest.raises(a3jax.InputError, match="one shape"):
        paper.paired_difference([first] * 2, [second] * 3)


def test_a_screen_changes_neither_the_other_images_nor_the_passes(linear):
    attack = adi_pgd(1, 3, 1)
    whole = linear.evaluate(eps=EPS, attack=attack)
    screen = Screen.of(whole, 2)
    screened = linear.evaluate(eps=EPS, attack=Screened(attack, screen))
    kept = whole.robust & ~screen.set_aside
    assert kept.sum() == 2
    assert whole.best_margin[kept].min() >= whole.best_margin[screen.set_aside].max()
    assert (screened.robust == whole.robust).all()
    assert screened.best_margin == pytest.approx(whole.best_margin, abs=1e-5)
    assert screened.forward_passes - screened.padding_passes == whole.forward_passes - whole.padding_passes
    # Each restart takes three passes, and those of the images set aside never reach a device.
    assert screened.forward_passes - sum(screened.passes_by_device) == 9 * screen.set_aside.sum() > 0
    assert "were not run" in "".join(screened.notes)
    # A saved run knows its screen by these.
    assert as_data(Screen.of(whole, 2)) == as_data(screen) != as_data(Screen.of(whole, 3))


def test_a_table_has_the_mean_of_all_seeds_or_none(monkeypatch, tmp_path):
    def cell(attack, robust):
        known = {"model": "m", "attack": attack, "n": 100, "clean_accuracy": 0.9, "findings": ""}
        return known | {"status": "done" if robust else "failed", "robust_accuracy": robust, "error": "Lost."}

    cells = [cell("r-adi", 0.5), cell("r-adi", None), cell("odi", 0.5), cell("odi", 0.53)]
    monkeypatch.setattr("a3jax.sweep.sweep", lambda *_, **settings: cells)
    (row,) = paper.table2([paper.Subject("m", pytest.fail, radii=(EPS,))], tmp_path, seeds=[0, 1])
    assert (row["r-adi"], row["odi"], row["spread"], row["error"]) == (None, 51.5, 3, "Lost.")


def test_table3_has_four_attacks_in_three_forms(run_binary, linear):
    rows = run_binary("table3", "--restarts=2", "--steps=1", "--odi_steps=1", "--screen=8")
    for row in rows:
        assert row["with ADI - alone"] == round((row["with ADI"] - row["alone"]) * 60 / 100)
    assert [row["attack"] for row in rows] == ["i-fgsm", "pgd", "odi", "mt-pgd"]
    assert all(percent(linear, EPS) <= row[form] < 90 for row in rows for form in comparisons.TABLE3_COLUMNS)
    # One step from the clean image follows the gradient of the likeliest wrong class.
    w, logits = linear.params["w"].T, linear.logits(linear.images)
    rival = np.where(np.eye(10, dtype=bool)[linear.labels], -np.inf, logits).argmax(1)
    moved = linear.images + EPS * np.sign(w[rival] - w[linear.labels]).reshape(linear.images.shape)
    standing = (linear.logits(moved.clip(0, 1)).argmax(1) == linear.labels) & linear.exact("Linf", 0)
    assert rows[0]["alone"] == round(100 * standing.mean(), 2)


def test_osd_gets_the_restarts_that_its_savings_pay_for():
    # 1 + 0.9 + 0.8 + 0.7 + 0.6 + 0.5 + 0.4 = 4.9, and the next share is 0.3.
    assert comparisons.with_osd_at_equal_cost(adi_pgd(restarts=5)).restarts == 7
    assert comparisons.with_osd_at_equal_cost(adi_pgd(restarts=1)).restarts == 1


def test_figure1_finds_directions_away_from_the_true_class(run_binary, linear):
    (row,) = run_binary("figure1", "--restarts=20", "--steps=2", "--odi_steps=1", "--screen=8")
    assert row["successes"] == linear.exact("Linf", 0).sum() - linear.exact("Linf", EPS).sum()
    assert row["true"] < 0 < row["reached"]
    t = row["reached"] / row["reached standard error"]
    assert row["reached p"] == pytest.approx(2 * stats.t.sf(t, row["successes"] - 1), rel=0.06)


def test_a_screen_needs_a_folder_and_a_count(tmp_path):
    unloaded = [paper.Subject("m", pytest.fail, radii=(EPS,))]
    with pytest.raises(a3jax.InputError, match="Give an out_dir"):
        paper.figure1(unloaded, screen=100)
    with pytest.raises(a3jax.InputError, match="at least 0"):
        paper.table2(unloaded, tmp_path, screen=-1)


def test_figure2_ranks_the_breakable_images(run_binary, linear):
    # With progress on, the attack's rounds are also walked for a forecast, which must leave no rows.
    rows = run_binary("figure2", "--restarts=20", "--steps=2", "--odi_steps=1")
    assert [row["iterations"] for row in rows] == list(range(0, 61, 3))
    margins, robust = linear.worst_margins("Linf", 0), linear.exact("Linf", EPS)
    order = [image for image in np.argsort(-margins) if margins[image] < 0]
    ranks = [100 * place / len(order) for place, image in enumerate(order, 1) if not robust[image]]
    assert (rows[0]["unbroken"], rows[0]["breakable"]) == (54, len(ranks))
    expected = pytest.approx([np.median(ranks), ranks[-1]], abs=0.006)
    assert [rows[0]["median rank"], rows[0]["lowest rank"]] == expected
    assert (rows[0]["in top 60%"], rows[0]["rose"], rows[0]["sank"]) == (sum(r <= 60 for r in ranks), 0, 0)
    assert (rows[-1]["unbroken"], rows[-1]["breakable"]) == (robust.sum(), 0)


def test_a_rank_rises_only_by_passing_an_unbroken_image():
    # Images 0 and 1 have fallen. Of the breakable, 2 is where it was, 5 has passed 4, and 7 has passed 6.
    breakable = np.isin(np.arange(8), [0, 1, 2, 5, 7])
    row = figures._ranks(np.array([2, 3, 5, 4, 7, 6]), np.arange(8), breakable)
    assert (row["rose"], row["sank"], row["p"], row["median rank"]) == (2, 0, 0.5, 50)


def test_figure3_descends_from_clean_to_exact(run_binary, linear, tmp_path):
    rows = run_binary("figure3", "--baseline=pgd", "--gradients=60")
    rows, tests = ([row for row in rows if bool(row["against"]) == wanted] for wanted in (False, True))
    assert {row["attack"] for row in rows} == {"pgd", "adi", "adi+osd"}
    for attack in ("adi", "adi+osd"):
        iterations, robust = np.array(
            [[r["iterations"], r["robust"]] for r in rows if r["attack"] == attack]
        ).T
        assert (iterations[0], robust[0], round(robust[-1], 2)) == (0, 90, percent(linear, EPS))
        assert (np.diff(iterations) > 0).all()
        assert (np.diff(robust) <= 0).all()
    assert len(tests) == 3
    for test in tests:
        ours, theirs = (
            min(row["robust"] for row in rows if row["attack"] == attack)
            for attack in (test["attack"], test["against"])
        )
        assert test["difference"] == round((ours - theirs) * 60 / 100)
    # Both stop within one restart, of 74 steps at most, once they have taken 60 gradients for each image.
    reports = [a3jax.load_report(folder) for folder in tmp_path.glob("cells/*-adi*")]
    assert [60 <= (r.forward_passes - r.padding_passes) / r.n < 140 for r in reports] == [True, True]


def test_figure3_ablates_only_the_discarding(linear):
    logits = linear.logits(linear.images)
    ledger = Ledger(
        Problem(Linf(EPS), 60, 10), linear.labels, Verdict(logits, linear.labels, np.ones(60)), logits
    )
    full, without, released = (
        list(attack.rounds(ledger)) for attack in (AblatedA3(), AblatedA3(discards=False), A3())
    )
    assert [r.kernels for r in full] == [r.kernels for r in without] == [r.kernels for r in released]
    assert [len(r.ids) for r in full[3:11]] == [60, 42, 36, 30, 24, 18, 12, 6]
    assert {len(r.ids) for r in without} == {60}


def chosen_by(flag_file, *arguments):
    def define_flags(values):
        subjects.define_flags(values)
        flags.DEFINE_string("out", None, "", values)

    return subjects.chosen(parsed(define_flags, f"--flagfile={FLAG_FILES / flag_file}", *arguments))


def test_the_zoo_flag_file_names_every_zoo_model_of_table_1():
    wanted = [row for row in comparisons.published_results() if row["in_table1"] == "1"]
    assert len(wanted) == 47
    chosen = chosen_by("zoo.flags")
    assert [subject.published_as for subject in chosen] == [
        (r["dataset"], r["model"]) for r in wanted if r["model"]
    ]
    assert all("autoattack" in comparisons.published_figures(subject) for subject in chosen)


def test_the_demo_flag_file_loads():
    (subject,) = chosen_by("demo.flags")
    assert (subject.eps, subject.load()[1].shape) == (0.15, (100, 28, 28, 1))


def test_reference_models_bring_their_weights_data_and_radius(tmp_path):
    (tmp_path / "models").mkdir()
    for name in reference.MODELS:
        (tmp_path / "models" / f"{name}.pt").touch()
    arguments = [f"--reference_dir={tmp_path}", "--model=reference --n=9"]
    mine = "--model=mnist_trades --checkpoint=mine.pt --data=mine.npz --eps=0.3"
    trades, *others, retrained = subjects.chosen(parsed(subjects.define_flags, *arguments, mine))
    assert (len(others), others[-1].eps, others[-1].source["n"]) == (5, 8 / 255, 9)
    assert others[-1].source["data"] == str(tmp_path / "data/cifar10_test.npz")
    assert (comparisons.published_figures(trades)["a3"], comparisons.published_figures(retrained)) == (
        92.71,
        {},
    )
    assert len(chosen_by("reference.flags", f"--reference_dir={tmp_path}")) > 1
