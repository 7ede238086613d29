"""Attacks against robust sets that are known independently."""

import functools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import attacks
from a3jax.attacks import baselines
from tests.linear import QUICK, Linear, assert_witnesses, shortened_a3

pytestmark = pytest.mark.usefixtures("wide_batches")


def shortened_square():
    """For AutoAttack, which then has to be exact with fewer queries."""
    return mock.patch.object(baselines, "square", functools.partial(baselines.square, 100))


@pytest.mark.parametrize(
    ("attack", "norm"),
    [
        *((attack, norm) for attack in ("a3-plus", "a3") for norm in ("Linf", "L2")),
        *((attacks.apgd_targeted(40), norm) for norm in ("Linf", "L2")),
        *((attacks.fab(30), norm) for norm in ("Linf", "L2", "L1")),
        (attacks.fab_targeted(30), "L2"),
        ("autoattack", "Linf"),
        (attacks.square(2000), "Linf"),
        (None, "L1"),
        (attacks.PaperA3(restarts=20), "Linf"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
@shortened_a3()
@shortened_square()
def test_finds_the_exact_robust_set_of_a_linear_model(linear, attack, norm):
    report = linear.evaluate(norm=norm, attack=attack)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, linear.logits)
    assert report.findings == []


def test_apgd_alone_under_l1_is_as_near_to_exact_as_the_original(linear):
    # Its step never falls below eps/10. On this model pyautoattack misses one image at half of its seeds.
    report = linear.evaluate(norm="L1", attack="apgd-t")
    assert_witnesses(report, linear.images, linear.logits)
    assert 0 <= report.robust_count - linear.exact("L1", report.eps).sum() <= 1


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_best_margin_of_a_survivor_is_the_exact_optimum(linear, norm):
    report = linear.evaluate(norm=norm, attack=attacks.mt_pgd(restarts=9, targets=9))
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, linear.logits)
    assert report.findings == []
    optimum = linear.worst_margins(norm, report.eps)
    np.testing.assert_allclose(report.best_margin[report.robust], optimum[report.robust], atol=1e-4)
    assert (report.best_margin[~report.robust] > 0).all()


MAIN_ATTACKS = ("a3-plus", "a3", "autoattack")
# These long ones are above, but for autoattack-plus, which runs the others in turn (test_schedules.py).
# sparse-search takes no Linf, and is in test_sparse.py.
LONG_ATTACKS = {*MAIN_ATTACKS, "a3-paper", "square", "autoattack-plus"}


@pytest.mark.parametrize("attack", sorted(set(attacks.ATTACKS) - LONG_ATTACKS - {"sparse-search"}))
def test_every_other_attack_is_sound_and_breaks_most_of_what_can_be_broken(attack):
    linear = Linear.make(classes=3, n=16, seed=2)
    report = linear.evaluate(attack=attack)
    exact = linear.exact("Linf", report.eps)
    assert_witnesses(report, linear.images, linear.logits)
    assert report.robust[exact].all()
    assert report.robust_count <= exact.sum() + 1 < report.clean_count - 3


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("attack", MAIN_ATTACKS)
@shortened_a3()
@shortened_square()
def test_two_and_three_classes(classes, attack):
    linear = Linear.make(classes=classes, n=16, seed=2)
    report = linear.evaluate(attack=attack)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, linear.logits)
    assert ("targeted margin loss" in str(report)) == (attack == "autoattack")


@pytest.mark.parametrize("attack", ["a3-plus", attacks.apgd_targeted(30)], ids=["a3-plus", "apgd-t"])
def test_a_thousand_classes_cost_no_more_than_a_few_times_ten(attack):
    few, many = Linear.make(n=16), Linear.make(n=16, classes=1000)
    report = many.evaluate(attack=attack)
    many.assert_exact(report)
    assert report.backward_passes < 4 * few.evaluate(attack=attack).backward_passes


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_witnesses_lie_in_the_ball_and_the_box_for_random_networks(norm):
    def network(params, images):
        return jnp.tanh(images.reshape(len(images), -1) @ params[0]) @ params[1]

    chosen = [attacks.apgd_ce(10), attacks.fab_targeted(10, 2), attacks.square(60)]
    chosen += [] if norm == "L1" else [attacks.odi(10, 1), attacks.adi_pgd(5, 2), attacks.A3Plus(budget=30)]
    broken = np.zeros(len(chosen), int)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = a3jax.Classifier(network, [rng.normal(size=s).astype("f") for s in ((48, 16), (16, 10))])
        images = Linear.make(seed).images
        labels = np.asarray(model(images)).argmax(1)
        eps = 10 ** rng.uniform(-2.5, -0.3) * {"Linf": 1, "L2": 4, "L1": 12}[norm]
        for number, attack in enumerate(chosen):
            report = a3jax.evaluate(model, images, labels, norm, eps, attack, seed, progress=False)
            assert_witnesses(report, images, model)
            broken[number] += np.sum(report.status == "broken")
    assert broken.min() > 40


def threshold_model(threshold):
    """Class 1 while the one pixel is under the threshold."""
    return a3jax.Classifier(lambda t, x: jnp.concatenate([x - t, t - x], axis=1), np.float32([threshold]))


def test_eps_is_taken_exactly_as_given():
    for eps, robust in ((0.031, True), (8 / 255, False)):
        report = a3jax.evaluate(threshold_model(0.5312), [[0.5]], [1], eps=eps, attack=QUICK, progress=False)
        assert (report.robust[0], report.eps) == (robust, eps)


def test_a_witness_at_the_rounded_corner_counts_even_as_a_tie():
    corner = np.float32(0.1) + np.float32(8 / 255)
    model = threshold_model(corner)
    report = a3jax.evaluate(model, [[0.1]], [1], eps=8 / 255, attack=QUICK, progress=False)
    assert report.adversarial[0, 0] == corner
    assert not report.robust[0]
    assert a3jax.verify(report, model)
