"""A run's page, its text for a paper, and comparisons."""

import base64
import dataclasses
import functools
import io
import itertools
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from a3jax import Finding, InputError, attacks, demo, evaluate, publish
from a3jax.attacks import baselines
from a3jax.cli.main import main
from a3jax.core.images import Images
from a3jax.data import load_npz
from a3jax.evaluation.reports.report import AttackShare
from a3jax.publish import charts, curves, data_sets
from a3jax.publish.attack_names import attack_label, is_thorough, own_attacks
from tests.linear import QUICK
from tests.saved_runs import (
    BATCH_SIZE,
    MARKUP,
    Page,
    attacked_by,
    changed,
    cifar10_run,
    linear_run,
    saved,
    under,
    varied,
    with_distances,
    with_outcomes,
)


@pytest.fixture
def no_charts(monkeypatch):
    """They take most of a page's time."""
    monkeypatch.setattr(charts, "inline", lambda *_: {charts.PASSES: "", charts.CLASSES: ""})


def page_of(report, tmp_path, **options):
    return Page(publish.write_report(report, tmp_path / "page.html", **options))


def pictures(page):
    return [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))))
        for image in page.all("img")
    ]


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


@pytest.mark.parametrize(
    ("fields", "reassures"),
    [({}, True), ({"cut_short": True}, False), (attacked_by(attacks.A3Plus(budget=20)), False)],
)
def test_only_a_full_evaluation_is_said_to_be_beyond_doubt(fields, reassures, tmp_path, no_charts):
    text = page_of(varied(**attacked_by("a3-plus") | fields), tmp_path).text
    assert ("no reason to distrust" in text) == reassures
    assert ("Not a full evaluation" in text or "Cut short" in text) != reassures


def test_the_conditions_are_stated_and_the_pictures_follow_the_bounds(linear, tmp_path, no_charts):
    arrays = {name: 4 * getattr(linear_run(), name) - 1 for name in ("adversarial", "originals")}
    mask = np.arange(4).reshape(1, 4, 1, 1) < 1
    report = under(varied(**arrays), "abc", bounds=(-1, 3), mask=mask, targets=(linear.labels + 1) % 10)
    page, text = page_of(report, tmp_path, examples=1), publish.paper_text(report)
    notice = page.text.partition("Not a standard threat model")[2][:300]
    for words in (notice, text.methods, text.latex_methods, text.latex_row, text.markdown_row):
        assert re.search(r"inputs in \S*-1, 3.* 25\\?% of the input.* target class.* surrogate model", words)
    assert "[0, 1]" not in page.text
    clean = np.rint(255 * linear.images[np.argmax(report.status == "broken")])
    np.testing.assert_array_equal(pictures(page)[0], clean)

    unbounded = under(varied(**arrays), bounds=(-np.inf, np.inf))
    shown = np.array(pictures(page_of(unbounded, tmp_path, examples=1))[::2])
    assert (shown.min(), shown.max()) == (0, 255)


def test_a_custom_norm_is_named_and_leaves_the_attack_unmodified():
    fields = attacked_by("a3") | {"code": "0123abcd"}
    assert (
        r"& my\_norm, $\epsilon = 0.5$ & A3 &"
        in publish.paper_text(varied(norm="my_norm", eps=0.5, radii=[0.5], **fields)).latex_row
    )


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


@pytest.mark.parametrize("distances", [[np.inf], [0.1]])
def test_a_page_for_one_distance_or_none(distances, tmp_path):
    assert (
        f"Median distance{'unknown' if distances[0] > 1 else 0.1}"
        in page_of(with_distances(distances), tmp_path).text
    )


def test_accuracy_is_drawn_against_eps():
    def line(report):
        return charts.draw(report, ["0"])[charts.EPS].axes[0].lines[0].get_xydata().tolist()

    assert line(with_distances([1, 1, 3, np.inf])) == [[0, 100], [1, 50], [3, 25]]
    distances, radii = np.array([1, 6, 7, np.inf]) / 255, [4 / 255, 8 / 255]
    curve = with_outcomes([0, 0, 0, 1], eps=radii[1], radii=radii, witness_distance=distances)
    assert line(curve) == [[0, 100], [4, 75], [8, 25]]
    assert charts.EPS not in charts.draw(with_outcomes([1]), ["0"])


@pytest.mark.parametrize("count", [10, 20, 1000])
def test_the_chart_of_classes_stays_readable(count):
    labels = np.arange(2 * count) // 2
    report = with_outcomes((labels % 2 == 0) | (labels >= count // 2), labels=labels, classes=count)
    with charts._style():
        figure = charts.draw(report, [f"a long name {c}" for c in range(count)])[charts.CLASSES]
        figure.draw_without_rendering()
    (axes,) = figure.axes
    if count == 1000:
        heights = axes.collections[1].get_paths()[0].vertices
        assert len(heights) < 300
        assert heights[heights[:, 1] > 99, 0].min() == 260  # a quarter have no robust image
    elif count == 20:
        boxes = [label.get_window_extent() for label in axes.get_yticklabels()]
        assert not any(box.overlaps(other) for box, other in itertools.pairwise(boxes))
        assert [label.get_text()[12:] for label in axes.get_yticklabels()[:5]] == list("13579")
    else:
        assert [bar.get_height() for bar in axes.containers[1]] == [100, 0, 100, 0, *[100] * 6]


def test_several_runs_share_a_chart_for_each_norm(tmp_path, monkeypatch):
    distances = np.array([0.05, 0.15, np.inf, np.inf])
    curve = with_outcomes([0, 0, 1, 1], norm="L2", radii=[0.1, 0.2], witness_distance=distances)
    given = [curve, with_distances([0.1, 0.3, 0.3, np.inf]), with_outcomes([1, 0], norm="patch", eps=3.0)]
    drawn = charts.draw_together(curves.of_runs(given, ["_ours", "$base$", ""]))
    (axes,) = (figure := drawn["accuracy_vs_eps_L2"]).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[100, 75, 50], [100, 75, 25]]
    assert [text.get_text().split(",")[0] for text in figure.legends[0].texts] == ["_ours", r"\$base\$"]
    assert "patch" in drawn["accuracy_vs_eps_patch"].axes[0].get_xlabel()

    monkeypatch.chdir(tmp_path)
    folders = [
        saved(run, tmp_path / name) for run, name in ((curve, "a"), (changed(curve, partial=True), "b"))
    ]
    assert main(["report", *folders]) == 1
    assert main(["report", folders[0], folders[0], "--name=one", f"--name={MARKUP}"]) == 0
    page = Page(tmp_path / "report.html")
    assert (len(page.all("svg")), page.all("script"), "one" in page.text) == (1, [], True)


@pytest.mark.parametrize(
    ("norm", "in_latex", "sentence"),
    [("L0", r"$\ell_0$, $\epsilon = 3$", "number of pixels"), ("patch", "3 × 3 patch", "one square")],
)
def test_sparse_threats_are_put_in_words(norm, in_latex, sentence):
    run = varied(norm=norm, eps=3.0)
    text = publish.paper_text(run)
    assert (in_latex in text.latex_row, sentence in text.methods) == (True, True)
    assert f"{norm} eps=3," in str(run)
    assert sentence not in publish.paper_text(changed(run, code="the user's own")).methods


def test_the_page_loads_nothing_and_holds_no_path(tmp_path):
    source = {"model": "wrn-28-10", "checkpoint": r"C:\Users\private\best.pt", "data": "/home/private/x.npz"}
    page = page_of(varied(source=source), tmp_path)
    links = [
        value for _, element in page.elements for key, value in element.items() if key in ("src", "href")
    ]
    assert len(links) == 36
    assert all(link.startswith("data:image/png") for link in links)
    assert "wrn-28-10 (best.pt)" in page.text
    assert "private" not in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert not page_of(linear_run(), tmp_path, examples=0).all("img")


def test_the_pictures_are_the_image_its_perturbation_and_its_witness(linear, tmp_path, no_charts):
    report = linear_run()
    page = page_of(report, tmp_path, examples=1)
    image = np.argmax(report.status == "broken")
    clean, perturbation, adversarial = pictures(page)
    np.testing.assert_array_equal(clean, np.rint(255 * linear.images[image]))
    np.testing.assert_array_equal(adversarial, np.rint(255 * report.adversarial[image]))
    change = (report.adversarial[image] - linear.images[image]) / report.eps
    np.testing.assert_allclose(perturbation, 127.5 * (1 + change), atol=0.51)
    assert f"Adversarial {linear.logits(report.adversarial[[image]]).argmax()}" in page.text


@pytest.mark.parametrize(
    ("shape", "shown"), [((48,), (7, 7, 2)), ((6, 8), (6, 8)), ((6, 8, 1), (6, 8)), ((3, 4, 4), (4, 4, 3))]
)
def test_inputs_of_other_shapes_are_shown(shape, shown, tmp_path, no_charts):
    arrays = {name: getattr(linear_run(), name).reshape(-1, *shape) for name in ("adversarial", "originals")}
    assert pictures(page_of(varied(**arrays), tmp_path, examples=1))[0].shape == shown


@pytest.mark.parametrize("robust", [[True], [False] * 5])
def test_a_page_for_all_or_nothing_robust(robust, tmp_path):
    page = page_of(with_outcomes(robust), tmp_path)
    assert f"Robust accuracy{100 * robust[0]}.00%" in page.text
    assert not any("nan" in path["d"] for path in page.all("path"))


def test_accuracy_is_drawn_against_passes():
    fell = {"broken_at_forward": np.array([-1, 30, 6, 6]), "broken_at_backward": np.array([-1, 10, 2, 2])}
    report = with_outcomes([1, 0, 0, 0], forward_passes=60, backward_passes=20, **fell)
    line = charts.draw(report, ["0"])[charts.PASSES].axes[0].lines[1]
    assert line.get_xydata().tolist() == [[1, 100], [2, 50], [10, 25], [20, 25]]


def test_the_page_has_the_exact_figures_of_each_class(linear, tmp_path, no_charts):
    exact, correct = linear.exact("Linf", linear_run().eps), linear.exact("Linf", 0)
    text = page_of(linear_run(), tmp_path, class_names="abcdefghij", examples=0).text
    members = {"abcdefghij"[label]: linear.labels == label for label in np.unique(linear.labels)}
    for name, own in members.items():
        assert f"{name}{own.sum()}{correct[own].mean():.2%}{exact[own].mean():.2%}" in text
    weakest = min(members, key=lambda name: exact[members[name]].mean())
    assert f"The least robust class is {weakest}, at {exact[members[weakest]].mean():.2%} of" in text


def test_names_stay_text_in_the_page(tmp_path):
    report = varied(
        attack=MARKUP,
        findings=[Finding(MARKUP, MARKUP)],
        notes=[MARKUP],
        shares=[AttackShare(MARKUP, 1, 1, 1, 1)],
        broken_by=np.full(60, MARKUP),
    )
    page = page_of(report, tmp_path, name=MARKUP, class_names=[MARKUP] * 9 + [r"$\oops$<b>"], examples=1)
    assert not page.all("script")
    assert len(page.all("img")) == 3
    assert f"{MARKUP}: robustness report" in page.text
    assert f"Clean {MARKUP}" in page.text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and bibtex")
def test_the_latex_compiles_with_every_citation_and_any_name(tmp_path):
    name = r"[1]\undefined{x}} $a^b_c$ & 50% #1 ~ ^^5c <|> `Müller ϵ 𝜖 Łękę 模型 ℓ₂ « 🙂" + ' "a"'
    custom = dataclasses.replace(attacks.pgd(), name=name)
    text = publish.paper_text(varied(norm="L1", **attacked_by(*attacks.ATTACKS, custom)), name)
    table = "\\begin{tabular}{llllll}a \\\\\n" + text.latex_row + "\n\\end{tabular}\n"
    body = table + text.latex_methods + "\\bibliographystyle{plain}\\bibliography{paper}"
    (tmp_path / "paper.tex").write_text(
        "\\documentclass{article}\\begin{document}" + body + "\\end{document}", encoding="utf-8"
    )
    (tmp_path / "paper.bib").write_text(text.bibtex, encoding="utf-8")
    latex = ["pdflatex", "-draftmode", "-halt-on-error", "-no-shell-escape", "paper"]
    for command in (latex, ["bibtex", "paper"], latex):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout
    assert (tmp_path / "paper.bbl").read_text(encoding="utf-8").count(r"\bibitem") == 11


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


@pytest.mark.parametrize(
    ("attack", "label", "thorough"),
    [
        ("autoattack", "AutoAttack", True),
        ("a3-plus", "a3-plus", True),
        ("autoattack-rand", "AutoAttack, rand", False),
        (attacks.A3Plus(budget=20), "a3-plus (a budget of 20 gradients per image)", False),
        (attacks.A3Plus(polish=False), "a3-plus, modified", False),
        (attacks.pgd(steps=10, restarts=2), "PGD (10 steps, 2 restarts)", False),
        (attacks.square(queries=1000), "Square (1,000 queries)", False),
        (attacks.pgd().with_osd(), "PGD+OSD", False),
        (attacks.pgd(loss="dlr").with_osd(), "PGD+OSD, modified", False),
        (attacks.pgd(loss="cross-entropy"), "PGD, modified", False),
        (attacks.pgd(step_size=0.01), "PGD, modified", False),
        ("pgd-7", "PGD-7", False),
        (baselines.pgd_k(20, 2 / 255, restarts=3), "PGD-20 (20 steps of 2/255, 3 restarts)", False),
        (dataclasses.replace(baselines.pgd_k(5), name="pgd-10"), "PGD-10, modified", False),
        (dataclasses.replace(attacks.pgd(20, 1), name="pgd-20"), "PGD-20, modified", False),
        (attacks.fgsm("margin"), "FGSM (margin loss, 1 step)", False),
        (attacks.apgd(loss=lambda logits, label: -logits[label]), "APGD (custom loss, 100 steps)", False),
        (dataclasses.replace(attacks.pgd(), name="autoattack"), "AutoAttack, modified", False),
        (dataclasses.replace(attacks.pgd(), name="mine, v2"), "mine, v2", False),
    ],
)
def test_an_attack_is_called_what_it_was(attack, label, thorough):
    report = varied(**attacked_by(attack))
    assert (attack_label(report), is_thorough(report)) == (label, thorough)


@pytest.mark.parametrize(
    ("attack", "words"),
    [
        ("fgsm", "FGSM (Goodfellow et al., 2015), cross-entropy loss, 1 step,"),
        ("pgd-20", "cross-entropy loss from a random start (Madry et al., 2018), 20 steps of 0.25 eps,"),
        ("pgd-5", "5 steps of 0.5 eps,"),
        (baselines.pgd_k(10, np.float32(0.5)), "10 steps of 0.5, as"),
        (attacks.apgd(loss="dlr"), "APGD (Croce and Hein, 2020), DLR loss, 100 steps,"),
    ],
)
def test_the_methods_give_the_loss_and_the_step(attack, words):
    assert words in publish.paper_text(varied(**attacked_by(attack))).methods


def test_every_attack_has_a_citation():
    described = own_attacks(varied(**attacked_by(*attacks.ATTACKS)))
    assert len(described) == len(attacks.ATTACKS)
    assert [attack.label for attack in described if not attack.papers or "modified" in attack.label] == []


def test_the_methods_tell_what_qualifies_the_figure():
    shares = [*linear_run().shares, AttackShare("outside:Tramer", 3, 0, 0, 0)]
    report = varied(shares=shares, stochastic=True, findings=[Finding("zero-gradients", "")])
    text = publish.paper_text(report)
    for part in ("Tramer, were verified and merged in, which broke 3 more", "randomised", "zero-gradients"):
        assert part in text.methods
    assert "+ Tramer (outside)" in text.latex_row


def test_each_radius_gets_a_row():
    distances = np.array([0.05, 0.15, 0.15, np.inf])
    report = with_outcomes([0, 0, 0, 1], eps=0.2, radii=[0.1, 0.2], witness_distance=distances)
    assert re.findall(r"= (\S+)\$.* & (\S+) \\\\", publish.paper_text(report).latex_row) == [
        ("0.1", "75.00"),
        ("0.2", "25.00"),
    ]


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ({}, "100 images"),
        ({"dataset": "cifar100"}, "the first 100 of the 10,000 CIFAR-100 test images"),
        ({"dataset": "cifar10"}, "100 images"),  # the fingerprint is not that set's
        ({"dataset": "cifar100", "data": "own.npz"}, "100 images"),
        ({"dataset": "cifar100", "split": "train"}, "100 images of CIFAR-100 (split train)"),
        ({"dataset": "imagenet", "image_list": "/a.txt"}, "100 images of ImageNet (from a list of files)"),
        ({"dataset": "svhn_cropped"}, "100 images of svhn_cropped"),
    ],
)
def test_a_test_set_is_named_only_on_evidence(source, phrase):
    assert f" on {phrase} with " in publish.paper_text(with_outcomes([1] * 100, source=source)).methods


def test_the_known_fingerprints_are_those_of_the_real_test_sets(reference_dir):
    for dataset in ("cifar10", "mnist"):
        images, labels = load_npz(reference_dir / f"data/{dataset}_test.npz")
        known = {n: digest for (name, n), digest in data_sets.fingerprints().items() if name == dataset}
        assert {n: Images(images[:n]).fingerprint(labels[:n]) for n in known} == known
        assert 10_000 in known


def pair(both, first, second, neither, **fields):
    counts = [both, first, second, neither]
    return with_outcomes(np.repeat([1, 1, 0, 0], counts)), with_outcomes(
        np.repeat([1, 0, 1, 0], counts), **fields
    )


def test_the_paired_statistics_of_a_textbook_case():
    """Cavo et al.'s table, whose interval is from the R package contingencytables."""
    comparison = publish.compare(*pair(59, 16, 6, 80))
    assert comparison.robust.difference == pytest.approx(-10 / 161)
    assert comparison.robust.interval == pytest.approx((-0.1182, -0.0045), abs=5e-5)
    assert comparison.robust.p_value == pytest.approx(
        2 * (1 + 22 + 231 + 1540 + 7315 + 26334 + 74613) / 2**22
    )
    assert comparison.robust.only_second.tolist() == list(range(75, 81))
    assert (comparison.clean.difference, comparison.clean.p_value) == (0, 1)
    assert "not significant" in str(comparison)
    assert "59 images withstood both runs, so the best known accuracy is 36.65%" in str(comparison)


@pytest.mark.parametrize(
    ("fields", "conclusion"),
    [
        ({}, "A broke more images"),
        ({"model_fingerprint": "b"}, "B is the more robust"),
        ({"model_fingerprint": "b", "findings": [Finding("loop", "")]}, "Mind the findings"),
        ({"model_fingerprint": "b", **attacked_by("pgd")}, "drawn: both the models and the attacks differ"),
        ({"norm": "L2"}, "drawn: the threat models differ"),
    ],
)
def test_a_comparison_concludes_only_what_it_can(fields, conclusion):
    assert conclusion in str(publish.compare(*pair(10, 0, 10, 10, **fields)))


def test_a_comparison_names_the_conditions_that_differ():
    first, second = pair(10, 0, 10, 10)
    comparison = publish.compare(first, under(second, "b", mask=np.ones((1, 1), bool)))
    assert "drawn: the runs differ in the mask and the surrogate" in str(comparison)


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


def test_runs_on_other_images_are_not_compared():
    for other, cause in (
        (with_outcomes([1], data_fingerprint=""), "the first has 60 and the second 1"),
        (varied(labels=linear_run().labels + (np.arange(60) > 6), data_fingerprint=""), "first at image 7"),
        (varied(data_fingerprint=""), "pixels differ"),
        (with_distances([1]), "holds minimal distances"),
    ):
        with pytest.raises(InputError, match=cause):
            publish.compare(linear_run(), other)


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
