"""What a notebook shows."""

import re
import sys
import types

import numpy as np

from a3jax import Finding
from a3jax.engine.cost import Passes
from a3jax.evaluation.running import progress
from tests.saved_runs import MARKUP, with_distances, with_outcomes


def cells(report):
    return re.findall(r"<td[^>]*>(.*?)</td>", report._repr_html_())


def test_a_report_is_a_table_in_which_names_stay_text():
    report = with_outcomes([1, 1, 0, 0], eps=0.1, radii=[0.1], attack=MARKUP, findings=[Finding("a", MARKUP)])
    assert cells(report)[4:] == ["Robust at 0.1", "50.00%", "2/4", "6.76% to 93.24%"]
    assert report._repr_html_().count("&lt;script&gt;") == 2
    assert "<script" not in report._repr_html_()
    assert "PARTIAL" in with_outcomes([1], partial=True)._repr_html_()


def test_minimal_distances_show_their_median_and_not_their_limit():
    report = with_distances([1, 1, 2, 4, np.inf])
    assert cells(report)[4::4] == ["Robust at 1.0", "Robust at 2.0", "Robust at 4.0"]
    assert "Median distance 2," in report._repr_html_()


def test_progress_is_a_bar(monkeypatch, capsys):
    progress.bar(disable=True)  # tqdm looks for a real IPython when it is first imported
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(progress, "_BAR_INTERVAL", 0)
    with progress.Progress(True) as shown:
        shown.update("searching", 0.5, Passes(10), Passes(30), True)
    assert re.search(r"\r 25%\|.*\| searching, robust 50.00%", capsys.readouterr().err)
