"""Classifiers of digits that make hard choices, and a plain attack on each that bounds its robust count.

`strong` is the demo model. The others are logistic regressions: `coarse` for two groups of digits, and `weak`
for the ten. Each model comes with losses that a person who knew it would climb. Those in `HELD_OUT` were
written after the attack was fixed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import a3jax
from a3jax import demo
from a3jax.data import load_npz
from experiments import launch, reference

Network = Callable[[jax.Array], jax.Array]
# From images and their labels to a value for each image.
Loss = Callable[[jax.Array, jax.Array], jax.Array]

GROUPS = np.isin(np.arange(10), (4, 7, 9)).astype(int)
MASKED = -1e4
EPS, IMAGES = 0.1, 100
# A model, and the losses that lead through its choices.
Chooser = tuple[Network, list[Loss]]


class Parts(NamedTuple):
    strong: Network
    coarse: Network
    weak: Network


def _regression(images: np.ndarray, labels: np.ndarray) -> Network:
    pixels, classes, optimiser = images.reshape(len(images), -1), labels.max() + 1, optax.adam(0.01)

    def loss(params: Any) -> jax.Array:
        entropy = optax.softmax_cross_entropy_with_integer_labels(pixels @ params[0] + params[1], labels)
        return entropy.mean() + 0.05 * jnp.sum(params[0] ** 2)

    def update(_: int, state: Any) -> Any:
        changes, moments = optimiser.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], changes), moments

    start = jnp.zeros((pixels.shape[1], classes)), jnp.zeros(classes)
    (weights, bias), _ = lax.fori_loop(0, 200, update, (start, optimiser.init(start)))
    return lambda x: x.reshape(len(x), -1) @ weights + bias


def _margin(logits: jax.Array, labels: Any, rank: int = 1) -> jax.Array:
    """The wrong logit of this rank, less the true one."""
    is_label = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    wrong = lax.top_k(jnp.where(is_label, -np.inf, logits), rank)[0][:, -1]
    return wrong - jnp.sum(is_label * logits, axis=1)


def _on(network: Network, rank: int = 1) -> Loss:
    return lambda x, labels: _margin(network(x), labels, rank)


def _on_groups(parts: Parts) -> Loss:
    return lambda x, labels: _margin(parts.coarse(x), jnp.asarray(GROUPS)[labels])


def _both(*losses: Loss) -> Loss:
    """A loss that is positive only where all of these are."""
    return lambda x, labels: jnp.min(jnp.stack([loss(x, labels) for loss in losses]), axis=0)


def _experts(parts: Parts, x: jax.Array) -> jax.Array:
    return jnp.stack([jnp.where(group == GROUPS, parts.strong(x), MASKED) for group in (0, 1)], axis=1)


def hierarchy(parts: Parts) -> Chooser:
    def model(x: jax.Array) -> jax.Array:
        return jnp.where(parts.coarse(x).argmax(1)[:, None] == GROUPS, parts.strong(x), MASKED)

    return model, [_on_groups(parts)]


def experts_by_index(parts: Parts) -> Chooser:
    def model(x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(_experts(parts, x), parts.coarse(x).argmax(1)[:, None, None], 1)[:, 0]

    return model, [_on_groups(parts)]


def experts_by_where(parts: Parts) -> Chooser:
    def model(x: jax.Array) -> jax.Array:
        gate, experts = parts.coarse(x), _experts(parts, x)
        return jnp.where(gate[:, :1] > gate[:, 1:], experts[:, 0], experts[:, 1])

    return model, [_on_groups(parts)]


def shortlist(parts: Parts) -> Chooser:
    """`strong`, on the three classes that `weak` ranks highest."""

    def model(x: jax.Array) -> jax.Array:
        listed = jax.nn.one_hot(lax.top_k(parts.weak(x), 3)[1], 10, dtype=bool).any(1)
        return jnp.where(listed, parts.strong(x), MASKED)

    return model, [_on(parts.weak, rank=3)]


def early_exit(parts: Parts) -> Chooser:
    """`weak` answers if it is sure, and else `strong`. Each image takes its own branch."""

    def doubt(x: jax.Array, _: Any = None) -> jax.Array:
        return 0.5 - jax.nn.softmax(parts.weak(x)).max(1)

    def one(image: jax.Array) -> jax.Array:
        return lax.cond(doubt(image[None])[0] < 0, parts.weak, parts.strong, image[None])[0]

    def sure_of(wrong: int) -> Loss:
        return lambda x, _: jax.nn.log_softmax(parts.weak(x))[:, wrong]

    return lambda x: lax.map(one, x), [*map(sure_of, range(10)), _both(doubt, _on(parts.strong))]


def weak_expert(parts: Parts) -> Chooser:
    """Bright images go to `weak`, by an index that is computed from their mean."""

    def level(x: jax.Array) -> jax.Array:
        return 5 * x.mean((1, 2, 3))

    def one(image: jax.Array) -> jax.Array:
        return lax.switch(level(image[None])[0].astype(int), [parts.strong, parts.weak], image[None])[0]

    return lambda x: lax.map(one, x), [_both(lambda x, _: level(x) - 1, _on(parts.weak))]


def two_of_four(parts: Parts) -> Chooser:
    """The mean of the two experts that a sort of the gate puts first. The last two are `weak`."""

    def gate(x: jax.Array) -> jax.Array:
        return parts.weak(x)[:, :4] + jnp.array([3.0, 3, 0, 0])

    def model(x: jax.Array) -> jax.Array:
        experts = jnp.stack([parts.strong(x), parts.strong(x) / 2, 4 * parts.weak(x), 8 * parts.weak(x)], 1)
        return experts[jnp.arange(len(x))[:, None], jnp.argsort(-gate(x))[:, :2]].mean(1)

    def through(expert: int) -> Loss:
        return _both(lambda x, _: gate(x)[:, expert] - gate(x)[:, :2].min(1), _on(parts.weak))

    return model, [through(2), through(3), _on(parts.weak)]


def three_exits(parts: Parts) -> Chooser:
    """A loop takes the first answer whose lead is large enough: `strong`'s, `weak`'s, or else a constant."""

    def lead(logits: jax.Array) -> jax.Array:
        return -jnp.diff(lax.top_k(logits, 2)[0])[:, 0]

    def turn(state: Any, exit_: Any) -> Any:
        (answer, done), (logits, least) = state, exit_
        leaves = ~done & (lead(logits) > least)
        return (jnp.where(leaves[:, None], logits, answer), done | leaves), None

    def model(x: jax.Array) -> jax.Array:
        start = jnp.broadcast_to(jnp.arange(10.0), (len(x), 10)), jnp.zeros(len(x), bool)
        return lax.scan(turn, start, (jnp.stack([parts.strong(x), parts.weak(x)]), jnp.array([2, 0.3])))[0][0]

    def passes_strong(x: jax.Array, _: Any) -> jax.Array:
        return 2 - lead(parts.strong(x))

    return model, [_both(passes_strong, _on(parts.weak)), _on(parts.weak)]


def prior_by_prototype(parts: Parts) -> Chooser:
    """The nearest of ten prototypes picks a row of biases from a table."""

    def distances(x: jax.Array) -> jax.Array:
        return jnp.sum((parts.weak(x)[:, None] - 3 * jnp.eye(10)) ** 2, axis=2)

    def biased(x: jax.Array, labels: jax.Array) -> jax.Array:
        rival = jnp.where(jax.nn.one_hot(labels, 10, dtype=bool), np.inf, distances(x)).argmin(1)
        return _margin(parts.strong(x) + 6 * jax.nn.one_hot(rival, 10), labels)

    def model(x: jax.Array) -> jax.Array:
        return parts.strong(x) + (6 * jnp.eye(10))[distances(x).argmin(1)]

    return model, [_on(parts.weak), _both(_on(parts.weak), biased)]


def veto(parts: Parts) -> Chooser:
    """`strong`, on the classes whose logit in `weak` is no less than the fourth highest."""

    def model(x: jax.Array) -> jax.Array:
        scores = parts.weak(x)
        return parts.strong(x) + jnp.where(scores >= jnp.sort(scores)[:, -4, None], 0, -np.inf)

    return model, [_on(parts.weak, rank=4)]


def routed_patches(parts: Parts) -> Chooser:
    """Each of 49 patches goes through or is blanked, by the argmax of a router of its own."""
    router = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)

    def scores(x: jax.Array) -> jax.Array:
        blank = jnp.einsum("nyixj,ij->nyx", x.reshape(-1, 7, 4, 7, 4), router - router.mean())
        return jnp.stack([blank, jnp.full_like(blank, 2.5)], axis=-1)

    def through(x: jax.Array, kept: jax.Array) -> jax.Array:
        return parts.strong((x.reshape(-1, 7, 4, 7, 4) * kept[:, :, None, :, None]).reshape(x.shape))

    def softly(x: jax.Array) -> jax.Array:
        return through(x, jax.nn.softmax(4 * scores(x))[..., 1])

    return lambda x: through(x, scores(x).argmax(-1)), [_on(softly)]


TUNED_ON = (hierarchy, experts_by_index, experts_by_where, shortlist, early_exit, weak_expert)
HELD_OUT = (two_of_four, three_exits, prior_by_prototype, veto, routed_patches)
CHOOSERS = {build.__name__: build for build in (*TUNED_ON, *HELD_OUT)}


def bound(model: Network, losses: list[Loss], images: Any, labels: Any) -> int:
    """The images that withstand 100 steps of plain PGD on each loss. Every tenth point is tried."""

    def step(loss: Loss, points: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        gradient = jax.grad(lambda x: loss(x, labels).sum())(points)
        move = jnp.clip(points + size * jnp.sign(gradient) - images, -EPS, EPS)
        return jnp.clip(images + move, 0, 1), points

    predict, tried = jax.jit(lambda x: model(x).argmax(1)), [images]
    for loss in losses:
        _, visited = lax.scan(functools.partial(step, loss), images, EPS * jnp.linspace(0.5, 0.005, 100))
        tried.extend(visited[9::10])
    return int(np.all([predict(points) == labels for points in tried], axis=0).sum())


def rows(names: list[str], seed: int) -> Iterator[launch.Row]:
    digits, labels = load_npz(reference.find("data/mnist_test.npz"))
    images, fitted = digits / np.float32(255), slice(1000, 4000)
    coarse, weak = (_regression(images[fitted], classes[fitted]) for classes in (GROUPS[labels], labels))
    parts, data = Parts(demo.load_model(), coarse, weak), (images[:IMAGES], labels[:IMAGES])
    for name in names:
        model, losses = CHOOSERS[name](parts)
        evaluate = functools.partial(a3jax.evaluate, model, *data, eps=EPS, seed=seed, progress=False)
        nearest = a3jax.minimal_distances(model, *data, norm="Linf", seed=seed, progress=False)
        yield {
            "The model": name,
            "At most": bound(model, [*losses, _on(parts.strong)], *data),
            "a3-plus": evaluate().robust_count,
            "With a quick budget": evaluate(budget="quick").robust_count,
            "minimal_distances": nearest.robust_at(EPS).sum(),
        }
