"""L0 and patches, against a linear model's closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import InputError, attacks
from a3jax.core import threat
from a3jax.core.sparse import channel_axes
from tests.linear import Linear

pytestmark = pytest.mark.usefixtures("wide_batches")

SHAPE, THREATS = (6, 5, 3), [("L0", 1), ("L0-entries", 2), ("patch", 2)]
KEY = jax.random.key(0)
MASK = np.arange(5)[:, None] != 2
BOUNDS = np.float32([0, -0.5, 0]), np.float32([1, 1, 1.5])


def make(shape=SHAPE, classes=5, lead=8):
    """Class 0 leads by so much that some of its images withstand a few pixels."""
    linear = Linear.make(classes=classes, n=40, shape=shape)
    linear.params["b"][0] += lead
    linear.labels = linear.logits(linear.images).argmax(1)
    return linear


def sizes(norm, changed):
    """For a batch of (H, W, C) masks."""
    if norm != "patch":
        return (changed.any(3) if norm == "L0" else changed).reshape(len(changed), -1).sum(1)
    return np.array(
        [np.ptp(np.argwhere(each)[:, :2], axis=0).max() + 1 if each.any() else 0 for each in changed]
    )


def worst_margins(linear, norm, eps, bounds=(0, 1), mask=True):
    """Each class takes its best pixels, or its best window."""
    weights = linear.params["w"].T.reshape(-1, *SHAPE).astype(float)
    slopes, images = weights - weights[linear.labels, None], linear.images[:, None]
    gains = np.maximum(slopes * (bounds[0] - images), slopes * (bounds[1] - images)) * mask
    if norm == "patch":
        side = np.minimum(eps, SHAPE[:2])
        windows = np.lib.stride_tricks.sliding_window_view(gains.sum(4), side, axis=(2, 3))
        best = windows.sum((4, 5)).max((2, 3))
    else:
        units = (gains.sum(4) if norm == "L0" else gains).reshape(*gains.shape[:2], -1)
        best = -np.sort(-units)[..., :eps].sum(2)
    logits, rows = linear.logits(linear.images), np.arange(len(images))
    gaps = logits - logits[rows, linear.labels, None] + best
    gaps[rows, linear.labels] = -np.inf
    return gaps.max(1)


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_the_default_attack_reaches_the_closed_form(norm, eps, tmp_path):
    linear = make(lead=16 if norm == "patch" else 8)
    exact = worst_margins(linear, norm, eps, BOUNDS, MASK)
    report = linear.evaluate(norm=norm, eps=eps, bounds=BOUNDS, mask=MASK, budget=100, out_dir=tmp_path)
    assert 3 < np.sum(exact < 0) < 37
    np.testing.assert_array_equal(report.robust, exact < 0)
    changed = report.adversarial != linear.images
    np.testing.assert_array_equal(sizes(norm, changed)[exact > 0], report.witness_distance[exact > 0])
    assert sizes(norm, changed).max() == eps
    assert not (changed & ~MASK).any()
    assert a3jax.verify(tmp_path, linear.model)


@pytest.mark.parametrize(("norm", "eps"), [THREATS[0], THREATS[2]])
def test_the_black_box_search_reaches_it_with_channels_first(norm, eps):
    linear = make(classes=2)

    def channels_first(images):
        return linear.logits(jnp.moveaxis(images, 1, 3))

    images, attack = np.moveaxis(linear.images, 3, 1), attacks.sparse_search(400, restarts=8)
    options = {"norm": norm, "eps": eps, "attack": attack}
    found = jax.jit(lambda: a3jax.perturb(channels_first, images, linear.labels, KEY, **options))()
    exact = worst_margins(linear, norm, eps)
    found = jax.device_get(found)
    assert sizes(norm, np.moveaxis(found.points, 1, 3) != linear.images).max() == eps
    assert np.all(found.margin < exact + 1e-4)
    assert np.mean(np.isclose(found.margin, exact, atol=1e-4)[exact < 0]) > 0.6


def test_pgd_and_perturb_take_the_sparse_step():
    linear, options = make(classes=2), {"norm": "L0", "eps": 2}
    arguments, exact = (linear.model, linear.images, linear.labels, KEY), worst_margins(linear, "L0", 2)
    found, points = jax.jit(
        lambda: (a3jax.perturb(*arguments, **options), a3jax.pgd(*arguments, **options, loss="margin"))
    )()
    np.testing.assert_allclose(found.margin, exact, atol=1e-4)
    logits = linear.logits(np.asarray(points))
    np.testing.assert_allclose(np.diff(logits)[:, 0] * (1 - 2 * linear.labels), exact, atol=1e-4)


def test_minimal_distances_are_the_fewest_pixels():
    linear = make()
    exact = 1 + np.argmax([worst_margins(linear, "L0", eps) > 0 for eps in range(1, 31)], axis=0)
    found = a3jax.minimal_distances(linear.model, linear.images, linear.labels, "L0", progress=False)
    assert len(set(exact)) > 3
    np.testing.assert_array_equal(found.distances, exact)


def test_a_target_is_reached_where_it_can_be():
    linear = make(classes=2)
    report = linear.evaluate(norm="L0", eps=1, targets=1 - linear.labels, budget=20)
    np.testing.assert_array_equal(report.robust, worst_margins(linear, "L0", 1) < 0)


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_projection_is_the_nearest_of_all_supports(norm, eps):
    rng, shape = np.random.default_rng(0), (3, 3, 2)
    project = jax.jit(threat.BUILT_IN_THREATS[norm](float(eps)).project)
    if norm == "patch":
        supports = [
            np.pad(np.ones((2, 2, 2)), [(i, 1 - i), (j, 1 - j), (0, 0)]) for i in (0, 1) for j in (0, 1)
        ]
    else:
        units = np.eye(9).repeat(2, axis=1) if norm == "L0" else np.eye(18)
        supports = [sum(chosen).reshape(shape) for chosen in itertools.combinations(units, eps)]
    for _ in range(10):
        clean, point = rng.uniform(size=shape).astype(np.float32), rng.normal(size=shape).astype(np.float32)
        options = [np.where(support, point.clip(0, 1), clean) for support in supports]
        nearest = min(options, key=lambda option: np.linalg.norm(option - point))
        np.testing.assert_array_equal(project(point, clean), nearest)
    tied = project(np.ones(shape, np.float32), np.zeros(shape, np.float32))
    assert sizes(norm, np.asarray(tied)[None] > 0) == eps


def test_the_channels_are_the_shorter_end_axis():
    shapes = {(28, 28): (), (4, 4, 3): (2,), (3, 4, 4): (0,), (13, 64, 64): (0,), (8, 32, 32, 3): (3,)}
    assert {shape: channel_axes(shape) for shape in shapes} == shapes


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (SHAPE, {"norm": "L0", "eps": 8 / 255}, "whole number"),
        (SHAPE, {"norm": "patch", "eps": 2, "bounds": (0, np.inf)}, "finite bounds"),
        (SHAPE, {"norm": "L0", "eps": 2, "attack": "autoattack"}, "not defined for L0"),
        (SHAPE, {"norm": "patch", "eps": 2, "attack": "apgd-ce"}, "not defined for patch"),
        (SHAPE, {"norm": "L0", "eps": 2, "attack": attacks.pgd(step_size=0.1)}, "Leave step_size out"),
        (SHAPE, {"norm": "L2", "eps": 2, "attack": "sparse-search"}, "not defined for L2"),
        ((48,), {"norm": "patch", "eps": 2}, "A patch needs images shaped"),
        ((5, 5, 5), {"norm": "L0", "eps": 2}, "which axis"),
    ],
)
def test_what_makes_no_sense_is_refused(shape, options, cause):
    with pytest.raises(InputError, match=cause):
        make(shape).evaluate(**options)


def test_a_users_own_l0_takes_the_name_and_is_searched_as_well(monkeypatch):
    monkeypatch.setitem(threat.NORMS, "L0", threat.NORMS["L0"])

    class L0(a3jax.Threat):
        name = "L0"

        def length(self, vector):
            return jnp.sum(vector != 0)

        def project(self, point, clean):
            point = self.clip(point)
            ranks = jnp.argsort(jnp.argsort(-jnp.abs(point - clean).ravel())).reshape(clean.shape)
            return jnp.where(ranks + 1 <= self.eps, point, clean)

    linear = make()
    report = linear.evaluate(norm="L0", eps=3, budget=100)
    np.testing.assert_array_equal(report.robust, worst_margins(linear, "L0-entries", 3) < 0)
    assert a3jax.verify(report, linear.model)
