"""Test sets that come as batches, and pixels that rounding has left outside [0, 1]."""

import itertools

import numpy as np
import pytest

import a3jax
from a3jax.core import loaders
from tests.linear import QUICK, assert_witnesses


def refilled(images, labels, size):
    """Batches in one buffer, as a prefetching loader may give them."""
    buffer = np.empty_like(images[:size])
    for start in range(0, len(images), size):
        part = images[start : start + size]
        buffer[: len(part)] = part
        yield buffer[: len(part)], labels[start : start + size]


def test_an_iterator_of_batches_is_exact(linear):
    stream = refilled(linear.images, linear.labels, 7)
    report = a3jax.evaluate(linear.model, stream, eps=linear.half_eps("Linf"), attack=QUICK, progress=False)
    linear.assert_exact(report)
    assert a3jax.verify(report, linear.model, refilled(linear.images, linear.labels, 60))
    assert not a3jax.verify(report, linear.model, refilled(linear.images[::-1], linear.labels, 60))


def test_the_remedy_for_dictionaries_works(linear):
    source = [{"image": linear.images, "label": linear.labels}]
    with pytest.raises(a3jax.InputError, match="'image', 'label'") as refusal:
        loaders.gathered(source, None)
    remedy = str(refusal.value).partition("as in ")[2].removesuffix(".")
    np.testing.assert_array_equal(loaders.gathered(eval(remedy, {"batches": source}), None)[0], linear.images)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: x, "labels are missing"),
        (lambda x, y: iter([]), "empty"),
        (lambda x, y: iter([x[:2]]), "Batch 0 is a ndarray, not a pair"),
        (lambda x, y: [(x, y, y)], "tuple of 3 parts"),
        (lambda x, y: [(x[:3], y[:4]), (x[3:], y[4:])], "Batch 0 .* one label for each image"),
        (lambda x, y: [(x, y), (x.astype(np.uint8), y)], "images of batch 1 are each uint8"),
        (lambda x, y: [(x, y), (x[:, 1:], y)], r"images of batch 1 .* \(3, 4, 3\)"),
        (lambda x, y: itertools.repeat((x, y)), "repeat for ever"),
    ],
)
def test_refusals(linear, make, message, monkeypatch):
    monkeypatch.setattr(loaders, "host_memory_bytes", lambda: 1e6)
    with pytest.raises(a3jax.InputError, match=message):
        a3jax.evaluate(linear.model, make(linear.images, linear.labels), eps=0.1)


def test_pixels_a_rounding_error_outside_the_box_are_exact(linear):
    images = np.select([linear.images == 0, linear.images == 1], [-3e-8, 1 + 1.2e-7], linear.images).astype(
        "f"
    )
    report = linear.evaluate(images=images, attack=QUICK)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, linear.logits)
    assert images.min() < 0 and a3jax.verify(report, linear.model, images)
