"""Binary models with one output, and sigmoids that saturate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax.core.images import Images
from a3jax.evaluation.inputs.opening import open_model
from a3jax.transforms import tracing, unstable
from a3jax.transforms.gradients import sigmoids
from tests.linear import Linear, suggestions

pytestmark = pytest.mark.usefixtures("wide_batches")

LINEAR = Linear.make(classes=2)
ATTACK = a3jax.attacks.pgd(steps=12, restarts=1)
sigmoid = jax.nn.sigmoid


def logit(images):
    return LINEAR.logits(images) @ np.float32([-1, 1])


def pair(p):
    return jnp.stack([1 - p, p], axis=1)


@pytest.mark.parametrize(
    ("head", "scale", "note"),
    [
        (lambda z: z[:, None], 1, "as the logit"),
        (lambda z: z[:, None], 1e-6, "as the logit"),
        (sigmoid, 1, "as the probability"),
        (sigmoid, 1e3, "as the probability"),
        (lambda z: (sigmoid(z) + sigmoid(2 * z))[:, None] / 2, 1, "as the probability"),
        (lambda z: pair(sigmoid(z)), 1e3, "the logits behind them"),
    ],
    ids=["logit", "small-logit", "sigmoid", "saturated-sigmoid", "ensemble", "saturated-pair"],
)
def test_binary_models_are_exact_with_no_wrapper(head, scale, note):
    model = a3jax.Classifier(lambda scale, images: head(scale * logit(images)), jnp.float32(scale))
    report = LINEAR.evaluate(model, attack=ATTACK)
    LINEAR.assert_exact(report)
    assert report.findings == []
    assert note in report.notes[0]
    assert a3jax.verify(report, model)


SQUASH = jax.jit(lambda z: sigmoid(z))


@pytest.mark.parametrize(
    "head",
    [
        lambda z: pair(1 / (1 + jnp.exp(-z))),
        lambda z: pair((jnp.exp(-z) + 1) ** -1),
        lambda z: pair((odds := jnp.exp(z)) / (1 + odds)),
        lambda z: pair((1 + jnp.tanh(z / 2)) / 2),
        lambda z: pair(jnp.clip(sigmoid(z), 1e-7, 1 - 1e-7)),
        lambda z: pair(jax.nn.softmax(jnp.stack([z, 2 * z], axis=1))[:, 1]),
        lambda z: pair(sigmoid(z.astype(jnp.float16)).astype(jnp.float32)),
        lambda z: jnp.column_stack([sigmoid(-z), sigmoid(z)]),
        jax.jit(lambda z: pair(SQUASH(z * SQUASH(0 * z + 50)))),
    ],
    ids=["exp", "power", "odds", "tanh", "clipped", "softmax", "half", "two-sigmoids", "shared-call"],
)
def test_the_search_sees_the_logit_behind_any_spelling_of_a_sigmoid(head):
    z = np.float32([-300, -0.5, 2, 300])
    closed, _ = tracing.trace(a3jax.Classifier(lambda _, x: head(x[:, 0]), None), (4, 1))
    undone = sigmoids.without_sigmoid(closed)
    (logits,) = jax.jit(lambda *inputs: unstable.evaluate(undone, *inputs))(
        z[:, None], np.zeros(2, np.uint32)
    )
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], z, rtol=1e-6)


@pytest.mark.parametrize(
    "head", [lambda p: p**2, lambda p: 0.9 * p, lambda p: jnp.maximum(p, 0.6), jnp.round]
)
def test_a_sigmoid_that_is_not_the_last_step_is_left_alone(head):
    closed, _ = tracing.trace(a3jax.Classifier(lambda _, x: pair(head(sigmoid(x[:, 0]))), None), (4, 1))
    assert sigmoids.without_sigmoid(closed) is None


def test_a_logit_is_known_by_its_linear_layer_when_every_value_is_positive():
    model = open_model(lambda x: logit(x) + 100, Images(LINEAR.images), LINEAR.labels, seed=0)
    assert "as the logit" in model.notes[0]


@pytest.mark.parametrize(
    "head", [jax.nn.log_sigmoid, lambda z: 100 * sigmoid(z)], ids=["logarithm", "percent"]
)
def test_one_output_of_another_kind_is_refused(head):
    with pytest.raises(a3jax.InputError, match="unclear whether that is a logit"):
        LINEAR.evaluate(lambda x: head(logit(x)))


@pytest.mark.parametrize(("scale", "message"), [(1e-3, "unclear"), (0.08, "read as a probability")])
def test_a_linear_score_that_parts_at_one_half_is_refused_with_code_that_works(scale, message):
    linear = Linear.make(classes=2, n=120)

    def score(images):
        return 0.5 + scale * logit(images)

    with pytest.raises(a3jax.InputError, match=message) as refusal:
        linear.evaluate(score)
    for code, model in zip(suggestions(refusal), (logit, score), strict=True):
        outputs = eval(code, {"model": model, "jnp": jnp})(linear.images)
        np.testing.assert_array_equal(outputs.argmax(1), linear.logits(linear.images).argmax(1))
