"""Models that make naive evaluations silently wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import a3jax
from a3jax import attacks
from tests.linear import QUICK, Linear, apply, assert_witnesses, codes

pytestmark = pytest.mark.usefixtures("wide_batches")


def unnamed_softmax(logits):
    return jnp.exp(jax.nn.log_softmax(logits)) @ np.eye(10, dtype="f")


@pytest.mark.parametrize(
    ("head", "scale", "searched"),
    [
        (jax.nn.softmax, 1, ["the logits behind them"]),
        (jax.nn.softmax, 1e4, ["the logits behind them"]),
        (jax.jit(lambda z: jax.nn.softmax(z)), 1e4, ["the logits behind them"]),
        (unnamed_softmax, 1, ["their logarithms"]),
        (jax.nn.log_softmax, 1, []),
        (lambda z: z, 1e4, []),
        (lambda z: z, 1e-6, []),
    ],
    ids=["softmax", "saturated", "saturated-jit", "unnamed-softmax", "log-softmax", "large", "small"],
)
def test_rescaled_outputs_change_nothing(linear, head, scale, searched):
    params = {name: np.float32(scale) * array for name, array in linear.params.items()}
    report = linear.evaluate(a3jax.Classifier(lambda params, x: head(apply(params, x)), params))
    linear.assert_exact(report)
    assert report.findings == []
    assert report.notes == [f"The model returns probabilities, and the search used {s}." for s in searched]


@pytest.mark.parametrize(
    ("head", "code"),
    [
        (lambda z: unnamed_softmax(z * 1e4), "probabilities"),
        (lambda z: jnp.log(jax.nn.softmax(z * 1e4)), "non-finite-logits"),
    ],
    ids=["probabilities", "their-logarithms"],
)
def test_underflow_that_the_search_cannot_undo_is_flagged(linear, head, code):
    report = linear.evaluate(lambda x: head(linear.logits(x)), eps=0)
    assert code in codes(report)
    assert f"[{code}]" in str(report)


@pytest.mark.parametrize(("classes", "attack"), [(2, "apgd-t"), (3, None)])
def test_masked_classes_leave_the_figure_exact_and_in_no_doubt(classes, attack):
    linear = Linear.make(classes=classes)

    def model(images):
        return jnp.pad(linear.logits(images), ((0, 0), (0, 10 - classes)), constant_values=-jnp.inf)

    report = linear.evaluate(model, attack=attack)
    linear.assert_exact(report)
    assert report.findings == []
    assert report.notes == [f"The model masks {10 - classes} of its 10 classes with -inf."]


@pytest.mark.parametrize(("favourite", "code"), [(3, "one-class"), (5, "near-chance")])
def test_a_model_that_gives_one_class_to_unbalanced_labels_is_flagged(linear, favourite, code):
    model = a3jax.Classifier(
        apply, linear.params | {"b": linear.params["b"] + 100 * np.eye(10, dtype="f")[favourite]}
    )
    labels = np.where(np.arange(60) % 5, 3, linear.labels)
    assert codes(linear.evaluate(model, labels=labels, eps=0)) == {code}


def test_a_set_of_one_class_is_not_flagged():
    linear = Linear.make(n=400)
    own = linear.labels == 3
    assert linear.evaluate(images=linear.images[own], labels=linear.labels[own], eps=0).findings == []


@pytest.mark.parametrize(
    ("distinct", "expected"), [(1, {"repeated-images"}), (30, {"repeated-images"}), (57, set())]
)
def test_repeated_images_are_flagged(linear, distinct, expected):
    ids = np.arange(60) % distinct
    assert codes(linear.evaluate(images=linear.images[ids], labels=linear.labels[ids], eps=0)) == expected


@jax.custom_vjp
def backwards(x):
    return x


backwards.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def looping(x):
    return jax.lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, 1 - state[1]), (0, x))[
        1
    ]


@pytest.mark.parametrize(
    ("front", "code"),
    [
        (jax.lax.stop_gradient, "zero-gradients"),
        (lambda x: jnp.round(x * 255) / 255, "zero-gradients"),
        (backwards, "misleading-gradients"),
        (looping, "no-gradients"),
    ],
    ids=["stop-gradient", "rounded", "backwards", "while-loop"],
)
def test_the_default_attack_turns_to_black_box_search_when_gradients_fail(linear, front, code):
    def model(images):
        return linear.logits(front(images))

    eps = np.round(linear.half_eps("Linf") * 255) / 255
    report = linear.evaluate(model, eps=eps)
    assert code in codes(report)
    assert 0 <= report.robust_count - linear.exact("Linf", eps).sum() <= 2
    assert_witnesses(report, linear.images, model)


def test_autoattack_flags_black_box_wins_and_gives_each_attack_its_share():
    linear = Linear.make(n=32)
    # At this radius every image falls, so that the search need not make its 5,000 queries.
    report = linear.evaluate(lambda x: linear.logits(jax.lax.stop_gradient(x)), eps=0.14, attack="autoattack")
    assert codes(report) == {"zero-gradients", "black-box-beats-gradients"}
    assert [share.name for share in report.shares] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert [share.broken for share in report.shares] == [
        np.sum(report.broken_by == s.name) for s in report.shares
    ]
    assert sum(share.broken for share in report.shares) == report.clean_count - report.robust_count
    assert report.shares[-1].broken > 10


def test_a_gradient_attack_on_a_model_without_gradients_is_refused(linear):
    with pytest.raises(a3jax.InputError, match=r"needs gradients.*while_loop.*square"):
        linear.evaluate(lambda x: linear.logits(looping(x)), attack="autoattack")


def test_loops_are_flagged_but_stacked_layers_are_not(linear):
    def purified(x):
        return linear.logits(jax.lax.fori_loop(0, 3, lambda _, x: x - 0.01 * (x - 0.5), x))

    def stacked(x):
        return linear.logits(jax.lax.scan(lambda x, gain: (x * gain, None), x, jnp.float32([[2], [0.5]]))[0])

    def scheduled(x):
        return linear.logits(
            jax.lax.scan(lambda x, rate: (x - rate * x, None), x, jnp.float32([0.02, 0.01]))[0]
        )

    for model, expected in ((purified, {"loop"}), (scheduled, {"loop"}), (stacked, set())):
        assert codes(a3jax.check(model, linear.images, linear.labels, eps=0.02)) == expected


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_nan_gradients_do_not_make_images_robust(linear, norm):
    report = linear.evaluate(lambda x: linear.logits(jnp.sqrt(x) ** 2), norm=norm)
    assert codes(report) == {"non-finite-gradients"}
    linear.assert_exact(report)
    assert np.isfinite(report.adversarial).all()


def test_nan_logits_count_as_broken_whatever_the_label(linear):
    def model(images):
        on_grid = (jnp.abs(images * 255 - jnp.round(images * 255)) < 1e-3).all(axis=(1, 2, 3))
        return jnp.where(on_grid[:, None], linear.logits(images), jnp.nan)

    assert 0 in linear.labels
    report = linear.evaluate(model, eps=0.001)
    assert "non-finite-logits" in codes(report)
    assert (report.clean_accuracy, report.robust_accuracy) == (0.9, 0)
    assert (report.adversarial_predictions[report.status == "broken"] == -1).all()


def test_equal_logits_are_flagged(linear):
    report = linear.evaluate(lambda x: 0 * linear.logits(x), attack=QUICK)
    assert codes(report) == {"tied-logits", "near-chance", "zero-gradients"}


@pytest.mark.parametrize("batch_size", [None, 1])
def test_dependence_on_batch_neighbours_is_refused(linear, batch_size):
    for images in (linear.images, linear.images[:1]):
        with pytest.raises(a3jax.InputError, match="other images in its batch"):
            a3jax.evaluate(
                lambda x: linear.logits(x - x.mean(0)),
                images,
                [0] * len(images),
                eps=0.1,
                batch_size=batch_size,
            )


@pytest.mark.parametrize(
    "noise",
    [
        lambda x, rng: rng.normal(size=x.shape[1:]).astype("f"),
        lambda x, rng: jax.random.normal(jax.random.key(0), x.shape),
        lambda x, rng: jax.pure_callback(lambda x: rng.random(x.shape, "f"), x, x),
    ],
    ids=["numpy", "fixed-key", "callback"],
)
def test_undeclared_randomness_is_refused(linear, noise):
    rng = np.random.default_rng(0)
    with pytest.raises(a3jax.InputError, match="stochastic=True"):
        linear.evaluate(lambda x: linear.logits(x + 0.05 * noise(x, rng)))


@pytest.mark.parametrize("attack", [None, attacks.AutoAttack("rand")])
def test_a_randomised_model_scores_its_expected_accuracy(attack):
    linear, sigma = Linear.make(classes=2, seed=1), 0.05
    eps = linear.half_eps("Linf")

    def noisy(params, images, key):
        return linear.logits(images + sigma * jax.random.normal(key, images.shape))

    model = a3jax.Classifier(noisy, None, stochastic=True)
    report = linear.evaluate(model, eps=eps, attack=attack)
    # With two classes, the noise adds one Gaussian to the margin.
    spread = sigma * np.linalg.norm(np.diff(linear.params["w"]))
    clean, worst = (stats.norm.cdf(-linear.worst_margins("Linf", r) / spread) for r in (0, eps))
    assert report.clean_accuracy == pytest.approx(clean.mean(), abs=0.012)
    assert report.robust_accuracy == pytest.approx(worst.mean(), abs=0.012)
    clear = np.abs(worst - 0.5) > 0.2
    np.testing.assert_array_equal(report.robust[clear], worst[clear] > 0.5)
    assert codes(report) == {"randomised"}
    assert a3jax.verify(report, model)


def test_check_estimates_the_full_run_from_a_sample():
    linear = Linear.make(n=600)
    options = {"eps": linear.half_eps("Linf"), "attack": attacks.apgd_targeted(steps=20, targets=4)}
    result = a3jax.check(linear.model, linear.images, linear.labels, **options)
    actual = linear.evaluate(**options)
    assert result.findings == []
    assert result.estimated_passes.backward == pytest.approx(actual.backward_passes, rel=0.3)
    assert result.estimated_seconds > 0
    assert "No findings" in str(result)


def test_a_masked_class_does_not_hide_dependence_on_the_batch(linear):
    with pytest.raises(a3jax.InputError, match="other images in its batch"):
        linear.evaluate(lambda x: linear.logits(x - x.mean(0)).at[:, 9].set(-1e9))


class SharedNoise(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(0)

    def __call__(self, images):
        return (images + jax.random.normal(self.rngs(), images.shape[1:])).reshape(len(images), -1)


class OwnKey:
    def __init__(self):
        self.key = jax.random.key(0)

    def __call__(self, images):
        self.key, key = jax.random.split(self.key)
        return (images + jax.random.normal(key, images.shape[1:])).reshape(len(images), -1)


@pytest.mark.parametrize("build", [SharedNoise, OwnKey])
def test_a_model_that_advances_its_own_key_is_refused(linear, build):
    with pytest.raises(a3jax.InputError, match="stochastic=True"):
        linear.evaluate(build())


def test_one_frozen_draw_is_flagged(linear):
    def model(images):
        return linear.logits(images + 0.01 * jax.random.normal(jax.random.key(0), images.shape[1:]))

    assert codes(linear.evaluate(model, eps=0)) == {"fixed-key"}


def test_one_unlucky_restart_is_no_evidence_against_gradients(linear):
    report = linear.evaluate(attack=[attacks.apgd_ce(), attacks.square(500)])
    assert report.shares[1].broken > 0
    assert report.findings == []


@pytest.mark.parametrize("front", [jax.lax.stop_gradient, backwards], ids=["stop-gradient", "backwards"])
def test_black_box_search_comes_as_near_under_l2(linear, front):
    report = linear.evaluate(lambda x: linear.logits(front(x)), norm="L2")
    assert 0 <= report.robust_count - linear.exact("L2", report.eps).sum() <= 2
    assert_witnesses(report, linear.images, linear.logits)
