"""Stops runs at chosen moments, and reads what they saved."""

import itertools

import numpy as np
import pytest

from a3jax.engine import archive
from a3jax.engine.journal import Journal


class Crash(BaseException):
    """Like a kill, it is nothing that a3jax handles."""


def on_call(patch, owner, name, number, act):
    """Acts before that call of a function, counted from 0. Returns the list of calls."""
    original, calls, numbers = getattr(owner, name), [], itertools.count()

    def counted(*arguments, **options):
        calls.append(arguments)
        if next(numbers) == number:
            act()
        return original(*arguments, **options)

    patch.setattr(owner, name, counted)
    return calls


def throw(error):
    def act():
        raise error

    return act


def crash_at_step(linear, folder, step, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        on_call(patch, Journal, "_write_step", step, throw(Crash()))
        linear.evaluate(out_dir=folder, **options)


def assert_same_run(resumed, unbroken):
    assert not resumed.partial
    for name in ("robust", "adversarial", "broken_by", "best_margin", "robust_accuracy", "backward_passes"):
        np.testing.assert_array_equal(getattr(resumed, name), getattr(unbroken, name), name)


def saved_witnesses(folder):
    """By image, from the files themselves."""
    found = {}
    for path in sorted(folder.glob("progress/*.npz")):
        arrays = archive.unpack(path.read_bytes())
        for part in archive.unnest(arrays) or [arrays]:
            if "witnesses" in part:
                ids = part["worse"] if "worse" in part else part["ids"][part["has_witness"]]
                found |= zip(ids.tolist(), part["witnesses"], strict=True)
    return found


def assert_keeps(report, witnesses):
    assert witnesses
    assert not report.partial
    assert (report.status[list(witnesses)] == "broken").all()
    kept = [np.array_equal(report.adversarial[image], point) for image, point in witnesses.items()]
    assert all(kept)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}
