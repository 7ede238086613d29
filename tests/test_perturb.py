"""`perturb` and `pgd`: the same attacks as `evaluate`, as pure functions."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import a3jax
from a3jax import InputError, attacks, kernels
from tests.linear import ORDERS, QUICK, Linear, apply, shortened_a3
from tests.test_conditions import CASES, MASK, assert_admissible, clear_eps

pytestmark = pytest.mark.usefixtures("wide_batches")

KEY = jax.random.key(0)


def cross_entropy(logits, label):
    return optax.softmax_cross_entropy_with_integer_labels(logits, label)


@pytest.mark.parametrize("norm", ORDERS)
def test_it_reaches_each_images_optimum_with_traced_conditions_and_eps_for_each_image(norm):
    linear, conditions = CASES["per-channel"]
    eps = clear_eps(linear.minimal_distances(norm, mask=MASK, **conditions)) * np.linspace(0, 2, 60)

    @jax.jit
    def attack(params, images, labels, eps, bounds, mask):
        model, options = functools.partial(apply, params), {"eps": eps, "bounds": bounds, "mask": mask}
        return a3jax.perturb(
            model, images, labels, KEY, norm=norm, attack=attacks.mt_pgd(30, 9, 9), **options
        )

    result = attack(linear.params, linear.images, linear.labels, eps, conditions["bounds"], MASK)
    exact = linear.worst_margins(norm, eps, mask=MASK, **conditions)
    np.testing.assert_array_equal(result.broken, exact > 0)
    np.testing.assert_allclose(result.margin[exact < 0], exact[exact < 0], atol=0.02)
    np.testing.assert_array_equal(result.broken, linear.logits(result.points).argmax(1) != linear.labels)
    assert_admissible(result.points, linear, norm, eps, mask=MASK, **conditions)


@pytest.mark.parametrize(
    ("attack", "norm", "eps"),
    [
        ("a3", "Linf", 0.04),
        (attacks.pgd(2, 4).with_adi(2).with_osd(attacks.Osd(floor=1)), "L2", 0.2),
        ([attacks.apgd_ce(5), attacks.fab(2, 2), attacks.square(20)], "L1", 0.6),
    ],
    ids=["a3", "adi-osd", "cascade"],
)
@shortened_a3()
def test_it_makes_the_tries_that_evaluate_makes(attack, norm, eps, compilations):
    """On a wavy model the margins depend on every draw, and on which images OSD keeps."""
    linear = Linear.make(n=300)

    def model(x):
        return linear.logits(x + 0.01 * jnp.sin(150 * x))

    report = linear.evaluate(model, norm=norm, eps=eps, attack=attack)
    run = jax.jit(
        lambda key: a3jax.perturb(model, linear.images, linear.labels, key, eps=eps, norm=norm, attack=attack)
    )
    other_key = jax.random.key(1)
    compilations.clear()
    result, other = jax.device_get((run(KEY), run(other_key)))
    assert len(compilations) <= 1
    assert 50 < report.robust_count < report.clean_count - 30
    assert np.sum(result.broken == report.robust) <= 1

    def agreeing(margins):
        return np.isclose(margins, report.best_margin, atol=1e-3)[report.robust].mean()

    assert agreeing(result.margin) > 0.9 > 0.7 > agreeing(other.margin)


def test_fgsm_and_pgd_k_equal_the_textbook_loop(linear):
    def model(x):
        return linear.logits(x + 0.05 * jnp.sin(40 * x)) / 10

    clean, labels = linear.images, linear.labels
    gradient = jax.jit(jax.grad(lambda x: cross_entropy(model(x), labels).sum()))
    steps = [clean]
    for _ in range(10):
        steps.append(
            np.clip(
                steps[-1] + 2 / 255 * np.sign(gradient(steps[-1])), clean - 8 / 255, clean + 8 / 255
            ).clip(0, 1)
        )
    points = a3jax.pgd(model, clean, labels, KEY, eps=8 / 255, step_size=2 / 255, random_start=False)
    assert np.mean(np.abs(points - steps[-1]) < 1e-6) > 0.995
    fgsm = jax.jit(lambda: a3jax.perturb(model, clean, labels, KEY, eps=2 / 255, attack="fgsm").points)()
    assert np.mean(np.abs(fgsm - steps[1]) < 1e-6) > 0.995
    assert attacks.pgd_k(10).base == attacks.registry.resolve("PGD-10")[0].base
    assert attacks.pgd_k(10).base.relative_step * 8 / 255 == 2 / 255


def test_an_accelerator_searches_in_bfloat16_unless_told_not_to_and_judges_in_float32(linear, accelerator):
    def model(x):  # the first layer never goes below TF32
        return apply(linear.params, x.reshape(len(x), -1) @ np.eye(48, dtype="f")) @ np.eye(10, dtype="f")

    arguments, eps = (model, linear.images, linear.labels, KEY), linear.half_eps("Linf")
    for attack in (a3jax.pgd, a3jax.perturb):
        for precision in ("auto", "float32"):
            traced = jax.make_jaxpr(functools.partial(attack, *arguments, eps=eps, precision=precision))()
            assert ("mantissa_bits=7" in str(traced)) == (precision == "auto")
    result = jax.jit(lambda: a3jax.perturb(*arguments, eps=eps, attack=QUICK))()
    np.testing.assert_array_equal(result.broken, ~linear.exact("Linf", eps))
    logits = np.array(linear.logits(result.points))
    true = logits[np.arange(60), linear.labels]
    logits[np.arange(60), linear.labels] = -np.inf
    np.testing.assert_allclose(result.margin, logits.max(axis=1) - true, atol=1e-5)


def test_a_loss_function_takes_any_labels_and_may_close_over_traced_values(linear):
    directions = np.random.default_rng(0).normal(size=(60, 10)).astype(np.float32)
    expected = np.clip(
        linear.images + 0.1 * np.sign(directions @ linear.params["w"].T).reshape(-1, 4, 4, 3), 0, 1
    )

    @jax.jit
    def both(sign):
        def loss(logits, direction):
            return sign * logits @ direction

        arguments = linear.model, linear.images, sign * directions, KEY
        worst = a3jax.perturb(*arguments, eps=0.1, attack=attacks.pgd(4, 2, loss=loss, step_size=0.1)).points
        return worst, a3jax.pgd(
            *arguments, eps=0.1, steps=2, loss=loss, step_size=0.1, start=linear.images + 5
        )

    for points in both(-1.0):
        np.testing.assert_allclose(points, expected, atol=1e-6)


@pytest.mark.parametrize("form", [lambda y: y * 1.0, lambda y: y[:, None], lambda y: np.eye(2)[y]])
def test_a_loss_function_gets_classes_as_they_were_given_and_breaks_are_judged_by_them(form):
    linear = Linear.make(classes=2)
    labels, eps = form(linear.labels), linear.half_eps("Linf")

    def loss(logits, label):
        assert label.shape == labels.shape[1:]
        return (logits[0] - logits[1]) * (2.0 * label.ravel()[-1] - 1)

    options = {"eps": eps, "attack": attacks.fgsm(loss)}
    result = jax.jit(lambda y: a3jax.perturb(linear.model, linear.images, y, KEY, **options))(labels)
    np.testing.assert_array_equal(result.broken, ~linear.exact("Linf", eps))
    if labels.shape == (60, 2):
        linear.assert_exact(linear.evaluate(labels=labels, **options))


def test_uint8_with_traced_bounds_is_refused(linear):
    images = np.zeros((60, 4, 4, 3), np.uint8)
    with pytest.raises(InputError, match="traced bounds"):
        jax.jit(lambda high: a3jax.pgd(linear.model, images, linear.labels, KEY, eps=8, bounds=(0, high)))(
            255.0
        )


def test_targets_a_surrogate_and_smoothing_work_under_vmap(linear):
    def rounded(x):
        return linear.logits(jnp.round(255 * x) / 255)

    targets = (linear.labels + np.array([[1], [2]])) % 10
    smoothed = attacks.Restarts("smoothed", kernels.SmoothedPgd(20, widening=0.4))
    for options in ({"attack": "pgd-20", "surrogate": linear.model}, {"attack": smoothed}):
        attack = functools.partial(
            a3jax.perturb, rounded, linear.images, linear.labels, KEY, eps=0.5, **options
        )
        result = jax.jit(jax.vmap(lambda targets, attack=attack: attack(targets=targets)))(targets)
        assert result.broken.all()
        np.testing.assert_array_equal(jax.vmap(rounded)(result.points).argmax(-1), targets)


def test_a_randomised_model_gets_a_new_key_at_each_step(linear):
    def noisy(params, x, key):
        return apply(params, x * jax.random.bernoulli(key, 0.5, x.shape))

    model = a3jax.Classifier(noisy, linear.params, stochastic=True)
    points = a3jax.pgd(model, linear.images, linear.labels, KEY, eps=0.1, random_start=False)
    inner = (linear.images > 0) & (linear.images < 1)
    assert np.mean((points != linear.images)[inner]) > 0.95


def test_it_averages_a_randomised_models_draws_and_sees_through_a_softmax(linear):
    def noisy(params, x, key):  # one draw's gradient has many wrong signs, and their mean has few
        noise = jax.random.normal(key, params["w"].shape)
        return jax.nn.softmax(
            1000 * (apply(params, x) + (x - jax.lax.stop_gradient(x)).reshape(60, -1) @ noise)
        )

    def fgsm(model):
        options = {"eps": linear.half_eps("Linf"), "attack": attacks.fgsm("margin")}
        return jax.jit(lambda key: a3jax.perturb(model, linear.images, linear.labels, key, **options))(KEY)

    result, plain = fgsm(a3jax.Classifier(noisy, linear.params, stochastic=True)), fgsm(linear.model)
    assert (
        np.mean((result.points == plain.points)[linear.logits(linear.images).argmax(1) == linear.labels])
        > 0.88
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"attack": "a3-plus"}, "decides its schedule as it goes"),
        ({"attack": "a3", "norm": "L1"}, "not defined for L1"),
        ({"attack": attacks.pgd(loss=lambda logits, label: logits)}, r"must return a scalar.*\(10,\)"),
        ({"attack": attacks.pgd(loss=lambda logits, label: logits[:, label])}, "one image at a time"),
        (
            {
                "attack": attacks.pgd(loss=cross_entropy),
                "targets": np.full(60, 1),
                "labels": np.zeros(60, int),
            },
            "label, target",
        ),
        ({"attack": attacks.pgd(step_size=-1)}, "step_size must be one number that is not negative"),
        ({"eps": np.full(3, 0.1)}, "one for each of 60 images"),
        ({"eps": np.linspace(-1, 1, 60)}, "not negative"),
        ({"model": lambda x: jnp.tanh(x.sum((1, 2, 3)))}, "logit or a probability"),
        ({"precision": "float16"}, "'auto' or 'float32'"),
        ({"key": 0}, "jax.random.key"),
        ({"model": lambda x, train: x}, "second argument"),
    ],
)
def test_refusals(linear, arguments, cause):
    usual = {"model": linear.model, "images": linear.images, "labels": linear.labels, "key": KEY, "eps": 0.1}
    with pytest.raises(InputError, match=cause):
        a3jax.perturb(**usual | arguments)


def on_four_devices():
    linear, explicit = Linear.make(), jax.make_mesh((2, 2), ("rows", "columns"))
    automatic = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    options = {"eps": linear.half_eps("L2"), "norm": "L2"}

    def pgd(params, images, labels):
        model = functools.partial(apply, params)
        return a3jax.pgd(model, images, labels, KEY, random_start=False, **options)

    def perturb(attack, params, images, labels):
        model = functools.partial(apply, params)
        return a3jax.perturb(model, images, labels, KEY, attack=attack, **options).broken

    specs = jax.P(), jax.P("rows"), jax.P("rows")

    def placed(mesh):
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
        return jax.device_put((linear.params, linear.images, linear.labels), shardings)

    def check(function, mesh, expected):
        result = function(*placed(mesh))
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert result.sharding.spec[0] == "rows"

    def by_shards(function):
        return jax.jit(jax.shard_map(function, in_specs=specs, out_specs=jax.P("rows")))

    points, broken = jax.jit(pgd)(linear.params, linear.images, linear.labels), ~linear.exact(**options)
    check(pgd, explicit, points)
    check(functools.partial(perturb, QUICK), explicit, broken)
    check(jax.jit(pgd), automatic, points)
    check(jax.jit(functools.partial(perturb, QUICK)), automatic, broken)
    others = [attacks.adi_pgd(2, 2, 2).with_osd(), attacks.apgd_ce(3), attacks.fab(2), attacks.square(3)]
    with jax.set_mesh(explicit), shortened_a3():
        check(jax.jit(functools.partial(perturb, "a3")), explicit, broken)
        check(by_shards(pgd), explicit, points)
        check(by_shards(functools.partial(perturb, [QUICK, *others])), explicit, broken)


def test_it_works_on_a_global_mesh_and_in_shard_map():
    flags = {"JAX_NUM_CPU_DEVICES": "4"}
    code = f"from {__name__} import on_four_devices; on_four_devices()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, check=True)
