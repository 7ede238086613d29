"""The search's rewritten programs, against JAX's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import a3jax
from a3jax.transforms import jaxprs
from a3jax.transforms.speed import cpu_rewrites, frozen

RNG = np.random.default_rng(0)


def assert_same_both_ways(layer, images):
    def both(x):
        outputs, pull_back = jax.vjp(layer, x)
        return outputs, pull_back(jnp.cos(jnp.arange(outputs.size, dtype="f")).reshape(outputs.shape))[0]

    faster = jaxprs.rewritten(both, frozen.with_nothing_frozen(cpu_rewrites.rule_for([])))
    assert str(jax.make_jaxpr(faster)(images)) != str(jax.make_jaxpr(both)(images))
    for ours, theirs in zip(jax.jit(faster)(images), jax.jit(both)(images), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.choice([1, 3, 8, 40], 2)
    size, taps, strides = rng.integers(1, 12, 2), rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    padding = [
        (int(rng.integers(0, 4)), int(max(t - s, rng.integers(0, 3))))
        for t, s in zip(taps, size, strict=True)
    ]
    kernel = rng.normal(size=(*taps, inputs, outputs)).astype("f")
    numbers = ("NHWC", "HWIO", "NHWC")
    layer = lambda x: lax.conv_general_dilated(
        x, kernel, strides.tolist(), padding, dimension_numbers=numbers
    )
    assert_same_both_ways(layer, rng.normal(size=(2, *size, inputs)).astype("f"))


@pytest.mark.parametrize(
    ("options", "inputs"),
    [({}, 4), ({"feature_group_count": 2}, 2), ({"rhs_dilation": (2, 1)}, 4), ({"lhs_dilation": (2, 3)}, 4)],
)
def test_channels_first_grouped_dilated_and_transposed_convolutions(options, inputs):
    kernel = RNG.normal(size=(4, inputs, 3, 3)).astype("f")
    layer = lambda x: lax.conv_general_dilated(x, kernel, (1, 1), [(1, 2), (-1, 1)], **options)
    assert_same_both_ways(layer, RNG.normal(size=(2, 4, 7, 8)).astype("f"))


def test_large_patches():
    kernel = RNG.normal(size=(5, 3, 8, 7)).astype("f")
    assert_same_both_ways(
        lambda x: lax.conv(x, kernel, (8, 7), "VALID"), RNG.normal(size=(2, 3, 16, 21)).astype("f")
    )


@pytest.mark.parametrize(
    ("size", "window", "strides", "padding"),
    [
        ((8, 8), (2, 2), (2, 2), "VALID"),
        ((7, 10), (2, 3), (2, 3), "VALID"),
        ((8, 9), (3, 3), (2, 2), [(1, 1), (1, 1)]),
        ((5, 8), (3, 2), (1, 3), "SAME"),
    ],
)
def test_max_pools_with_ties_and_remainders(size, window, strides, padding):
    images = RNG.integers(0, 3, (2, *size, 3)).astype("f")
    assert_same_both_ways(lambda x: nnx.max_pool(x, window, strides, padding), images)


def test_convolutions_in_loops_keep_the_fast_layout():
    """XLA's naive loop, some twenty times slower, shows as kernel labels other than 01io."""
    kernel, images = RNG.normal(size=(2, 3, 3, 32, 32)).astype("f"), np.zeros((2, 8, 8, 32), "f")
    convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def model(kernels, x):
        return lax.scan(lambda x, k: (jnp.tanh(convolve(x, k, (1, 1), "SAME")), None), x, kernels)[0].mean(
            (1, 2)
        )

    def plain(kernels):
        return jax.grad(lambda x: model(kernels, x).sum())(images)

    def ours(kernels):
        return a3jax.pgd(
            functools.partial(model, kernels), images, np.int32([0, 1]), jax.random.key(0), eps=0.1
        )

    if jax.default_backend() != "cpu":
        pytest.skip("about XLA's CPU backend")
    assert "01oi" in jax.jit(plain).lower(kernel).compile().as_text()
    assert "01oi" not in jax.jit(ours).lower(kernel).compile().as_text()


def frozen_and_plain(layer, weights, images):
    """A layer's output and input gradient with the work on its weights done beforehand, and without."""

    def both(weights, x):
        outputs, pull_back = jax.vjp(functools.partial(layer, *weights), x)
        return outputs, pull_back(jnp.cos(outputs))[0]

    call, recipes = frozen.split(both, cpu_rewrites.rule_for(weights), weights, images)
    prepared = [frozen.compute(recipe, weights) for recipe in recipes]
    for ours, theirs in zip(jax.jit(call)(prepared, images), jax.jit(both)(weights, images), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)
    return [array.shape for array in prepared]


@pytest.mark.parametrize(
    ("size", "padding", "planes"),
    [
        ((8, 8), "SAME", 36),
        ((7, 10), "VALID", 36),
        ((5, 6), [(2, 0), (-1, 3)], 36),
        ((4, 4), "SAME", 16),
        ((4, 4), [(1, 1), (2, 0)], 16),
    ],
)
def test_winograd_equals_the_convolution_and_transforms_each_kernel_beforehand(size, padding, planes):
    weights = [RNG.normal(size=(40, 32, 3, 3)).astype("f") / 17, RNG.random((40, 1, 1, 1), "f") + 0.5]
    layer = lambda kernel, variance, x: lax.conv_general_dilated(
        x, kernel * lax.rsqrt(variance), (1, 1), padding
    )
    shapes = frozen_and_plain(layer, weights, RNG.normal(size=(2, 32, *size)).astype("f"))
    assert sorted(shapes) == [(planes, 32, 40), (planes, 40, 32)]


def test_winograd_keeps_within_its_memory(monkeypatch):
    monkeypatch.setattr(cpu_rewrites, "_WINOGRAD_WEIGHTS", 10_000)
    weights = [RNG.normal(size=(outputs, 32, 3, 3)).astype("f") / 17 for outputs in (32, 64)]
    layer = lambda first, second, x: lax.conv(lax.conv(x, first, (1, 1), "SAME"), second, (1, 1), "SAME")
    shapes = frozen_and_plain(layer, weights, RNG.normal(size=(2, 32, 8, 8)).astype("f"))
    assert [shape for shape in shapes if shape[0] == 36] == [(36, 32, 32)] * 2
