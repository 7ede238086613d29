"""Evaluations at several radii."""

import dataclasses

import numpy as np
import pytest

import a3jax
from a3jax import attacks
from tests.linear import QUICK, Linear, assert_witnesses
from tests.test_a3_plus import gradients

pytestmark = pytest.mark.usefixtures("wide_batches")


@pytest.mark.parametrize(
    ("norm", "attack"), [("Linf", None), ("L2", None), ("Linf", QUICK), ("L1", attacks.fab_targeted(10))]
)
def test_a_curve_is_exact_at_every_radius(linear, norm, attack, tmp_path):
    radii = [factor * linear.half_eps(norm) for factor in (1, 0, 2, 0.5, 4)]
    report = linear.evaluate(norm=norm, eps=radii, attack=attack, out_dir=tmp_path)
    assert report.eps == max(radii)
    assert [(p.eps, p.robust_count) for p in report.curve] == [
        (r, linear.exact(norm, r).sum()) for r in sorted(radii)
    ]
    assert_witnesses(report, linear.images, linear.logits)
    assert sum(share.broken for share in report.shares) == report.clean_count - report.robust_count
    assert a3jax.load_report(tmp_path).curve == report.curve
    assert a3jax.verify(tmp_path, linear.model)
    assert not a3jax.verify(
        dataclasses.replace(report, witness_distance=report.witness_distance / 2), linear.model
    )


def test_a_curve_shares_one_budget_and_costs_under_three_runs():
    linear = Linear.make(n=200)
    radii = np.linspace(0.01, 0.05, 5)
    assert gradients(linear.evaluate(eps=radii, budget=30)) <= 30 * 200
    assert linear.evaluate(eps=radii).backward_passes < 3 * linear.evaluate(eps=radii[2]).backward_passes


def test_quick_has_its_budget_at_each_radius(linear):
    assert 1.7 * 20 * 60 < gradients(linear.evaluate(budget="quick", eps=[0.01, 0.02])) <= 2 * 20 * 60


@pytest.mark.parametrize(
    "arrange", [np.random.default_rng(0).permutation, np.sort, list, lambda x: x[:, None]]
)
def test_a_radius_for_each_image_is_not_read_as_a_curve(linear, arrange):
    with pytest.raises(a3jax.InputError, match=r"one radius for each image, or a curve.*perturb"):
        linear.evaluate(eps=arrange(np.linspace(0.01, 0.03, 60)))


def test_a_curve_may_have_as_many_radii_as_there_are_images(linear):
    few = {"images": linear.images[:3], "labels": linear.labels[:3], "attack": attacks.pgd(1, 1)}
    eps = [0.02, 0.01, 0.03]
    with pytest.raises(a3jax.InputError, match="a curve") as refusal:
        linear.evaluate(eps=eps, **few)
    advised = eval(f"dict({str(refusal.value).split('`')[-2]})")["eps"]
    assert linear.evaluate(eps=advised, **few).radii == linear.evaluate(eps=sorted(eps), **few).radii
