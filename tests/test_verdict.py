"""The user's own model has the last word, also where a cheaper pass stands in for it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from a3jax import Classifier
from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.engine import platform
from a3jax.engine.cost import Meter
from a3jax.engine.verdict import StandIn
from a3jax.evaluation.inputs.opening import open_model
from a3jax.transforms import jumps, tracing
from tests.linear import Linear

CONTINUOUS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.elu, jax.nn.gelu, jax.nn.softplus, jax.nn.softmax),
    *(jax.nn.log_softmax, jnp.abs, jnp.sort, lambda x: x * (x > 0)),
    lambda x: jnp.where(x < 0.3, 0.3, x),
    lambda x: x + 0 * jax.lax.top_k(x, 2)[0][:, :1],
    lambda x: x[:, jnp.argsort(jnp.cos(jnp.arange(4.0)))],
]
JUMPING = [
    *(jnp.floor, jnp.sign, jnp.argsort, lambda x: x > 0, lambda x: x.astype(jnp.bfloat16)),
    lambda x: (255 * x).astype(jnp.uint8),
    lambda x: jnp.where(x > 0.5, x, 0),
    lambda x: jnp.where(x > 0, x + 1, x),
    lambda x: x * (x == x.max(1, keepdims=True)),
    lambda x: jax.nn.one_hot(x.argmax(1), 4),
    lambda x: jax.nn.relu(jnp.round(x)),
    lambda x: jax.lax.scan(lambda x, _: (jnp.ceil(x), None), x, length=2)[0],
]


def test_steps_casts_and_hard_choices_are_told_from_kinks():
    def can_jump(layer):
        jaxpr, _ = tracing.trace(Classifier(lambda _, x: layer(x).astype(jnp.float32), None), (2, 4))
        return jumps.can_jump.__wrapped__(tracing.unnamed(jaxpr))

    assert [place for place, layer in enumerate(CONTINUOUS) if can_jump(layer)] == []
    assert [place for place, layer in enumerate(JUMPING) if not can_jump(layer)] == []


def test_a_stand_in_gives_the_exact_verdicts_in_any_order_with_few_exact_rows():
    linear, rng = Linear.make(n=4000), np.random.default_rng(0)
    # The last 200 are moved to within rounding of a tie between their two leading classes.
    points, logits = linear.images.copy(), linear.logits(linear.images)
    second, first = logits[-200:].argsort(1)[:, -2:].T
    slopes = (linear.params["w"][:, second] - linear.params["w"][:, first]).T
    gaps = np.ptp(np.sort(logits[-200:], 1)[:, -2:], axis=1) + rng.choice([-3e-4, 3e-4], 200)
    points[-200:] += (slopes * (gaps / (slopes**2).sum(1))[:, None]).reshape(200, 4, 4, 3)
    with platform.acting_as(platform.ACCELERATOR):
        model = open_model(linear.model, Images(linear.images), linear.labels, 0, exact=False)

    meter = Meter()
    verdict = model.verdict(points, linear.labels, meter)
    exact = linear.logits(points.astype(float))
    np.testing.assert_array_equal(verdict.predictions, exact.argmax(1))
    errors = np.abs(
        np.ptp(np.sort(verdict.outputs, 1)[:, -2:], axis=1) - np.ptp(np.sort(exact)[:, -2:], axis=1)
    )
    assert errors.max() > 3e-3 and (errors < verdict.doubt).all() and "TF32 pass gave" in model.notes[0]
    assert 200 <= meter.padding.forward < 350
    # From the search, no false break gets through, and many near misses are not looked at again.
    searched = model.verdict(points[-200:], exact.argmax(1)[-200:], meter := Meter(), from_search=True)
    assert searched.correct.all() and 60 <= meter.padding.forward < 190
    order = rng.permutation(len(points))[:500]
    for part in np.array_split(order, 7):
        again = model.verdict(points[part], linear.labels[part])
        np.testing.assert_array_equal(again.outputs, verdict.outputs[part])


@pytest.mark.parametrize("layer", [jnp.round, lambda z: 3 * jax.nn.softmax(z)], ids=["steps", "a head"])
def test_there_is_no_stand_in_where_its_error_says_nothing(linear, layer):
    model = dataclasses.replace(linear.model, apply=lambda params, x: layer(linear.logits(x)))
    with platform.acting_as(platform.ACCELERATOR):
        traced = open_model(model, Images(linear.images), linear.labels, 0, exact=False)
    outputs = traced.verdict(linear.images, linear.labels).outputs
    np.testing.assert_allclose(outputs, layer(linear.logits(linear.images)), atol=1e-5)


@pytest.mark.parametrize("first_wrong", [0, 64], ids=["on the sample", "later"])
def test_the_authority_takes_over_when_they_disagree(first_wrong):
    """A point is the number of a row of logits. The rough pass is confidently wrong from some row on."""
    logits = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
    rows, goal = np.arange(2000), Goal(logits.argmax(1))

    def rough(rows, _):
        return np.where(
            (rows < first_wrong)[:, None], logits[rows], logits[rows].round()[:, ::-1] + [0.3, 0.6, 0]
        )

    stand_in = StandIn(rough, lambda rows, _: logits[rows], rows[:64], logits[:64], False)
    assert (stand_in.verdict(rows[:64], goal[:64], Meter()) is None) is (first_wrong == 0)
    assert stand_in.verdict(rows, goal, Meter()) is None
    assert "TF32 pass was" in stand_in.objection and stand_in.was_trusted is (first_wrong > 0)
