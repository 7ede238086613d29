"""The progress line: when it appears, and how it estimates the time left."""

import time

import pytest

from a3jax import attacks
from a3jax.attacks import Passes
from a3jax.evaluation.running import progress
from tests.crashes import on_call
from tests.linear import Linear


def test_progress_appears_while_the_model_is_still_being_traced(linear, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE", 0)
    shown = []

    def waits_for_progress(images):
        for _ in range(600):
            shown.append(capsys.readouterr().err)
            if any(shown):
                break
            time.sleep(0.05)
        return linear.logits(images)

    linear.evaluate(waits_for_progress, eps=0, progress=True)
    assert "".join(shown).startswith("checking the model, ")


@pytest.mark.parametrize("attack", ["a3-plus", attacks.apgd_targeted(20)], ids=["adaptive", "fixed"])
def test_the_time_left_is_an_estimate_and_not_the_worst_case(monkeypatch, attack):
    updates = on_call(monkeypatch, progress.Progress, "update", -1, None)
    report = Linear.make(n=500).evaluate(attack=attack, progress=True)
    total = report.forward_passes + report.backward_passes
    expected = [
        sum(done.plus(left)) / total for _, _, _, done, left, *_ in updates if sum(done) > 0.15 * total
    ]
    assert 0.6 < min(expected) <= max(expected) < 1.9


def test_the_pace_leaves_out_compilation(monkeypatch):
    clock = iter([0, 0, 100, 102, 102])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    line = progress.Progress(False)
    for done, steady in ((0, True), (10, False), (210, True)):
        line.update("searching", 0.5, Passes(done), Passes(3000), steady)
    assert line.line() == "searching, robust 50.00%, 2 min so far, about 30 s left"
