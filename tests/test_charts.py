"""The charts of one run and of several."""

import itertools

import numpy as np
import pytest

from a3jax.cli.main import main
from a3jax.publish import charts, curves
from tests.saved_runs import (
    MARKUP,
    Page,
    changed,
    saved,
    with_distances,
    with_outcomes,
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


def test_accuracy_is_drawn_against_passes():
    fell = {"broken_at_forward": np.array([-1, 30, 6, 6]), "broken_at_backward": np.array([-1, 10, 2, 2])}
    report = with_outcomes([1, 0, 0, 0], forward_passes=60, backward_passes=20, **fell)
    line = charts.draw(report, ["0"])[charts.PASSES].axes[0].lines[1]
    assert line.get_xydata().tolist() == [[1, 100], [2, 50], [10, 25], [20, 25]]
