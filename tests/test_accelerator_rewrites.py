"""The search's programs for an accelerator, against JAX's own on a CPU."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import a3jax
from a3jax.core import losses
from a3jax.core.classifier import Classifier
from a3jax.core.goal import Goal
from a3jax.engine import passes
from a3jax.engine.devices import Devices
from a3jax.engine.platform import ACCELERATOR
from a3jax.kernels.observation import margin_query
from a3jax.models.vit import attend
from a3jax.pure.model import PureModel, trace
from a3jax.transforms import jaxprs, tracing, unstable
from a3jax.transforms.speed import accelerator_rewrites, attention, frozen, options, precision, tokens
from a3jax.transforms.speed.precision import Precision

RNG, KEY = np.random.default_rng(0), np.zeros(2, np.uint32)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def with_gradients(function, *arguments):
    outputs, pull_back = jax.vjp(function, *arguments)
    return outputs, *pull_back(np.cos(np.arange(outputs.size, dtype="f")).reshape(outputs.shape))


def assert_same_program(changed, jaxpr, arguments, tolerance):
    def results(program):
        function = lambda *inputs: unstable.evaluate(program, *inputs)[0]
        return jax.jit(functools.partial(with_gradients, function))(*arguments)

    for ours, theirs in zip(results(changed), results(jaxpr), strict=True):
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("strides", "side", "convolutions"), [((4, 3), 12, 0), ((4, 3), 13, 2), ((2, 2), 12, 2), ((1, 1), 6, 2)]
)
def test_patch_layers_become_matrix_products_and_nothing_changes_its_value(strides, side, convolutions):
    def both(weights, x):
        return with_gradients(lambda x: jax.nn.gelu(lax.conv(x, *weights, strides, "VALID"), False), x)

    weights, images = [normal(5, 3, 4, 3) / 6], normal(2, 3, side, 12)
    call, recipes = frozen.split(both, accelerator_rewrites.faster_form, weights, images)
    prepared = [frozen.compute(recipe, weights) for recipe in recipes]
    text = str(jax.make_jaxpr(call)(prepared, images))
    assert (text.count("conv_general_dilated"), text.count("erfc")) == (convolutions, 0)
    for ours, theirs in zip(jax.jit(call)(prepared, images), jax.jit(both)(weights, images), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def by_head(weigh):
    """Attention on (images, heads, tokens, width), as PyTorch has it."""
    return lambda *operands: (lambda q, k, v: weigh(q @ k.swapaxes(2, 3)) @ v)(
        *(x.swapaxes(1, 2) for x in operands)
    )


def transposed(q, k, v):
    scores = jnp.einsum("bkhc,bqhc->hbkq", k, q) / jnp.sqrt(8.0)
    powers = jnp.exp(scores)
    return jnp.einsum("bkhc,hbkq->bqhc", v, powers / powers.sum(2, keepdims=True))


def merged_batches(q, k, v):
    weights = jax.jit(jax.nn.softmax)(0.3 * jnp.einsum("bqhc,bkhc->bhqk", q, k))
    return weights.reshape(6, 17, 20) @ v.swapaxes(1, 2).reshape(6, 20, 8)


def in_a_loop(q, k, v):
    return lax.scan(lambda q, _: (nnx.dot_product_attention(q, k, v), None), q, length=2)[0]


def with_own_derivative(*operands):
    with jax.softmax_custom_jvp(True):
        return by_head(lambda scores: jax.nn.softmax(scores / 3))(*operands)


FUSED = {
    "jax": jax.nn.dot_product_attention,
    "zoo": lambda *operands: attend(*(x.reshape(2, -1, 24) for x in operands), heads=3),
    "one-head": lambda q, k, v: jax.nn.softmax(q[:, :, 0] @ k[:, :, 0].mT / 3) @ v[:, :, 0],
    "shifted": by_head(lambda scores: jax.nn.softmax(0.3 * (scores + 2))),
} | {function.__name__: function for function in (transposed, merged_batches, in_a_loop, with_own_derivative)}
MASK = np.tri(17, 20, dtype=bool)
LEFT_ALONE = {
    "bias": by_head(lambda scores: jax.nn.softmax(scores + jnp.arange(20.0))),
    "mask": by_head(lambda scores: jax.nn.softmax(scores, where=jnp.tri(17, 20, dtype=bool))),
    "dropout": by_head(lambda scores: jax.nn.softmax(scores) * MASK),
    "scaled-weights": by_head(lambda scores: 2 * jax.nn.softmax(scores)),
    "over-queries": by_head(lambda scores: jax.nn.softmax(scores, axis=2)),
    "over-heads": by_head(lambda scores: jax.nn.softmax(scores, axis=1)),
    "reciprocal": by_head(lambda scores: jax.nn.softmax(1 / scores)),
    "scrambled": by_head(lambda scores: jax.nn.softmax(scores.mT.reshape(scores.shape))),
    "shared-keys": lambda q, k, v: jax.nn.softmax(q.swapaxes(1, 2) @ k[0, :, 0].T) @ v.swapaxes(1, 2),
    "odd-width": lambda *operands: jax.nn.dot_product_attention(*(x[..., :6] for x in operands)),
    "narrow-values": lambda q, k, v: by_head(jax.nn.softmax)(q, k, v[..., :4]),
}
OPERANDS = normal(2, 17, 3, 8), normal(2, 20, 3, 8), normal(2, 20, 3, 8)


@pytest.mark.parametrize("name", FUSED)
def test_attention_is_fused_in_any_spelling(name):
    jaxpr, notes = jax.make_jaxpr(FUSED[name])(*OPERANDS).jaxpr, set()
    fused = attention.fused(jaxpr, jax.devices("cpu")[0], notes)
    assert notes == {attention.FUSED}
    products = [e for e in jaxprs.equations(fused) if e.primitive.name == "dot_general"]
    assert [e.invars[0].aval.dtype for e in products] == [jnp.bfloat16] * 2
    assert_same_program(fused, jaxpr, OPERANDS, tolerance=0.02)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_the_kernel_would_get_wrong_is_left_alone(name):
    jaxpr, notes = jax.make_jaxpr(LEFT_ALONE[name])(*OPERANDS), set()
    assert "bf16" not in str(attention.fused(jaxpr, jax.devices("cpu")[0], notes))
    assert notes == set()


def test_attention_that_cudnn_refuses_is_left_alone_with_a_note():
    jaxpr, notes = jax.make_jaxpr(FUSED["jax"])(*OPERANDS).jaxpr, set()
    assert "bf16" not in str(attention.fused(jaxpr, Gpu("9.0"), notes))
    assert [note.startswith("Attention was not fused") for note in notes] == [True]


@pytest.mark.parametrize(("read", "saved"), [(lambda x: x[:, 2], 5), (lambda x: x[:, 2] + x[:, 3], 1)])
def test_only_the_tokens_that_are_read_are_computed(read, saved):
    def block(x, first, second):
        centred = x - x.mean(-1, keepdims=True)
        return read(x + jax.nn.gelu(centred @ first + jnp.arange(8.0)) @ second + jnp.arange(5.0)[:, None])

    arguments = normal(2, 5, 4), normal(4, 8), normal(8, 4)
    jaxpr = jax.make_jaxpr(block)(*arguments).jaxpr
    lean = tokens.without_unread(jaxpr)
    before, after = (
        sum(e.outvars[0].aval.size for e in program.eqns if e.primitive.name == "dot_general")
        for program in (jaxpr, lean)
    )
    assert before == saved * after
    assert_same_program(lean, jaxpr, arguments, tolerance=1e-5)


@pytest.mark.parametrize(("width", "rounds_sums"), [(8, False), (512, True)])
def test_large_layers_sums_are_rounded_and_neither_pixels_nor_logits_are(width, rounds_sums):
    def network(x, weights):
        hidden = (x + x[::-1]) @ weights[0]
        return (hidden + hidden @ weights[1]).mean(1) @ weights[2]

    arguments = normal(2, 64, 3), [normal(3, width), normal(width, width), normal(width, 10)]
    real, acted = (
        jax.make_jaxpr(precision.lowered(network, Precision.BFLOAT16, (2, 64, 3), emulate=emulate))(
            *arguments
        )
        for emulate in (False, True)
    )
    results = [
        e.outvars[0].aval.dtype for e in jaxprs.equations(real) if e.primitive.name in ("add", "dot_general")
    ]
    assert results == ["float32", "float32", "bfloat16", "bfloat16" if rounds_sums else "float32", "float32"]
    roundings = sum(e.primitive.name == "reduce_precision" for e in jaxprs.equations(acted))
    assert roundings == 7 + 3 * rounds_sums


class Gpu:
    platform = "gpu"

    def __init__(self, capability):
        self.compute_capability = capability


@pytest.mark.parametrize(
    ("device", "fastest", "fuses", "has_options"),
    [
        (Gpu("7.5"), "float32", False, True),
        (Gpu("8.0"), "bfloat16", True, True),
        (Gpu("12.0"), "bfloat16", True, True),
        (Gpu("gfx90a"), "bfloat16", False, False),
        (types.SimpleNamespace(platform="tpu"), "bfloat16", False, False),
    ],
    ids=["T4", "A100", "RTX-5090", "AMD", "TPU"],
)
def test_each_device_gets_only_what_it_has(device, fastest, fuses, has_options):
    assert (precision.offered_by(device)[0], attention.is_fused_on(device)) == (fastest, fuses)
    assert bool(options.options_for(device, "model")) == has_options
    assert "xla_gpu_autotune_level" not in options.options_for(device, None)


@pytest.mark.parametrize("target", ["tpu", "cuda"])
def test_a_transformer_lowers_for_a_device_without_cudnn(target):
    def transformer(weights, x):
        patches = nnx.max_pool(lax.conv(x, weights[0], (2, 2), "VALID").transpose(0, 2, 3, 1), (3, 3), (1, 1))
        hidden = jax.nn.gelu(patches.reshape(2, -1, 24) @ weights[1], False)
        return attend(hidden, hidden, hidden, heads=3)[:, 0]

    jaxpr, _ = tracing.trace(Classifier(transformer, [normal(24, 3, 2, 2), normal(24, 24)]), (2, 3, 14, 14))
    program, notes = tracing.unnamed(jaxpr), set()
    devices = Devices((types.SimpleNamespace(platform=target),), ACCELERATOR)
    search_pass = passes.SearchPass(program, devices, True, True, Precision.BFLOAT16, 1, False)
    arguments = margin_query(program.images, 24), Goal(np.zeros(2, np.int32)), KEY
    function, recipes = passes.rewritten(search_pass, *arguments, notes=notes)
    traced = jax.jit(function).trace([recipe.aval for recipe in recipes], *arguments)
    text = traced.lower(lowering_platforms=(target,)).as_text()
    assert notes == set()
    assert "xbf16>" in text
    assert not any(slow in text for slow in ("convolution", "erfc", "select_and_scatter", "cudnn"))


def test_pgd_keeps_its_precision_inside_shard_map(accelerator):
    def attack(x, weights):
        model = lambda x: jnp.tanh(x @ weights[0]) @ weights[1]
        return a3jax.pgd(model, x, np.int32([0, 1]), jax.random.key(0), eps=0.1, steps=1)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    sharded = jax.shard_map(attack, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    arguments = RNG.random((2, 4), "f"), [normal(4, 6), normal(6, 3)]
    equations = jaxprs.equations(jax.make_jaxpr(sharded)(*arguments))
    assert {e.params["mantissa_bits"] for e in equations if "mantissa_bits" in e.params} == {7, 10}


def test_pgd_sees_a_sigmoid_inside_shard_map():
    def attack(x):
        model = lambda x: 1 / (1 + jnp.exp(-x.sum(1)))
        return a3jax.pgd(model, x, np.zeros(2, int), jax.random.key(0), eps=0.1, steps=2, random_start=False)

    mesh, images = jax.sharding.Mesh(jax.devices()[:1], "rows"), np.full((2, 60), 0.5, "f")
    sharded = jax.shard_map(attack, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    np.testing.assert_allclose(jax.jit(sharded)(images), images + 0.1, atol=1e-6)


def pure_gradient(model, images, loss=losses.Loss.MARGIN, **settings):
    pure = PureModel(lambda points: [trace(model, points, KEY)], (), True, **settings)
    classes = pure.logits(images, KEY).shape[1]
    query = margin_query(images, classes)
    query = query._replace(objective=query.objective._replace(loss=np.full(len(images), loss, np.int32)))
    return pure.observe(query, Goal(np.zeros(len(images), np.int32)), KEY, True, True).gradient


@pytest.mark.parametrize(
    ("head", "classes"),
    [(jax.nn.softmax, 5), (jax.jit(jax.nn.softmax), 2), (lambda z: jax.nn.sigmoid(z[:, 1] - z[:, 0]), 2)],
)
def test_perturb_sees_through_a_saturated_head_with_traced_weights(head, classes):
    def gradient(head, weights):
        return pure_gradient(Classifier(lambda w, x: head(x @ w), weights), images, losses.Loss.CROSS_ENTROPY)

    images, weights = normal(4, 6), 100 * normal(6, classes)
    through, plain = (jax.jit(functools.partial(gradient, h))(weights) for h in (head, lambda z: z))
    assert np.abs(plain).max() > 10
    np.testing.assert_allclose(through, plain, atol=0.01)


def test_perturb_averages_the_draws_of_a_randomised_model():
    def noisy(_, x, key):
        return x * jnp.array([0, 1]) * (1 + jax.random.normal(key, x.shape))

    model, images = Classifier(noisy, None, stochastic=True), normal(64, 2)
    one, many = (jax.jit(lambda x, n=n: pure_gradient(model, x, draws=n))(images)[:, 1] for n in (1, 25))
    assert 0.1 < np.std(many) < 0.3 < 0.7 < np.std(one)


def test_perturb_in_bfloat16_fuses_attention_also_under_vmap():
    def transformer(weights, x):
        hidden = (x @ weights).reshape(len(x), -1, 3, 8)
        return jax.nn.dot_product_attention(hidden, hidden, hidden).mean((1, 2))

    model, batches = Classifier(transformer, normal(4, 24) / 2), normal(2, 2, 17, 4)
    rough, exact = (
        jax.jit(jax.vmap(functools.partial(pure_gradient, model, precision=chosen)))(batches)
        for chosen in (Precision.BFLOAT16, Precision.FLOAT32)
    )
    assert 1e-3 < np.linalg.norm(rough - exact) / np.linalg.norm(exact) < 0.03
