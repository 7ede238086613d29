"""Each analysis against a known answer or an independent implementation."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import special

import a3jax
from a3jax import InputError, analyses
from a3jax.analyses import confidence, pictures
from a3jax.analyses.accuracy import SetAccuracy
from tests.linear import QUICK, Linear, apply

PLAIN = {"attack": QUICK, "progress": False, "batch_size": 4}


def scaled_logits(images):
    """Each image is its own logits, over 40."""
    return 40 * images


def binary_models(*weights):
    """Two-class linear models, against which one signed step is the best attack."""
    return [
        a3jax.Classifier(apply, {"w": np.stack([0 * w, w], 1), "b": np.float32([0, -w.sum() / 2])})
        for w in map(np.float32, weights)
    ]


def interior(seed, *shape):
    """Far enough from 0 and 1 that the box never binds."""
    return np.random.default_rng(seed).uniform(0.3, 0.7, shape).astype(np.float32)


def test_shift_gives_the_exact_accuracies_of_each_set(linear):
    noised = dataclasses.replace(linear, images=analyses.with_noise(linear.images, 0.2))
    eps = linear.half_eps("Linf")
    sets = {"original": (linear.images, linear.labels), "noise": (noised.images, noised.labels)}
    found = analyses.distribution_shift(linear.model, sets, eps=eps, **PLAIN)
    for result, name, case in zip(found, sets, (linear, noised), strict=True):
        clean = np.mean(case.logits(case.images).argmax(1) == case.labels)
        assert result[:4] == (name, 60, clean, case.exact("Linf", eps).mean())
    assert found[1].clean_accuracy < found[0].clean_accuracy


def test_shift_trends_recover_a_line():
    results = [
        [SetAccuracy("original", 9, 1, x, ""), SetAccuracy("fog", 9, 0.9 - x, 0.5 * x + 0.1, "")]
        for x in (0.2, 0.3, 0.6)
    ]
    clean, robust = analyses.shift_trends(results)
    assert (clean[:2], robust[:2]) == (("fog", "clean_accuracy"), ("fog", "robust_accuracy"))
    assert [*clean[2:], *robust[2:]] == pytest.approx([-1, 0.9, -1, 0.5, 0.1, 1])
    assert analyses.shift_trends(results[:2]) == []


def test_noise_has_its_standard_deviation():
    assert analyses.with_noise(np.full((100, 100), 0.5), 0.1).std() == pytest.approx(0.1, rel=0.03)


def test_calibration_error_worked_by_hand():
    # Three images at 0.9, of which two are right, and one at 0.6, which is right.
    diagram = confidence.reliability(np.log([[0.9, 0.1]] * 3 + [[0.4, 0.6]]), np.array([0, 0, 1, 1]), bins=4)
    assert diagram.images.tolist() == [1, 3]
    assert diagram.ece == pytest.approx((3 * (0.9 - 2 / 3) + (1 - 0.6)) / 4)
    assert diagram.overconfidence == pytest.approx((3 * 0.9 + 0.6 - 3) / 4)


def test_calibration_finds_the_temperature_that_drew_the_labels():
    rng = np.random.default_rng(0)
    images = rng.uniform(0, 0.05, (4000, 3)).astype(np.float32)
    labels = (scaled_logits(images) / 0.4 + rng.gumbel(size=images.shape)).argmax(1)
    found = analyses.calibration(scaled_logits, images, labels, fit_share=0.5)
    assert found.temperature == pytest.approx(0.4, rel=0.1)
    assert found.before.images.sum() == 2000
    assert found.before.overconfidence < -0.15
    assert found.after.ece < 0.04

    # A model that returns probabilities must not get a second softmax.
    same = analyses.calibration(lambda x: jax.nn.softmax(scaled_logits(x)), images, labels, fit_share=0.5)
    assert same.temperature == pytest.approx(found.temperature, rel=1e-3)


def test_auroc_counts_pairs_even_where_probabilities_round_to_one():
    rng = np.random.default_rng(0)
    inside, outside = rng.integers(2, 9, 40), rng.integers(0, 6, 30)
    images = [np.stack([0.99 + gap / 1000, 0 * gap, 0 * gap], 1) for gap in (inside, outside)]
    found = analyses.out_of_distribution(scaled_logits, images[0], {"near": images[1], "same": images[0]})
    pairs = [(a > b) + (a == b) / 2 for a, b in itertools.product(inside, outside)]
    assert (found["near"].inliers == 1).all()
    assert (found["near"].auroc, found["same"].auroc) == pytest.approx((np.mean(pairs), 0.5))


@pytest.mark.parametrize("side", [5, 16])
def test_outliers_are_resized_as_pillow_does(side):
    digit = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)
    expected = np.asarray(Image.fromarray(digit).resize((side, side), Image.Resampling.BILINEAR)) / 255
    resized = analyses.as_outliers(digit[None, :, :, None], (side, side, 3))
    np.testing.assert_allclose(resized[0], np.dstack([expected] * 3), atol=1.01 / 255)


def test_fairness_against_the_exact_robust_set(linear):
    report = linear.evaluate(**PLAIN)
    found = analyses.fairness(report)
    right = linear.logits(linear.images).argmax(1) == linear.labels
    classes = sorted(set(linear.labels))
    assert found.classes.tolist() == classes
    assert found.n.tolist() == [list(linear.labels).count(c) for c in classes]
    for flags, accuracies, variation in (
        (right, found.clean_accuracy, found.clean_variation),
        (linear.exact("Linf", report.eps), found.robust_accuracy, found.robust_variation),
    ):
        expected = [flags[linear.labels == c].mean() for c in classes]
        assert accuracies == pytest.approx(expected)
        assert variation == pytest.approx(np.std(expected) / np.mean(expected))
    with pytest.raises(InputError, match="partial"):
        analyses.fairness(dataclasses.replace(report, partial=True))


def test_privacy_against_a_search_over_thresholds():
    w, eps = np.random.default_rng(0).normal(size=8), 0.02
    (model,) = binary_models(w)
    sets = []
    for seed, n, flipped in ((1, 50, 0), (2, 70, 20)):
        images = interior(seed, n, 8)
        sets.append((images, ((images - 0.5) @ w > 0) ^ (np.arange(n) < flipped)))
    leaks = analyses.privacy_leakage(model, *sets, eps=eps)

    for leak, name, loss in zip(leaks, ("clean", "adversarial"), (0, eps * np.abs(w).sum()), strict=True):
        member, other = (special.expit((2 * y - 1) * ((x - 0.5) @ w) - loss) for x, y in sets)
        guesses = {t: (np.mean(member >= t) + np.mean(other < t)) / 2 for t in [0.5, *member, *other]}
        expected = np.mean(member > 0.5), np.mean(other > 0.5), guesses[0.5], max(guesses.values())
        assert leak.inputs == name
        assert leak[1:5] == pytest.approx(expected)
    assert leaks[0].p_value < 0.01
    assert leaks[1].member_accuracy < leaks[0].member_accuracy == 1


def test_the_panels_of_privacy_share_a_scale_that_shows_every_bar():
    leaks = {
        name: [confidence.Leakage("clean", 1, 1, share, 0.5, 1)] for name, share in (("a", 0.55), ("b", 0.9))
    }
    first, second = (axes.get_ylim() for axes in pictures.draw_privacy(leaks).axes)
    assert first == second
    assert first[1] >= 90


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_smoothness_of_linear_layers_is_their_operator_norm(norm):
    rng = np.random.default_rng(0)
    # One direction stands out, so that the ascent has no lesser summit to end on.
    first = np.outer(rng.uniform(1, 2, 6), rng.normal(size=5)) + 0.05 * rng.normal(size=(6, 5))
    second, images = rng.normal(size=(5, 3)), interior(0, 5, 6)
    inner = jax.jit(lambda x: (2 * x) @ first / 2 @ second)  # layers are found inside a nested call too
    layers = analyses.smoothness(inner, images, norm=norm, eps=0.1)

    corners = np.array(list(itertools.product((-1, 1), repeat=6)))
    assert [layer[:3] for layer in layers] == [(1, 0.5, 5), (2, 1, 3)]
    for layer, matrix in zip(layers, (first, first @ second), strict=True):
        order = {"Linf": 1, "L2": 2}[norm]
        constant = np.abs(corners @ matrix).sum(1).max() if norm == "Linf" else np.linalg.norm(matrix, 2)
        relative = np.mean(constant / np.linalg.norm(images @ matrix, order, axis=1))
        assert layer[3:] == pytest.approx((constant, relative), rel=1e-3)


def test_a_layer_that_never_moves_has_a_constant_of_zero():
    model = lambda x: jax.nn.relu(x @ np.ones((6, 4)) - 99) @ np.ones((4, 3)) + x[:, :3]
    dead, logits = analyses.smoothness(model, interior(0, 5, 6), norm="L2", eps=0.1)
    assert (dead.lipschitz, logits.lipschitz) == pytest.approx((0, 1), abs=1e-2)


def test_transfer_between_linear_models_in_closed_form():
    rng, eps = np.random.default_rng(0), 0.03
    weights = {"a": (w := rng.normal(size=8)), "b": w + rng.normal(size=8)}
    images = interior(1, 70, 8)  # more than one batch
    labels = (images - 0.5) @ w > 0
    models = dict(zip(weights, binary_models(*weights.values()), strict=True))
    cells = analyses.transferability(models, images, labels, eps=eps)

    def right(name, points):
        return ((points - 0.5) @ weights[name] > 0) == labels

    assert [cell[:3] for cell in cells] == list(itertools.product(["FGSM", "PGD-10"], "ab", "ab"))
    for cell in cells:
        held = right(cell.target, images - eps * np.outer(2 * labels - 1, np.sign(weights[cell.source])))
        eligible = right(cell.source, images) & right(cell.target, images)
        assert cell[3:] == pytest.approx((held.mean(), eligible.sum(), 1 - held[eligible].mean()))
    assert 0 < cells[1].success_rate < cells[0].success_rate < 1


def test_fgsm_follows_the_gradient_of_cross_entropy(linear):
    other, eps = Linear.make(seed=1), 0.02
    slopes = special.softmax(linear.logits(linear.images).astype(float), axis=1) - np.eye(10)[linear.labels]
    step = eps * np.sign(slopes @ linear.params["w"].T).reshape(linear.images.shape)
    points = (linear.images + step).clip(0, 1)
    models = {"source": linear.model, "other": other.model}
    cells = analyses.transferability(models, linear.images, linear.labels, eps=eps)
    expected = [np.mean(case.logits(points).argmax(1) == linear.labels) for case in (linear, other)]
    assert [cell.accuracy for cell in cells[:2]] == expected


def _opaque(x):
    return jax.pure_callback(lambda a: a, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


IMAGES, LABELS = interior(0, 8, 3), np.zeros(8, int)
NOISY = a3jax.Classifier(lambda _, x, key: x + jax.random.normal(key, x.shape), {}, stochastic=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analyses.calibration(scaled_logits, IMAGES, LABELS, fit_share=0.01), "fit_share"),
        (lambda: analyses.calibration(scaled_logits, IMAGES, LABELS, bins=0), "bins"),
        (lambda: analyses.calibration(NOISY, IMAGES, LABELS), "deterministic"),
        (lambda: analyses.calibration(lambda x: jnp.log(x - 0.4), IMAGES, LABELS), "NaN"),
        (lambda: analyses.out_of_distribution(scaled_logits, IMAGES, IMAGES), "by name"),
        (lambda: analyses.out_of_distribution(scaled_logits, IMAGES, {"a": IMAGES[:, :2]}), "same size"),
        (lambda: analyses.smoothness(scaled_logits, IMAGES), "No eps"),
        (lambda: analyses.smoothness(scaled_logits, IMAGES, norm="L1", eps=1), "Linf or L2"),
        (lambda: analyses.smoothness(_opaque, IMAGES, eps=0.1), "needs gradients"),
        (
            lambda: analyses.privacy_leakage(scaled_logits, (IMAGES, LABELS + 3), (IMAGES, LABELS), eps=0.1),
            "3 cl",
        ),
        (lambda: analyses.distribution_shift(scaled_logits, {"a": (IMAGES, LABELS)}), "shifted set"),
        (lambda: analyses.with_noise(IMAGES, 25), "standard deviation"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
