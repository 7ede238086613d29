"""Data that doesn't fit the model is refused with what fits, and data that does never is."""

import tracemalloc

import numpy as np
import pytest

import a3jax
from a3jax.cli.main import main
from a3jax.evaluation.checks import mismatch
from tests.linear import QUICK, Linear, codes, suggestions

pytestmark = pytest.mark.usefixtures("wide_batches")

LINEAR = Linear.make(n=200)


def guesses(rng, truth, classes, accuracy):
    return np.where(rng.random(len(truth)) < accuracy, truth, rng.integers(0, classes, len(truth)))


@pytest.mark.parametrize(
    ("absent", "numbers", "message"),
    [
        (3, [0, 1, 2, -1, 3, 4, 5, 6, 7, 8], "--classes"),
        (None, [7, 1, 0, 2, 3, 4, 5, 6, 8, 9], "--classes"),
        (None, [1, 2, 3, 4, 5, 6, 0, 7, 8, 9], "--classes"),
        (None, [4, 9, 0, 7, 1, 3, 8, 2, 6, 5], "--classes"),
        (None, np.arange(1, 11), "count from 1"),
        (9, np.arange(1, 11), "count from 1"),
        (0, np.arange(-1, 9), "off by 1"),
    ],
    ids=["absent", "renamed", "capitalised", "shuffled", "from-1", "from-1-and-absent", "background"],
)
def test_misnumbered_classes_are_refused_with_the_labels_that_fit(absent, numbers, message):
    kept = LINEAR.labels != absent
    images, truth = LINEAR.images[kept], LINEAR.labels[kept]
    labels = np.array(numbers)[truth]
    for function in (a3jax.evaluate, a3jax.check):
        with pytest.raises(a3jax.InputError, match=message) as refusal:
            function(LINEAR.model, images, labels, eps=0.03)
        np.testing.assert_array_equal(eval(suggestions(refusal)[0], {"np": np, "labels": labels}), truth)


def test_the_mended_labels_can_use_the_same_folder(linear, tmp_path):
    with pytest.raises(a3jax.InputError, match="doesn't fit"):
        linear.evaluate(labels=(linear.labels + 1) % 10, attack=QUICK, out_dir=tmp_path)
    linear.assert_exact(linear.evaluate(attack=QUICK, out_dir=tmp_path))


def test_too_few_images_to_be_sure_give_a_finding(linear):
    report = linear.evaluate(
        images=linear.images[:14].transpose(0, 3, 1, 2), labels=linear.labels[:14], eps=0
    )
    assert "data-may-not-fit" in codes(report)


@pytest.mark.parametrize(
    ("shape", "spoil", "message"),
    [
        ((4, 4, 3), lambda x: x[..., ::-1], "BGR"),
        ((3, 4, 4), lambda x: x[:, ::-1], "BGR"),
        ((4, 4, 3), lambda x: x.transpose(0, 3, 1, 2), "NCHW"),
        ((3, 4, 4), lambda x: x.transpose(0, 2, 3, 1), "takes NCHW"),
    ],
    ids=["bgr", "bgr-channels-first", "nchw", "nhwc"],
)
def test_rearranged_images_are_refused_with_those_that_fit(shape, spoil, message):
    linear = Linear.make(n=100, shape=shape)
    images = spoil(linear.images)
    for function in (a3jax.evaluate, a3jax.check):
        with pytest.raises(a3jax.InputError, match=message) as refusal:
            function(linear.model, images, linear.labels, eps=0.03)
        np.testing.assert_array_equal(
            eval(suggestions(refusal)[0], {"np": np, "images": images}), linear.images
        )


def test_trying_other_channels_compiles_nothing(linear, compilations):
    linear.evaluate(eps=0)
    compilations.clear()
    with pytest.raises(a3jax.InputError, match="BGR"):
        linear.evaluate(images=linear.images[..., ::-1])
    assert compilations == []


def constant(rng, labels, classes):
    return np.full(len(labels), rng.integers(classes))


def blind(rng, labels, classes):
    return rng.choice(classes, len(labels), p=rng.dirichlet(np.full(classes, 0.3)))


def weak(rng, labels, classes):
    return guesses(rng, labels, classes, rng.uniform(0, 0.6))


def cannot_tell_pairs_apart(rng, labels, classes):
    """The hardest sound model: a swap within any pair is exactly as good as the given order."""
    return np.minimum(labels ^ rng.integers(0, 2, len(labels)), classes - 1)


def random_weights(rng, labels, classes):
    """Its predictions follow the labels a little, in an order that means nothing."""
    return guesses(rng, rng.permutation(classes)[labels], classes, 0.15)


@pytest.mark.parametrize("model", [constant, blind, weak, cannot_tell_pairs_apart, random_weights])
def test_no_simulated_sound_model_is_refused(model):
    rng, findings = np.random.default_rng(0), []
    for _ in range(400):
        classes, count = rng.choice([2, 3, 10, 100, 1000]), rng.choice([1, 2, 5, 10, 20, 60, 200, 1000])
        labels = rng.choice(classes, count, p=rng.dirichlet(np.full(classes, rng.choice([0.2, 1, 100]))))
        findings += mismatch.check_order(labels, model(rng, labels, classes), classes)
    assert len(findings) <= 1


@pytest.mark.parametrize(
    ("count", "spoil"),
    [
        (200, lambda truth, rng: truth + 1),
        (1000, lambda truth, rng: truth - (truth > 9000)),
        (100_000, lambda truth, rng: rng.permutation(21_000)[truth]),
    ],
    ids=["from-1", "absent", "shuffled"],
)
def test_21000_classes_are_checked_in_little_memory(count, spoil):
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 20_999, count)
    labels, predictions = spoil(truth, rng), guesses(rng, truth, 21_000, 0.7)
    assert mismatch.check_order(truth, predictions, 21_000) == []
    tracemalloc.start()
    try:
        with pytest.raises(a3jax.InputError, match="renumbered") as refusal:
            mismatch.check_order(labels, predictions, 21_000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    mended = eval(suggestions(refusal)[-1], {"labels": labels, "error": refusal.value})
    assert np.mean(mended == truth) > 0.9
    assert len(str(refusal.value)) < 600


def test_a_model_that_really_swaps_two_classes_is_evaluated_on_request(tmp_path, capsys):
    swapped = Linear(LINEAR.params, LINEAR.images, np.array([1, 0, 3, 2, *range(4, 10)])[LINEAR.labels])
    with pytest.raises(a3jax.InputError, match="trust_labels=True"):
        swapped.evaluate(eps=0.03, attack=QUICK)
    report = swapped.evaluate(eps=0.03, attack=QUICK, trust_labels=True)
    swapped.assert_exact(report)
    assert "data-may-not-fit" not in codes(report)
    assert a3jax.check(swapped.model, swapped.images, swapped.labels, eps=0.03, trust_labels=True)

    np.savez(tmp_path / "test.npz", images=swapped.images, labels=swapped.labels)
    command = ["evaluate", f"--model={__name__}:load", f"--data={tmp_path / 'test.npz'}", "--eps=0"]
    assert [main(command), main([*command, "--trust_labels"])] == [1, 0]
    assert "--trust_labels" in capsys.readouterr().err


def load():
    return LINEAR.model
