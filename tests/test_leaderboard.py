"""The leaderboard's tables and ranks, and both pages in a browser."""

import csv
import json
import shutil

import numpy as np
import pytest

from a3jax import Finding, InputError, attacks, publish, robustbench, zoo
from a3jax.cli.main import main
from a3jax.evaluation.reports.report import AttackShare
from a3jax.publish import data_sets
from a3jax.robustbench import entries
from tests.saved_runs import (
    BATCH_SIZE,
    MARKUP,
    Page,
    cifar10_run,
    linear_run,
    saved,
    under,
    with_distances,
    with_outcomes,
)

CIFAR10_LINF = "CIFAR-10 · L∞, ε = 8/255"


@pytest.fixture
def own_rows(tmp_path):
    """The user's rows, each with its table."""

    def write(*runs, **options):
        boards = publish.write_leaderboard(runs, tmp_path / "board.csv", **options)
        return [(board, row) for board in boards for row in board.rows if row.own]

    return write


def published_above(accuracy, dataset="cifar10", threat_model="Linf"):
    return sum(entry.best_known_accuracy > accuracy for entry in zoo.entries(dataset, threat_model))


def corruptions_entry(folder, **edits):
    fingerprint = data_sets.fingerprints()["cifar10", 10_000]
    figures = {"eps": None, "clean_acc": "95.00", "corruptions_acc": "92.00", "data_fingerprint": fingerprint}
    entries.write_entry(folder, entries.new_entry("mine", "cifar10", "corruptions", 10_000, [], **figures))
    path = folder / entries.ENTRY
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    return str(folder)


def test_the_published_tables_rank_by_best_known_accuracy(tmp_path):
    boards = publish.write_leaderboard([], tmp_path / "board.html")
    assert [len(board.rows) for board in boards] == [76, 38, 30, 21, 17, 12, 12]
    assert boards[0].title == CIFAR10_LINF
    rows = {row.name: row for row in boards[0].rows}
    flagged = rows["Kang2021Stable"]
    assert (flagged.autoattack, flagged.best_known) == (0.7128, 0.642)
    assert flagged.rank == published_above(0.642) + 1 > published_above(0.7128) + 1
    assert [row for board in boards for row in board.rows if row.flags] == [flagged]
    assert rows["Zhang2019Theoretically"].remarks == ("At ε = 0.031",)
    assert rows["Standard"].rank == 76


@pytest.mark.parametrize("attack", ["autoattack", "a3-plus"])
def test_a_run_takes_its_place_and_shares_a_tied_rank(attack, own_rows):
    ((board, row),) = own_rows(cifar10_run(5953, attack))
    carmon = next(row for row in board.rows if row.name == "Carmon2019Unlabeled")
    assert (board.title, board.ranked) == (CIFAR10_LINF, 77)
    assert row.rank == carmon.rank == published_above(0.5953) + 1
    assert row.autoattack == (pytest.approx(0.5953) if attack == "autoattack" else None)


@pytest.mark.parametrize(
    ("fields", "departure"),
    [
        ({"n": 1000}, "on 1,000 images, not 10,000"),
        ({"attack": "pgd"}, "its attack is not a full evaluation"),
        ({"attack": attacks.A3Plus(budget=20)}, "its attack is not a full evaluation"),
        ({"stochastic": True}, "the model is randomised"),
        ({"data_fingerprint": "other"}, "its images are not the standard ones in their order"),
    ],
)
def test_a_figure_by_another_protocol_is_shown_without_a_rank(fields, departure, own_rows):
    ((board, row),) = own_rows(cifar10_run(9900, **fields), dataset="CIFAR-10")
    assert (board.title, row.rank, row.departures) == (CIFAR10_LINF, None, (departure,))
    assert [row.rank for row in board.rows[:2]] == [None, 1]


def test_a_partial_run_has_no_figure_even_beside_an_entry(tmp_path, own_rows, capsys):
    folder = saved(cifar10_run(9876, partial=True), tmp_path / "run")
    entries.write_entry(folder, entries.attack_entry(cifar10_run(9876), "mine", "cifar10"))
    ((board, row),) = own_rows(folder)
    assert (row.rank, row.best_known, row.autoattack, board.rows[-1]) == (None, None, None, row)
    assert main(["leaderboard", folder, f"--out={tmp_path}/board.html"]) == 0
    for text in (capsys.readouterr().out, *(path.read_text("utf-8") for path in tmp_path.glob("board.*"))):
        assert "the run is partial" in text
        assert "98.76" not in text


def test_runs_of_one_model_are_joined_image_by_image(own_rows):
    other = cifar10_run((np.arange(10_000) >= 100) & (np.arange(10_000) < 7000), "pgd")
    rows = [row for _, row in own_rows(cifar10_run(6000), other, cifar10_run(5000, model="b"))]
    assert [(row.name, row.autoattack, row.best_known) for row in rows] == [("a", 0.6, 0.59), ("b", 0.5, 0.5)]
    assert rows[0].rank == published_above(0.59) + 1


def test_a_joined_row_is_named_as_in_a_table(tmp_path, own_rows):
    folders = [saved(cifar10_run(60, name, n=100, source={}), tmp_path / name) for name in ("a3", "pgd")]
    ((_, row),) = own_rows(*folders, names=["", "Ours"])
    assert row.name == publish.table(folders, names=["", "Ours"]).blocks[0].rows[0].model == "Ours"


def test_a_run_that_was_cut_short_leaves_the_others_their_rank(own_rows):
    whole = cifar10_run(30, "a3-plus", n=50, eps=0.01)
    cut_short = cifar10_run(30, "a3-plus", "b", n=100, eps=0.01, cut_short=True)
    assert [(board.n, row.rank) for board, row in own_rows(whole, cut_short)] == [(50, 1), (50, None)]


def test_an_outside_attack_lowers_the_best_known_accuracy_only(own_rows):
    report = cifar10_run(
        5000, shares=[AttackShare("outside:x", 1000, 0, 0, 0)], findings=[Finding("loop", "")]
    )
    ((_, row),) = own_rows(report)
    assert (row.autoattack, row.best_known, row.flags) == (0.6, 0.5, ("loop",))


def test_other_radii_and_other_images_get_their_own_tables(own_rows):
    distances = np.repeat([np.inf, 0.03, 0.01], [5000, 2000, 3000])
    curve = cifar10_run(5000, radii=[4 / 255, 8 / 255], witness_distance=distances)
    foggy = with_outcomes(
        [1] * 3, source={"dataset": "cifar10", "corruption": "fog"}, eps=8 / 255, radii=[8 / 255]
    )
    found = {board.title: row for board, row in own_rows(curve, linear_run())}
    assert (found[CIFAR10_LINF].best_known, found[CIFAR10_LINF].autoattack) == (0.5, 0.5)
    smaller = found["CIFAR-10 · L∞, ε = 4/255"]
    assert (smaller.rank, smaller.best_known, smaller.autoattack) == (1, 0.7, None)
    assert sum(title.startswith("Other data: 60 images") for title in found) == 1
    ((board, _),) = own_rows(foggy, dataset="cifar10")
    assert board.title.startswith("Other data: 3 images of CIFAR-10 (corruption fog)")


def test_benchmark_entries_are_placed(tmp_path, own_rows):
    entries.write_entry(tmp_path / "alone", entries.attack_entry(cifar10_run(6100), "sent", "cifar10"))
    folder = corruptions_entry(tmp_path / "corrupted", architecture="ViT-B")
    (_, attacked), (board, corrupted) = own_rows(tmp_path / "alone" / entries.ENTRY, folder)
    assert (attacked.name, attacked.best_known, attacked.rank) == ("sent", 0.61, published_above(0.61) + 1)
    assert (board.title, corrupted.architecture, corrupted.rank) == (
        "CIFAR-10 · common corruptions",
        "ViT-B",
        2,
    )


@pytest.mark.parametrize(
    ("conditions", "reason"),
    [
        ({"bounds": (0, 2)}, "inputs in [0, 2]"),
        ({"mask": np.ones((1, 1), bool)}, "a mask that lets 100% of the input change"),
        ({"targets": np.ones(10_000, int)}, "a given target class for each image"),
        ({"surrogate": "abc"}, "gradients from a surrogate model"),
    ],
)
def test_a_run_with_conditions_is_neither_ranked_nor_joined(conditions, reason, own_rows):
    other = under(cifar10_run(100), **conditions)
    (_, usual), (_, row) = own_rows(cifar10_run(6000), other)
    assert (usual.best_known, usual.rank) == (0.6, published_above(0.6) + 1)
    assert (row.rank, row.autoattack, row.departures) == (None, None, (f"it was run with {reason}",))
    entry = entries.attack_entry(other, "a", "cifar10")
    assert ("autoattack_acc" in entry, reason in entry["footnote"]) == (False, True)


def test_custom_norms_and_minimal_distances_are_not_ranked(own_rows):
    ((_, row),) = own_rows(cifar10_run(100, "a3-plus", norm="L0"))
    assert (row.rank, row.departures) == (None, ("its norm is not a standard one",))
    fingerprint = data_sets.fingerprints()["cifar10", 10_000]
    ((_, row),) = own_rows(with_distances([0.2, 0.4, 0.6, 0.8] * 2500, data_fingerprint=fingerprint))
    assert (row.rank, row.eps, row.best_known) == (None, 0.5, 0.5)
    assert "it is a search for minimal distances" in row.departures


def test_a_real_benchmark_with_an_outside_attack_merged_in(linear, tmp_path, own_rows):
    eps, weak = linear_run().eps, attacks.mt_pgd(steps=1, restarts=1, targets=1)
    data = linear.images, linear.labels
    options = {"dataset": "toy", "model_name": "Linear", "out_dir": tmp_path / "run", "progress": False}
    before = robustbench.benchmark(
        linear.model, data=data, eps=eps, attack=weak, batch_size=BATCH_SIZE, **options
    )
    robustbench.merge(tmp_path / "run", linear.model, linear_run().adversarial, name="Exact")
    ((board, row),) = own_rows(tmp_path / "run")
    assert (board.dataset, row.name) == ("toy", "Linear")
    assert row.best_known == linear.exact("Linf", eps).mean() < before.robust_accuracy
    assert publish.paper_text(tmp_path / "run").methods.count("Exact") == 1


@pytest.mark.parametrize(
    "edit", [{"clean_acc": "95,0"}, {"corruptions_acc": "920"}, {"threat_model": "x"}, {"n_examples": "all"}]
)
def test_a_damaged_entry_is_refused_by_its_field(edit, tmp_path, own_rows):
    with pytest.raises(InputError, match=f"model_info.json can't be used: {next(iter(edit))} is"):
        own_rows(corruptions_entry(tmp_path, **edit))


def test_names_stay_text_in_the_page_and_the_csv(tmp_path):
    runs = [corruptions_entry(tmp_path / "run", architecture=MARKUP, footnote=MARKUP), linear_run()]
    for out in ("board.html", "board.csv"):
        publish.write_leaderboard(runs, tmp_path / out, names=["=1+1", MARKUP], dataset=MARKUP, title=MARKUP)
    page = Page(tmp_path / "board.html")
    assert (len(page.all("script")), page.all("img")) == (1, [])
    assert [cell.get("data-value") for cell in page.all("td")].count(MARKUP) == 2
    with (tmp_path / "board.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 208
    assert [row["name"] for row in rows if row["yours"] == "True"] == ["'=1+1", MARKUP]


@pytest.fixture
def tab():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright and chromium")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        tab, errors = driver.chromium.launch(executable_path=chromium, args=offline).new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.on("console", lambda message: errors.append(message))
        yield tab
        assert errors == []


def test_both_pages_in_a_browser(tab, tmp_path):
    publish.write_report(linear_run(), tmp_path / "report.html", name=MARKUP)
    tab.goto((tmp_path / "report.html").as_uri())
    assert tab.inner_text("h1") == MARKUP
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [4] * 36

    runs = [cifar10_run(900, "a3-plus"), cifar10_run(1, model="b", partial=True)]
    publish.write_leaderboard(runs, tmp_path / "board.html", names=[MARKUP, "stopped"])
    tab.goto((tmp_path / "board.html").as_uri())
    assert (tab.title(), tab.inner_text("#count")) == ("Robustness leaderboard", "208 entries")

    def shown(column, table=".board"):
        cells = tab.locator(f"{table} tbody tr:visible td:nth-child({column})")
        return cells.evaluate_all("cells => cells.map(cell => cell.dataset.value)")

    figures = sorted([0.09, *(entry.best_known_accuracy for entry in zoo.entries("cifar10", "Linf"))])
    for expected in (figures, figures[::-1]):
        tab.click("#table-1 >> text=Best known")
        assert shown(6, "#table-1") == [*map(str, expected), ""]
    tab.click("#table-1 >> th >> text=Rank")
    assert [int(rank) for rank in shown(1, "#table-1")[:-1]] == sorted(map(int, shown(1, "#table-1")[:-1]))
    tab.click("#table-1 >> th >> text=Model")
    assert shown(2, "#table-1")[1].startswith("Addepalli")

    for words, names in {
        "carmon": ["Carmon2019Unlabeled"],
        "FLAGGED": ["Kang2021Stable"],
        "yours": [MARKUP, "stopped"],
        "imagenet linf xcit-s": ["Debenedetti2022Light_XCiT-S12"],
        "(.*": [],
    }.items():
        tab.fill("#search", words)
        assert shown(2) == names
    tab.fill("#search", "")
    tab.select_option("#table", label="CIFAR-10 · L2, ε = 0.5")
    assert tab.inner_text("#count") == "21 entries"
