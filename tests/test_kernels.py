"""Kernels and losses, one image at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from a3jax import kernels
from a3jax.core import keys, losses
from a3jax.core.losses import Loss
from a3jax.core.threat import L1, L2, Linf
from a3jax.kernels import Bias, Reply, Task

LOGITS = np.float32([0.5, 3.0, -1.0, 2.0, 1.5])


def make_task(shape=(6, 6, 3), classes=5):
    return Task(jnp.full(shape, 0.5, jnp.float32), jnp.int32(1), jnp.int32([3, 4, 0, 2, *range(5, classes)]))


def key(number=0):
    return keys.fold(keys.stream(0), image=number)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (Loss.WEIGHTED, 1.5 - 3.0),
        (Loss.MARGIN, 2.0 - 3.0),
        (Loss.CROSS_ENTROPY, special.logsumexp(LOGITS) - 3.0),
        (Loss.DLR, (2.0 - 3.0) / (3.0 - 1.5)),
        (Loss.TARGETED_DLR, (1.5 - 3.0) / (3.0 - (1.5 + 0.5) / 2)),
    ],
)
def test_losses_match_their_formulas(loss, expected):
    evaluate = jax.jit(
        lambda z: losses.value_and_gradient(
            z, make_task().goal, make_task().aim(loss, 2 * (loss != Loss.MARGIN))
        )
    )
    value, gradient = evaluate(LOGITS)
    assert value == pytest.approx(expected, rel=1e-6)
    differences = [
        (evaluate(LOGITS + h)[0] - evaluate(LOGITS - h)[0]) / 0.02 for h in 0.01 * np.eye(5, dtype="f")
    ]
    np.testing.assert_allclose(gradient, differences, atol=1e-3)


def test_classes_with_the_same_fields_are_never_confused_by_jit():
    nodes = [
        Linf(1.0),
        L2(1.0),
        L1(1.0),
        kernels.SphereNoise(1.0),
        kernels.Pgd(),
        kernels.Fab(),
        kernels.Square(),
    ]
    for first, second in itertools.combinations(nodes, 2):
        assert jax.tree.structure(first) != jax.tree.structure(second)


@pytest.mark.parametrize(("steps", "floor"), [(8, 0.1), (10, 0.1), (11, 0.001), (50, 0.001)])
def test_pgd_step_follows_the_released_cosine(steps, floor):
    index = np.arange(steps)
    expected = floor + (1 - floor) * (1 + np.cos(np.pi * index / (steps + 1))) / 2
    np.testing.assert_allclose(jax.jit(kernels.Pgd(steps).cosine)(index), expected, atol=1e-6)


def directions(bias):
    return np.asarray(jax.vmap(lambda number: bias.sample(make_task(), key(number)))(np.arange(2000)))


def test_plain_odi_directions_are_uniform_and_independent():
    drawn = directions(Bias())
    np.testing.assert_allclose(np.quantile(drawn, [0, 0.5, 1], axis=0).T, [[-1, 0, 1]] * 5, atol=0.08)
    neighbours = np.hstack([drawn[1:], drawn[:-1]])
    np.testing.assert_allclose(np.corrcoef(neighbours.T), np.eye(10), atol=0.1)


def test_biased_directions_set_the_true_class_and_the_ranked_rivals():
    drawn = directions(Bias(-0.5, 0.1, (2, 1), (-0.8, 0.8)))
    np.testing.assert_allclose(np.quantile(drawn[:, 1], [0, 0.5, 1]), [-0.5, -0.2, 0.1], atol=0.03)
    np.testing.assert_allclose(drawn[:, [4, 3]], [[-0.8, 0.8]] * 2000)
    assert np.ptp(drawn[:, [0, 2]], axis=0).min() > 1.9


def test_a_random_rival_is_never_the_label():
    favoured = directions(Bias(weights=(0.8, 0.0))) == np.float32(0.8)
    assert (favoured.sum(axis=1) == 1).all()
    np.testing.assert_allclose(favoured.mean(axis=0), [0.25, 0, 0.25, 0.25, 0.25], atol=0.04)


def walk(kernel, threat, task, loss_at):
    """Drives a kernel by hand, and returns each query and state."""
    step = jax.jit(kernel.step)
    history = [jax.jit(kernel.init)(threat, task, task.clean, key())]
    for index in range(len(kernel.passes(task.classes))):
        reply = Reply(np.float32(loss_at(index)), np.False_, np.ones(task.clean.shape, np.float32))
        history.append(step(threat, task, *history[-1], reply, np.int32(index)))
    return history


@pytest.mark.parametrize(
    ("loss_at", "halvings"), [(lambda i: -i, [22, 41, 57, 70, 80, 87, 93, 99]), (lambda i: i, [])]
)
def test_apgd_halves_its_step_at_the_published_checkpoints_only_when_stalled(loss_at, halvings):
    sizes = np.array([state.step_size for _, state in walk(kernels.Apgd(), Linf(0.1), make_task(), loss_at)])
    assert sizes[0] == np.float32(0.2)
    assert np.flatnonzero(sizes[1:] == sizes[:-1] / 2).tolist() == halvings


def test_apgd_under_l1_narrows_its_ball_in_three_phases():
    assert [(p.radius, p.steps) for p in kernels.Apgd().phases(L1(1.0))] == [(3, 30), (2, 30), (1, 40)]


def test_square_makes_the_same_moves_with_channels_first():
    last = make_task((6, 7, 3))
    first = last._replace(clean=np.moveaxis(last.clean, -1, 0))
    points = [
        np.array([query.point for query, _ in walk(kernels.Square(20), Linf(0.1), task, lambda i: i)])
        for task in (first, last)
    ]
    np.testing.assert_array_equal(np.moveaxis(points[0], 1, -1), points[1])


@pytest.mark.parametrize("shape", [(6, 6, 3), (3, 7, 1), (20,)])
@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5), L1(2.0)], ids=lambda threat: threat.name)
def test_square_stays_in_the_ball_and_reaches_every_pixel(threat, shape):
    task = make_task(shape)
    points = np.array([query.point for query, _ in walk(kernels.Square(300), threat, task, lambda i: i)])
    assert threat.distances(points, np.asarray(task.clean)).max() <= threat.eps * (1 + 1e-5)
    moved = (np.abs(np.diff(points, axis=0)) > 0.02).any(axis=0)
    assert (moved.any(axis=-1) if moved.ndim == 3 else moved).all()
