"""Models that make hard choices, whose robust sets have closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import a3jax
from a3jax.core.classifier import Classifier
from a3jax.transforms import tracing, unstable
from a3jax.transforms.gradients import choices, routes, surrogates
from a3jax.transforms.gradients.routes import Turn
from tests.linear import codes

pytestmark = pytest.mark.usefixtures("wide_batches")

RNG, KEY = np.random.default_rng(0), np.zeros(2, np.uint32)
SCORES = np.float32([[0.1, 0.9, 0.4, 0.6, 0.2], [0.8, 0.3, 0.7, 0.1, 0.45], [0.3, 0.2, 0.1, 0.95, 0.5]])


def traced(function, shape=SCORES.shape):
    return tracing.trace(Classifier(lambda _, x: function(x).astype(np.float32), None), shape)


def with_routes(function):
    """From scores and the first site's turn to the outputs, the lead and the fixed turn."""
    jaxpr, weights = traced(function)
    rerouted = routes.rerouted(choices.opened(jaxpr))
    run = jax.jit(
        lambda whole, scores: routes.unpacked(unstable.evaluate(rerouted, whole, *weights, scores, KEY)[0])
    )

    def on_route(scores, turn):
        whole = np.zeros((len(scores), *routes.NO_ROUTE.shape), np.int32)
        whole[:, 0] = turn
        outputs, lead, fixed = map(np.asarray, run(whole, scores))
        return outputs, lead, fixed[:, 0]

    return on_route


def mask_of(places):
    return jax.nn.one_hot(places, 5).reshape(len(places), -1, 5).sum(1)


def each_image(function):
    return lambda x: lax.map(function, x)


# Each gives a mask of the highest scores, and how many those are.
BEST = {
    "argmax": (lambda x: mask_of(x.argmax(1)), 1),
    "argmin": (lambda x: mask_of((-x.T).argmin(0)), 1),
    "equals-max": (lambda x: x == x.max(1, keepdims=True), 1),
    "switch": (
        each_image(lambda x: lax.switch(x.argmax(), [lambda n=n: jnp.eye(5)[n] for n in range(5)])),
        1,
    ),
    "top_k": (lambda x: mask_of(lax.top_k(x, 2)[1]), 2),
    "argsort": (lambda x: mask_of(jnp.argsort(x)[:, -2:]), 2),
    "descending": (lambda x: mask_of(jnp.argsort(lax.stop_gradient(x), descending=True)[:, :2]), 2),
    "at-least": (lambda x: x >= lax.top_k(x, 2)[0][:, -1:], 2),
    "more-than": (lambda x: x > jnp.sort(x)[:, 2:3], 2),
}


@pytest.mark.parametrize("name", BEST)
def test_a_route_swaps_one_option_and_its_lead_is_their_gap(name):
    (function, kept), ranked, order = BEST[name], -np.sort(-SCORES), np.argsort(-SCORES)
    on_route = with_routes(function)
    outputs, lead, _ = on_route(SCORES, (Turn.NONE, 0))
    np.testing.assert_array_equal(outputs, mask_of(order[:, :kept]))
    assert np.isposinf(lead).all()

    outputs, lead, fixed = on_route(SCORES, (Turn.BY_RANK, 3))
    np.testing.assert_array_equal(outputs, mask_of(order[:, [*range(kept - 1), 3]]))
    np.testing.assert_allclose(lead, ranked[:, 3] - ranked[:, kept - 1], atol=1e-6)
    # The route stays with its option when that has become the best.
    outputs, lead, _ = on_route(SCORES + mask_of(order[:, 3]), fixed)
    np.testing.assert_array_equal(outputs, mask_of(order[:, [*range(kept - 1), 3]]))
    assert (lead > 0).all()


@pytest.mark.parametrize(
    ("level", "edge"), [(jnp.floor, 0), (jnp.ceil, -1), (jnp.round, -0.5), (lambda x: x.astype(int), 0)]
)
def test_a_computed_index_is_moved_by_a_level(level, edge):
    def function(x):
        return level(4 * x[:, :1] + 1) * jnp.ones(2)

    clean, value = function(SCORES)[:, 0], 4 * SCORES[:, 0] + 1
    on_route = with_routes(function)
    for rank, change, gap in ((0, -1, clean + edge - value), (1, 1, value - (clean + 1 + edge))):
        outputs, lead, _ = on_route(SCORES, (Turn.BY_RANK, rank))
        np.testing.assert_array_equal(outputs[:, 0], clean + change)
        np.testing.assert_allclose(lead, gap, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.leaky_relu,
        jax.nn.elu,
        jax.nn.softplus,
        jax.nn.log_softmax,
        jnp.nan_to_num,
        jnp.sort,
        lambda x: jnp.linalg.solve(x @ x.T, x),
        lambda x: x * (x > 0),
        lambda x: x - jnp.median(x, 1, keepdims=True),
        lambda x: lax.top_k(x, 2)[0],
        lambda x: jnp.take_along_axis(x, jnp.argsort(lax.stop_gradient(x))[:, -2:], 1),
        lambda x: nnx.max_pool(x[..., None], (2,), (1,))[..., 0],
    ],
)
def test_what_is_continuous_is_no_choice(function):
    assert routes.survey(traced(function)[0]) == routes.Survey()


@pytest.mark.parametrize(
    "choose",
    [
        lambda experts, gate: jnp.take_along_axis(experts, gate.argmax(-1)[..., None], -1)[..., 0],
        lambda experts, gate: jnp.sum(experts * jax.nn.one_hot(lax.top_k(gate, 1)[1][..., 0], 2), -1),
        lambda experts, gate: jnp.where(jnp.argsort(gate)[..., -1] == 0, experts[..., 0], experts[..., 1]),
    ],
    ids=["argmax", "top_k", "sort"],
)
def test_a_choice_for_each_token_gets_the_derivative_of_a_soft_one(choose):
    def function(x, choose=choose):
        return choose(jnp.stack([x, x + 3], -1), jnp.stack([-x, x], -1))

    points = RNG.normal(size=(2, 50)).astype("f")
    jaxpr, _ = traced(function, points.shape)
    assert routes.survey(jaxpr) == routes.Survey()
    widths = np.zeros(2, "f"), np.float32([1, 0])
    slope = jax.jit(jax.grad(lambda x: surrogates.run(jaxpr, [], x, KEY, *widths).sum()))(points)
    sharpness = 2 / np.sqrt(np.mean(points[0] ** 2))
    soft = jax.jit(jax.grad(lambda x: (x + 3 * jax.nn.sigmoid(sharpness * x)).sum()))(points)
    np.testing.assert_allclose(slope[0], soft[0], rtol=1e-4)
    np.testing.assert_array_equal(slope[1], 1)


IMAGES, LABELS, EPS = RNG.uniform(0.3, 0.7, (40, 4, 4, 3)).astype("f"), np.zeros(40, int), 0.04
# The gate reads one half of an image, and the fragile expert the other.
GATE, FRAGILE = RNG.normal(size=(2, 24)).astype("f")
GATE_GAP, FRAGILE_GAP = (
    0.9 - (half - 0.5) @ w
    for half, w in zip(np.split(IMAGES.reshape(40, 48), 2, 1), (GATE, FRAGILE), strict=True)
)
DISTANCES = np.maximum(
    np.maximum(GATE_GAP / np.abs(GATE).sum(), (FRAGILE_GAP - 0.8) / np.abs(FRAGILE).sum()), 0
)


def mixture(images):
    """The first expert is never wrong, and has a healthy gradient. The second masks a class."""
    first, second = jnp.split(images.reshape(len(images), 48) - 0.5, 2, 1)
    sturdy = jnp.array([9.0, 0, 0]) + second[:, :3]
    fragile = jnp.array([0.1, 0, -1e4]) + (second @ FRAGILE)[:, None] * jnp.array([0, 1, 0])
    gate = jnp.stack([jnp.full(len(images), 0.9), first @ GATE], 1)
    return jnp.take_along_axis(jnp.stack([sturdy, fragile], 1), gate.argmax(1)[:, None, None], 1)[:, 0]


@pytest.mark.parametrize("budget", [None, "quick"])
def test_the_default_attack_changes_the_choice_and_breaks_the_other_expert(budget):
    report = a3jax.evaluate(mixture, IMAGES, LABELS, eps=EPS, budget=budget, progress=False)
    assert 5 < report.robust_count < report.clean_count - 5
    np.testing.assert_array_equal(report.robust, DISTANCES > EPS)
    assert "hard-choices" not in codes(report)


def test_minimal_distances_lie_behind_the_choice():
    report = a3jax.minimal_distances(mixture, IMAGES, LABELS, norm="Linf", progress=False)
    np.testing.assert_allclose(report.distances, DISTANCES, rtol=0.03)


def test_an_attack_that_takes_no_detours_is_not_trusted():
    report = a3jax.evaluate(mixture, IMAGES, LABELS, eps=EPS, attack="fgsm", progress=False)
    assert "hard-choices" in codes(report)


def test_a_choice_with_no_gradient_and_no_route_is_named():
    def by_search(x):
        return x * jnp.searchsorted(jnp.linspace(0, 1, 7), x.mean(1))[:, None]

    def by_table(x):
        return x + jnp.arange(40.0).reshape(8, 5)[jnp.searchsorted(jnp.linspace(0, 1, 7), x.mean(1))]

    def by_count(x):
        return x * jnp.sum(jnp.tile(x, 20) > 0.5, axis=1, keepdims=True, dtype=int)

    assert routes.survey(traced(by_count)[0]) == routes.Survey(blind=frozenset({"gt"}))
    searched = routes.survey(traced(by_search)[0])
    if jax.__version_info__ < (0, 12):
        assert searched == routes.survey(traced(by_table)[0]) == routes.Survey(ranks=((0,),) * 3)
    else:  # the search is one operation, with no comparisons to force
        assert searched.blind and not searched.ranks


def test_a_pytorch_mixture_is_attacked_alike():
    torch = pytest.importorskip("torch")

    class Mixture(torch.nn.Module):
        def forward(self, images):
            first, second = (images.permute(0, 2, 3, 1).flatten(1) - 0.5).chunk(2, 1)
            sturdy = torch.tensor([9.0, 0, 0]) + second[:, :3]
            fragile = (
                torch.tensor([0.1, 0, -1e4]) + (second @ torch.tensor(FRAGILE))[:, None] * torch.eye(3)[1]
            )
            gate = torch.stack([torch.full((len(images),), 0.9), first @ torch.tensor(GATE)], 1)
            return torch.stack([sturdy, fragile], 1)[torch.arange(len(images)), gate.topk(1).indices[:, 0]]

    images = IMAGES.transpose(0, 3, 1, 2)
    report = a3jax.evaluate(Mixture().eval(), images, LABELS, eps=EPS, budget="quick", progress=False)
    np.testing.assert_array_equal(report.robust, DISTANCES > EPS)
