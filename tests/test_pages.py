"""A run's HTML page."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from a3jax import Finding, attacks, publish
from a3jax.evaluation.reports.report import AttackShare
from a3jax.publish import charts
from tests.saved_runs import (
    MARKUP,
    Page,
    attacked_by,
    linear_run,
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


@pytest.mark.parametrize("distances", [[np.inf], [0.1]])
def test_a_page_for_one_distance_or_none(distances, tmp_path):
    assert (
        f"Median distance{'unknown' if distances[0] > 1 else 0.1}"
        in page_of(with_distances(distances), tmp_path).text
    )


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
