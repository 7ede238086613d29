"""The default attack's budget, its stopping rule and its odds."""

import numpy as np
import pytest

import a3jax
from a3jax.attacks.a3_plus.odds import GainEstimate
from tests.linear import Linear, assert_witnesses

pytestmark = pytest.mark.usefixtures("wide_batches")


def gradients(report):
    return report.backward_passes - report.padding_gradients


@pytest.mark.parametrize(("n", "batch_size"), [(1, None), (3, None), (20, 7), (67, None)])
def test_a_budget_is_never_overspent(n, batch_size):
    linear = Linear.make(n=n)
    for budget in (1, 2.5, 7, 20, 133):
        report = linear.evaluate(eps=0.02, budget=budget, batch_size=batch_size)
        assert gradients(report) <= budget * n
        assert_witnesses(report, linear.images, linear.logits)
    assert gradients(report) > 0.7 * budget * n
    linear.assert_exact(report)


def test_quick_is_twenty_gradients(linear):
    assert gradients(linear.evaluate(budget="quick")) == gradients(linear.evaluate(budget=20))


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0},
        {"budget": np.nan},
        {"budget": "fast"},
        {"budget": 2, "eps": [0.1, 0.2, 0.3]},
        {"budget": 20, "attack": "a3"},
    ],
)
def test_impossible_budgets_are_refused(linear, options):
    with pytest.raises(a3jax.InputError, match="budget"):
        linear.evaluate(**options)


def test_it_stops_early_when_nothing_falls():
    linear = Linear.make(n=1000)
    report = linear.evaluate()
    linear.assert_exact(report)
    assert report.attack == "a3-plus"
    most = 66 * report.robust_count + 60_000
    assert report.backward_passes < most / 2
    assert report.forward_passes - 64 * 76 < 1.3 * report.backward_passes  # the probe, and no full search
    assert (report.cut_short, "nothing more was falling" in str(report)) == (False, True)
    quick = linear.evaluate(budget=4)
    assert (quick.cut_short, "ran out of gradients" in str(quick)) == (True, True)


def test_the_odds_allow_for_tries_that_stopped_at_a_break():
    rng, estimate, fresh = np.random.default_rng(0), GainEstimate(typical=0.001), np.zeros(4000)
    gains, gaps = rng.exponential(0.3, 4000), rng.uniform(0, 0.6, 4000)
    estimate.learn(np.minimum(gains, gaps), gains >= gaps, fresh)
    asked = np.array([0.01, 0.1, 0.3])
    np.testing.assert_allclose(estimate.odds(asked, fresh[:3]), np.exp(-asked / 0.3), atol=0.05)
    assert np.all(estimate.odds(asked, np.full(3, 7)) < estimate.odds(asked, fresh[:3]) / 4)


def test_the_smallest_budget_reaches_every_image():
    for n in (5, 60):
        report = Linear.make(n=n).evaluate(eps=0.3, budget=1)
        assert (report.robust_count, report.findings) == (0, [])
