"""What a run costs: passes, padding and compilations."""

import functools
import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import attacks, demo
from a3jax.core.classifier import as_classifier
from a3jax.engine.batches import BatchSizes
from a3jax.engine.devices import Devices
from a3jax.engine.model import TracedModel
from a3jax.engine.search_model import SearchModel
from a3jax.transforms import jaxprs, tracing
from tests.linear import QUICK, Linear, apply
from tests.test_inputs import TrainingNet


def test_the_seed_picks_the_draws(linear):
    first, again, other = (linear.evaluate(attack=QUICK, seed=seed).adversarial for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_reported_passes_are_those_that_the_model_saw(linear):
    seen = {"forward": 0, "backward": 0}

    def count(direction, values):
        jax.debug.callback(lambda v: seen.update({direction: seen[direction] + len(v)}), values)
        return values

    @jax.custom_vjp
    def counted(images):
        return count("forward", images)

    counted.defvjp(lambda images: (count("forward", images), None), lambda _, g: (count("backward", g),))
    report = linear.evaluate(lambda x: linear.logits(counted(x)), attack=[QUICK, attacks.square(20)])
    jax.effects_barrier()
    assert seen == {"forward": report.forward_passes, "backward": report.backward_passes}


def test_no_passes_go_to_finished_or_discarded_images():
    linear = Linear.make(n=1000)
    report = linear.evaluate(
        attack=attacks.pgd(steps=50, restarts=3).with_osd(attacks.Osd((1, 0.1), floor=1))
    )
    for_survivors = 50 * report.robust_count * (1 + 0.1 + 0.1)
    # A linear model's images fall within a few steps, if they fall at all.
    for_the_rest = 3 * np.sum(report.status == "broken")
    assert for_survivors < report.backward_passes < for_survivors + for_the_rest
    assert report.forward_passes < report.backward_passes * 1.03 + 2 * report.n
    assert report.padding_passes < 0.02 * report.forward_passes


@pytest.mark.parametrize("batch_size", [1, 7, 16, 64, 100, 1024])
def test_batches_cover_any_count_with_little_padding(batch_size):
    sizes = BatchSizes.choose(Devices.local(), batch_size, 100_000)
    assert 0.9 * batch_size < sizes.large <= batch_size
    for count in range(0, 2100, 7):
        batches = sizes.cover(count)
        assert set(batches) <= {sizes.large, sizes.small}
        assert count <= sum(batches)
        # The last batch is a large one only where small ones would take longer.
        rest = count % sizes.large
        assert sum(batches) - (count - rest) < (rest + sizes.small) * sizes.small_cost


@pytest.mark.parametrize(
    "build",
    [
        lambda p: a3jax.Classifier(apply, p),
        lambda p: lambda x: apply(p, x),
        lambda p: jax.jit(lambda x: jax.jit(functools.partial(apply, p))(x)),
        TrainingNet,
    ],
    ids=["classifier", "closure", "jitted", "nnx"],
)
def test_a_second_call_with_new_weights_and_eps_compiles_nothing(build, compilations):
    first, second = Linear.make(0), Linear.make(1)
    models = build(first.params), build(second.params)
    first.evaluate(models[0], eps=0.01)
    compilations.clear()
    second.assert_exact(second.evaluate(models[1], seed=3))
    assert compilations == []

    jax.jit(lambda x: x + 1)(1.0)
    assert len(compilations) == 1


def test_a_function_whose_weights_or_constants_changed_is_never_stale():
    held = {}

    def model(images):
        return held["sign"] * jax.jit(lambda x: apply(held["params"], x))(images)

    for seed in (0, 1):
        linear = Linear.make(seed, n=4)
        held.update(params=linear.params, sign=1.0)
        linear.assert_exact(linear.evaluate(model, attack=QUICK))
    held["sign"] = -1.0
    assert linear.evaluate(model, eps=0).clean_accuracy == 0


def test_callbacks_are_kept_for_the_last_few_models_only():
    remember, callbacks = tracing.cached_by_program(lambda program: [program]), weakref.WeakSet()
    plain = tracing.Program("plain", None, (), None, 2)
    first = remember(plain)
    for _ in range(10):
        program = tracing.Program("same", None, (), None, 2, callbacks=(lambda: None,))
        callbacks.update(program.callbacks)
        assert remember(program) is remember(program)
    gc.collect()
    assert len(callbacks) == 3
    assert remember(plain) is first


def test_a_step_differentiates_the_images_alone():
    model = SearchModel(TracedModel(as_classifier(demo.load_model()), (28, 28, 1), 0), BatchSizes(4, 4))
    forward, gradient = (
        model.executable(4, g).on(model.traced.devices).cost_analysis()["flops"] for g in (False, True)
    )
    # A second forward pass, or gradients of the weights, would make it three times.
    assert 1.5 * forward < gradient < 2.6 * forward


def test_the_verdict_is_at_the_highest_precision(linear):
    model = TracedModel(linear.model, linear.images.shape[1:], 0)
    (product,) = (e for e in jaxprs.equations(model.program.jaxpr) if e.primitive.name == "dot_general")
    assert set(product.params["precision"]) == {jax.lax.Precision.HIGHEST}


def test_what_only_the_search_misclassifies_is_not_reported_broken(linear):
    @jax.custom_jvp
    def flattering(logits):
        return logits

    # Under differentiation, the model gives other logits than it does alone.
    flattering.defjvp(lambda primals, tangents: (jnp.roll(primals[0], 1, axis=1), tangents[0]))
    report = linear.evaluate(lambda x: flattering(linear.logits(x)), eps=1e-4, attack=QUICK)
    assert report.robust_accuracy == report.clean_accuracy
    assert (report.best_margin[report.robust] <= 0).all()


def test_importing_has_no_side_effects():
    script = """
import sys, jax
from absl import flags
settings = dict(jax.config.values)
import a3jax
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in settings.items())
assert not [module for module in flags.FLAGS.flags_by_module_dict() if "a3jax" in module]
assert not {"torch", "tensorflow", "tensorflow_datasets", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
