"""The geometry, against general-purpose optimisers."""

import jax
import numpy as np
import pytest
from scipy import optimize

from a3jax.core.bounds import read_bounds
from a3jax.core.threat import NORMS, TOLERANCE
from tests.linear import ORDERS

SIZE = 12


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng, rng.uniform(-0.2, 1.2, SIZE).clip(0, 1).astype(np.float32)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.2), ("L2", 0.5), ("L1", 1.0)])
def test_projection_is_the_nearest_point_of_ball_and_box(norm, eps):
    project = jax.jit(NORMS[norm](eps).project)
    for seed in range(10):
        rng, clean = draw(seed)
        offset = rng.normal(size=SIZE) * 0.4
        # In sizes along the offset's signs, every constraint is smooth.
        room = np.minimum(np.where(offset > 0, 1 - clean, clean), eps).astype(float)
        power = {"Linf": 0, "L2": 2, "L1": 1}[norm]
        ball = [{"type": "ineq", "fun": lambda s, p=power: eps**p - np.sum(s**p)}] if power else []
        best = optimize.minimize(
            lambda s, o=offset: np.sum((s - np.abs(o)) ** 2),
            np.zeros(SIZE),
            bounds=[(0, r) for r in room],
            constraints=ball,
            method="SLSQP",
            tol=1e-12,
        )
        ours = project((clean + offset).astype(np.float32), clean)
        np.testing.assert_allclose(ours, clean + np.sign(offset) * best.x, atol=2e-5)


@pytest.mark.parametrize("norm", ORDERS)
def test_radius_zero_and_zero_gradients_give_no_nan(norm):
    _, clean = draw(0)
    np.testing.assert_array_equal(NORMS[norm](0.0).project(clean + 0.1, clean), clean)
    np.testing.assert_array_equal(NORMS[norm](0.5).project(clean, clean), clean)
    assert not NORMS[norm](0.5).unit(np.zeros(SIZE, np.float32)).any()


def test_a_faint_slope_without_bounds_gives_no_nan():
    threat = NORMS["L2"](1e18, read_bounds((-np.inf, np.inf)))
    point = threat.project(np.float32([1e-10, 0]), np.zeros(2, np.float32))
    np.testing.assert_array_equal(point, np.float32([1e-10, 0]))


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_unit_step_has_length_one_at_any_scale(scale):
    gradient = (np.random.default_rng(0).normal(size=SIZE) * scale).astype(np.float32)
    assert np.linalg.norm(NORMS["L2"](1.0).unit(gradient)) == pytest.approx(1, abs=1e-6)


def shortest_move(norm, weight, room, needed):
    bounds = [(0, r) for r in room]
    if norm == "L1":
        return optimize.linprog(np.ones(SIZE), A_eq=[weight], b_eq=[needed], bounds=bounds).fun
    if norm == "Linf":
        return optimize.brentq(lambda t: weight @ np.minimum(t, room) - needed, 0, 1)
    plane = {"type": "eq", "fun": lambda s: weight @ s - needed}
    return (
        optimize.minimize(lambda s: s @ s, room / 2, bounds=bounds, constraints=plane, tol=1e-12).fun ** 0.5
    )


@pytest.mark.parametrize("norm", ORDERS)
def test_move_to_plane_is_the_shortest_one_in_the_box(norm):
    move_to_plane = jax.jit(NORMS[norm](1.0).move_to_plane)
    for seed in range(10):
        rng, point = draw(seed)
        normal, side = rng.normal(size=SIZE).astype(np.float32), rng.choice([-1, 1])
        room = np.where(-side * normal > 0, 1 - point, point).astype(float)
        reach = np.abs(normal) @ room
        needed = rng.uniform(0.1, 0.9) * reach
        move = np.asarray(move_to_plane(point, normal, np.float32(side * needed)))
        assert normal @ move == pytest.approx(-side * needed, rel=1e-4)
        assert np.all((point + move >= -1e-6) & (point + move <= 1 + 1e-6))
        length = np.linalg.norm(move, ORDERS[norm])
        assert length == pytest.approx(shortest_move(norm, np.abs(normal), room, needed), rel=1e-3)

        beyond_the_box = move_to_plane(point, normal, np.float32(side * 2 * reach))
        np.testing.assert_allclose(np.abs(beyond_the_box), room, atol=1e-6)


def test_float32_overshoot_is_within_the_tolerance_and_no_more_is():
    threat, clean = NORMS["Linf"](8 / 255), np.float32([[0.1]])
    corner = clean + np.float32(8 / 255)
    assert 0 < threat.distances(corner, clean)[0] - 8 / 255 < TOLERANCE
    assert threat.admits(corner, clean).all()
    assert not threat.admits(corner + np.float32(2e-7), clean).any()
    assert not threat.admits(np.float32([[-1e-9], [np.nan]]), np.zeros((2, 1), np.float32)).any()


@pytest.mark.parametrize("norm", ORDERS)
def test_points_just_outside_are_pulled_in(norm):
    rng = np.random.default_rng(0)
    clean = rng.uniform(0.3, 0.7, (20, 3072)).astype(np.float32)
    offset = rng.uniform(-0.1, 0.1, clean.shape)
    eps = np.linalg.norm(offset[0], ORDERS[norm])
    offset *= eps * (1 + 1e-5) / np.linalg.norm(offset, ORDERS[norm], axis=1, keepdims=True)
    threat, points = NORMS[norm](eps), (clean + offset).astype(np.float32)
    assert not threat.admits(points, clean).any()
    pulled = threat.pull_inside(points, clean)
    assert threat.admits(pulled, clean).all()
    np.testing.assert_allclose(pulled, points, atol=2e-6)
