"""Models that hide their gradients, whose robust set is still that of the linear model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from a3jax.core.classifier import Classifier
from a3jax.engine.model import TracedModel
from a3jax.transforms import jumps, tracing
from a3jax.transforms.gradients import routes, surrogates
from tests.linear import assert_witnesses, codes
from tests.test_checks import backwards, looping

pytestmark = pytest.mark.usefixtures("wide_batches")

KEY = np.zeros(2, np.uint32)
POINTS = np.random.default_rng(0).uniform(-1, 1, (2, 4000)).astype("f")
RMS = np.sqrt(np.mean(POINTS[:, ::13] ** 2, axis=1, keepdims=True))


def traced(function):
    return tracing.trace(Classifier(lambda _, x: function(x), None), POINTS.shape)


def slope(function, widening=(0, 0), smoothing=(0, 0), points=POINTS):
    """The surrogate's derivative of an elementwise function. No value may change."""
    jaxpr, weights = traced(function)
    widths = np.float32(smoothing), np.float32(widening)
    outputs, pull_back = jax.vjp(
        lambda x: surrogates.run(jaxpr, weights, x, KEY, *widths), jnp.asarray(points)
    )
    np.testing.assert_array_equal(outputs, function(jnp.asarray(points)))
    return pull_back(jnp.ones_like(outputs))[0]


LEVELS, TABLE = jnp.linspace(-1, 1, 9), jnp.linspace(-1, 1, 201)
STEPS = {
    "sign": jnp.sign,
    "cast-comparison": lambda a: (a > 0).astype(a.dtype),
    "where": lambda a: jnp.where(a < 0, -1.0, 2.0),
    "heaviside": lambda a: 3.0 * (a >= 0),
    "sharp-tanh": lambda a: jnp.tanh(1e4 * a),
    "sharp-sigmoid": lambda a: jax.nn.sigmoid(1e4 * a),
    "round": lambda a: jnp.round(100 * a) / 100,
    "floor": lambda a: jnp.floor(100 * a) / 100,
    "softplus": lambda a: jax.nn.softplus(a),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_surrogate_is_the_secant_and_at_width_0_the_true_derivative(name):
    function, delta = STEPS[name], 0.5 * RMS
    found = slope(function, [0.5, 0])
    secant = (function(POINTS + delta) - function(POINTS - delta)) / (2 * delta)
    assert np.mean(np.abs(found - secant)[0] < 0.02) > 0.995
    np.testing.assert_allclose(
        found[1], jax.grad(lambda a: function(a).sum())(POINTS)[1], rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (100 * a).astype(jnp.int32).astype(a.dtype) / 100,
        lambda a: (((100 * a + 100).astype(jnp.uint8) >> 1) << 1).astype(a.dtype) / 100,
        lambda a: TABLE[(100 * a + 100).astype(int)],
        lambda a: a + 1e-3 * jnp.sin(1e5 * a),
        lambda a: a - a % 0.01,
        lambda a: lax.stop_gradient(a),
        lambda a: a + lax.stop_gradient(jnp.round(100 * a) / 100 - a),
        lambda a: jax.pure_callback(np.asarray, a, a),
        lambda a: lax.fori_loop(0, 2, lambda _, a: jnp.round(100 * a) / 100, a),
        lambda a: LEVELS[jnp.argmin((a[..., None] - LEVELS) ** 2, axis=-1)],
        looping,
        backwards,
    ],
    ids=[
        "cast",
        "bits",
        "table",
        "ripple",
        "remainder",
        "stop",
        "straight",
        "callback",
        "scan",
        "codebook",
        "while",
        "rule",
    ],
)
def test_what_is_nearly_the_identity_has_nearly_its_slope(function):
    np.testing.assert_allclose(slope(function, [0.2, 0.2])[np.abs(POINTS) < 0.7], 1, atol=0.12)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: jnp.sqrt(jax.nn.relu(2 * a)),
        lambda a: jnp.abs(lax.complex(a, 1 - a)),
        lambda a: lax.clamp(-(a[:, ::-1] ** 2), a, a[:, ::-1] ** 2),
    ],
    ids=["root-of-relu", "complex", "varying-clamp"],
)
def test_width_0_is_the_true_gradient_of_an_honest_model(function):
    true = jax.grad(lambda a: function(a).sum())(POINTS)
    np.testing.assert_allclose(slope(function, [0, 0]), true, rtol=1e-3, atol=1e-3)


def test_a_users_own_rule_stays_a_candidate():
    np.testing.assert_array_equal(slope(backwards, [0, 0]), -1)


def test_a_sharp_softmax_gets_the_derivative_of_a_soft_one():
    def first_of_two(a):
        return jax.nn.softmax(1e3 * jnp.stack([a, -a], -1))[..., 0]

    soft = jax.grad(lambda a: jax.nn.sigmoid(2 * a / RMS).sum())(POINTS)
    np.testing.assert_allclose(slope(first_of_two, [1, 1]), soft, rtol=0.1)


ACTIVATIONS = np.float32([np.linspace(-1, 1, 4000), np.linspace(-8, 4, 4000)]) + 1 / 64
SCALE = np.sqrt(np.mean(ACTIVATIONS[:, ::13] ** 2, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("relu", "leak"),
    [
        (jax.nn.relu, 0),
        (jax.jit(jax.nn.relu), 0),
        (jax.checkpoint(jax.nn.relu), 0),
        (lambda a: jnp.maximum(a, 0), 0),
        (lambda a: jnp.maximum(jnp.zeros_like(a), a), 0),
        (lambda a: jnp.clip(a, min=0), 0),
        (lambda a: -jnp.minimum(-a, 0), 0),
        (lambda a: jnp.where(a > 0, a, 0), 0),
        (lambda a: jnp.where(a <= 0, 0.0, a), 0),
        (lambda a: a * (a > 0), 0),
        (lambda a: (a + jnp.abs(a)) / 2, 0),
        (lambda a: jax.nn.leaky_relu(a, 0.1), 0.1),
        (lambda a: jnp.maximum(a, 0.1 * a), 0.1),
        (jax.nn.relu6, 0),
        (lambda a: lax.scan(lambda _, gain: (None, jax.nn.relu(a) * gain), None, jnp.ones(2))[1].mean(0), 0),
        (lambda a: lax.cond(a.mean() > -99, jax.nn.relu, jnp.tanh, a), 0),
    ],
)
def test_every_spelling_of_relu_is_smoothed_and_no_output_changes(relu, leak):
    def shifted(x):  # a ReLU of the pixels themselves would be a clip
        return relu(x - 1)

    assert surrogates.RELU in surrogates.replaced(traced(shifted)[0])
    found = slope(shifted, smoothing=[0, 0.5], points=ACTIVATIONS + 1)
    ramps = np.stack([ACTIVATIONS[0] > 0, np.clip(0.5 + ACTIVATIONS[1] / SCALE[1], 0, 1)])
    np.testing.assert_allclose(found, leak + (1 - leak) * ramps, atol=1e-6)


@jax.custom_jvp
def straight_through(a):
    return jnp.clip(a, 0, 1)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@pytest.mark.parametrize(
    "function",
    [
        jnp.tanh,
        straight_through,
        lambda a: a / jnp.sqrt(jnp.maximum(a.var(axis=1, keepdims=True), 0)),
        lambda a: jax.nn.softmax(a) * a,
    ],
    ids=["smooth", "own-rule", "guard", "softmax"],
)
def test_other_derivatives_are_left_alone(function):
    found = slope(lambda x: function(x - 1), smoothing=[1, 1], points=ACTIVATIONS + 1)
    np.testing.assert_allclose(found, jax.grad(lambda a: function(a).sum())(ACTIVATIONS), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"keepdims": True}, {"keepdims": True, "where": np.arange(10) > 0}],
    ids=["plain", "keepdims", "masked"],
)
def test_logsumexp_is_neither_a_masking_nor_a_head(linear, options):
    def normalised(_, images):
        logits = linear.logits(images)
        return logits - jax.nn.logsumexp(logits, 1, **options).reshape(-1, 1)

    model = TracedModel(Classifier(normalised, None), (4, 4, 3), 0)
    assert surrogates.replaced(model.program.jaxpr) == set()
    assert model.choices == routes.Survey()
    assert model.cut is None or "where" in options


def test_the_sign_of_a_kernel_machines_sum_is_a_step():
    def decision(a):
        return jnp.sign((np.float32([1, -1]) * jnp.exp(-((a[..., None] - np.float32([1, -1])) ** 2))).sum(-1))

    assert np.mean(slope(decision, [1, 1]) > 0) > 0.3


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (a[:, :, None] > a[:, None, :]).sum(-1),
        lambda a: jnp.searchsorted(LEVELS, a),
        lambda a: lax.custom_linear_solve(lambda x: x, a, lambda _, b: jnp.floor(b), symmetric=True),
    ],
    ids=["pairwise-ranks", "search", "within-a-solver"],
)
def test_a_step_in_an_unusual_spelling_can_jump(function):
    assert jumps.can_jump(tracing.make_program(traced(lambda a: 1.0 * function(a))[0]))


def top_two(z):
    return lax.top_k(z, 2)[0].mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("head", "cut_off"),
    [
        (lambda z: jax.nn.one_hot(z.argmax(1), 10), True),
        (lambda z: jax.nn.one_hot(z.argmax(1), 11), True),
        (lambda z: jnp.tanh(200 * (z - top_two(z))), True),
        (lambda z: jax.nn.softmax(z.astype(jnp.bfloat16)), True),
        (lambda z: jax.nn.one_hot(z.astype(jnp.bfloat16).argmax(1), 10), True),
        (lambda z: jnp.log(jnp.exp(z - jax.nn.logsumexp(z, 1, keepdims=True)) + 1e-12), True),
        (lambda z: jnp.log(jax.nn.softmax(z) + 1e-12), True),
        (lambda z: jax.nn.log_softmax(jax.nn.softmax(z)), True),
        (jax.nn.relu, True),
        (jax.nn.log_softmax, False),
        # These decide otherwise than the largest logit does, so the search has to see them.
        (lambda z: jnp.tanh(z).at[:, 3].set(-9), False),
        (lambda z: jnp.abs(z), False),
        (lambda z: jnp.tanh(200 * z), False),
        (lambda z: jnp.column_stack([z, jnp.where(z.max(1) < -25, 1e4, -1e9)]), False),
        (lambda z: jnp.where(z.max(1, keepdims=True) < -25, jnp.eye(10)[9], z), False),
    ],
    ids=[
        "one-hot",
        "wider",
        "tanh",
        "softmax",
        "one-hot-of-bfloat16",
        "floored-logsumexp",
        "floored-softmax",
        "normalised-twice",
        "relu",
        "log-softmax",
        "masked",
        "absolute",
        "ties",
        "rejects",
        "abstains",
    ],
)
def test_a_head_is_cut_off_only_if_it_keeps_the_winner(linear, head, cut_off):
    model = TracedModel(Classifier(lambda _, x: head(linear.logits(x)), None), (4, 4, 3), 0)
    assert (model.cut is not None, model.notes) == (cut_off, [])
    assert model.at_size(4)[0].classes == model.classes


def test_the_default_attack_is_exact_behind_several_maskings_at_once(linear):
    def model(images):
        rounded = jnp.round(255 * images) / 255
        logits = linear.logits(lax.stop_gradient(rounded + 1e-6 * jnp.sin(1e7 * rounded)))
        return jnp.tanh(200 * (logits - top_two(logits)))

    eps = np.round(linear.half_eps("Linf") * 255) / 255
    report = linear.evaluate(model, eps=eps)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, model)
    assert "surrogate gradients for: round, sin, stop_gradient." in str(report)
    assert "flatten its margins" in str(report)
    assert codes(report) == {"zero-gradients"}
    assert report.forward_passes < 1.3 * linear.evaluate(eps=eps).forward_passes
