"""The linear classifier, and assertions on reports."""

import re
from unittest import mock

import numpy as np

from a3jax.attacks import a3
from experiments import linear
from experiments.linear import QUICK, apply

__all__ = ["ORDERS", "QUICK", "Linear", "apply", "assert_witnesses", "codes"]

ORDERS = {"Linf": np.inf, "L2": 2, "L1": 1}


class Linear(linear.Linear):
    def assert_exact(self, report):
        np.testing.assert_array_equal(report.robust, self.exact(report.norm, report.eps))
        assert report.robust_accuracy == report.robust.mean()


def assert_witnesses(report, images, logits_of):
    """Checks a report's witnesses with NumPy alone."""
    adversarial, broken = np.asarray(report.adversarial), report.status == "broken"
    assert adversarial.dtype == np.float32
    assert adversarial.shape == images.shape
    assert adversarial.min() >= 0
    assert adversarial.max() <= 1
    offsets = (adversarial.astype(np.float64) - images).reshape(len(images), -1)
    assert np.linalg.norm(offsets, ORDERS[report.norm], axis=1).max() <= report.eps + 1e-7
    assert not offsets[~broken].any()
    logits = np.asarray(logits_of(adversarial))
    np.testing.assert_array_equal(
        np.isnan(logits).any(1) | (logits.argmax(1) != report.labels), ~report.robust
    )


def shortened_a3():
    """Every stage of A3's schedule, with at most two restarts in each."""
    stages = tuple(stage._replace(restarts=min(stage.restarts, 2)) for stage in a3.USUAL)
    return mock.patch.object(a3, "USUAL", stages)


def suggestions(refusal):
    """The pieces of code that a refusal suggests."""
    return re.findall(r"`(.+?)`", str(refusal.value))


def codes(report):
    return {finding.code for finding in report.findings}
