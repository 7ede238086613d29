"""Runs the default attack on models that hide their gradients, and on a newly trained SiLU network.

    python -m experiments.maskings --seeds=0,1,2
    python -m experiments.maskings --rows=thermometer,silu

Each masking wraps one network and barely changes its predictions, so the plain network's witnesses give
an upper bound on its robust count. The last five were fixed before the attack was first run on them.
The models of `hard_choices` classify digits, and their bound is what plain PGD on their parts leaves.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags
from scipy import fft

import a3jax
from a3jax import demo, models
from a3jax.core.classifier import as_classifier
from a3jax.core.images import as_pixels
from a3jax.data import load_npz
from a3jax.engine.model import TracedModel
from a3jax.models.loading import ImageModel
from experiments import hard_choices, launch, reference, train_demo

Row = dict[str, Any]

MASKED = reference.Setting("cifar10_cnn_a_adv", "Linf", "4/255", 200)
SILU = reference.Setting("mnist_silu", "Linf", "0.2", 300)
CHOOSING = reference.Setting("mnist_choosers", "Linf", "0.1", 100)
SILU_UPDATES = 600


def plain(model: ImageModel, images: jax.Array) -> jax.Array:
    return model(images)


def rounded_input(model: ImageModel, images: jax.Array) -> jax.Array:
    return model(jnp.round(255 * images) / 255)


def ripple(model: ImageModel, images: jax.Array) -> jax.Array:
    return model(images + 2e-4 * jnp.sin(1e5 * images))


def rounded_relus(model: ImageModel, images: jax.Array) -> jax.Array:
    features = model.normalisation(images)
    for layer in _layers(model):
        features = jnp.round(256 * layer(features)) / 256 if layer is jax.nn.relu else layer(features)
    return features


def saturated_head(model: ImageModel, images: jax.Array) -> jax.Array:
    logits = model(images)
    return jnp.tanh(200 * (logits - jax.lax.top_k(logits, 2)[0].mean(axis=1, keepdims=True)))


def one_hot_head(model: ImageModel, images: jax.Array) -> jax.Array:
    logits = model(images)
    return jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1])


def thermometer(model: ImageModel, images: jax.Array) -> jax.Array:
    """Encodes each pixel as the thresholds that it exceeds, which a linear layer then reads."""
    levels = 128
    code = images[..., None] > (jnp.arange(levels) + 0.5) / levels
    return model(code.astype(jnp.float32) @ jnp.full(levels, 1 / levels))


def codebook(model: ImageModel, images: jax.Array) -> jax.Array:
    """Replaces each feature of the last hidden layer by the nearest entry of a codebook."""
    *body, head = _layers(model)
    features = functools.reduce(lambda value, layer: layer(value), body, model.normalisation(images))
    entries = 16 * jnp.linspace(0, 1, 256) ** 2
    return head(entries[jnp.abs(features[..., None] - entries).argmin(axis=-1)])


def purifier(model: ImageModel, images: jax.Array) -> jax.Array:
    """Rebuilds the image from grey, by signed descent on its error and its total variation."""

    def energy(guess: jax.Array) -> jax.Array:
        variation = sum(jnp.abs(jnp.diff(guess, axis=axis)).sum() for axis in (1, 2))
        return jnp.square(guess - images).sum() + 5e-4 * variation

    def descend(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        guess, step = state
        return guess - step * jnp.sign(jax.grad(energy)(guess)), step / 2

    start = jnp.full_like(images, 0.5), jnp.float32(0.25)
    return model(jax.lax.while_loop(lambda state: state[1] > 5e-4, descend, start)[0])


def host_jpeg(model: ImageModel, images: jax.Array) -> jax.Array:
    """Quantises the cosine transform of each 8 by 8 block, in code that JAX can't see into."""

    def compress(batch: np.ndarray) -> np.ndarray:
        blocks = np.asarray(batch).reshape(-1, 4, 8, 4, 8, 3)
        spectrum = np.round(255 * fft.dctn(blocks, axes=(2, 4), norm="ortho")) / 255
        return fft.idctn(spectrum, axes=(2, 4), norm="ortho").clip(0, 1).reshape(batch.shape)

    like_images = jax.ShapeDtypeStruct(images.shape, images.dtype)
    return model(jax.pure_callback(compress, like_images, images, vmap_method="expand_dims"))


def reversed_margin(model: ImageModel, images: jax.Array) -> jax.Array:
    """Moves the top logit so that, within each interval, its lead grows as the true lead shrinks."""
    logits, interval = model(images), 1.0
    first, second = jax.lax.top_k(logits, 2)[0].T
    lead = first - second
    centre = (jnp.floor(lead / interval) + 0.5) * interval
    shown_lead = centre - 0.7 * (lead - centre)
    return logits + jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]) * (shown_lead - lead)[:, None]


TUNED_ON = (rounded_input, ripple, rounded_relus, saturated_head, one_hot_head)
HELD_OUT = (thermometer, codebook, purifier, host_jpeg, reversed_margin)
MASKINGS: dict[str, Callable[[ImageModel, jax.Array], jax.Array]] = {
    masking.__name__: masking for masking in (plain, *TUNED_ON, *HELD_OUT)
}
ROWS = [*MASKINGS, *hard_choices.CHOOSERS, "silu"]


def _layers(model: ImageModel) -> list[Any]:
    network: Any = model.network
    return list(network.layers)


def _row(name: str, report: a3jax.Report, attack: str, bound: int | str = "") -> Row:
    return {
        "model": name,
        "attack": attack,
        "seed": report.seed,
        "clean": report.clean_count,
        "robust": report.robust_count,
        "at most": bound,
        "cost": (report.forward_passes + report.backward_passes) // 2,
        "findings": " ".join(finding.code for finding in report.findings),
    }


def masked_rows(folder: Path, names: Sequence[str], seeds: Sequence[int]) -> Iterator[Row]:
    if not names:
        return
    model = models.load_checkpoint(MASKED.model, MASKED.checkpoint(folder))
    images, labels = MASKED.data(folder)
    candidates = as_pixels(images), MASKED.evaluate(folder).adversarial
    for name in names:
        masked = functools.partial(MASKINGS[name], model)
        # The verdict's batches are small. On one core, JAX's callbacks deadlock on a large one.
        traced = TracedModel(as_classifier(masked), images.shape[1:], seed=0)
        withstood = [traced.verdict(points, labels).correct > 0 for points in candidates]
        bound = int(np.all(withstood, axis=0).sum())
        for seed in seeds:
            report = a3jax.evaluate(masked, images, labels, eps=MASKED.radius, seed=seed, progress=False)
            yield _row(name, report, report.attack, bound)


def chooser_rows(folder: Path, names: Sequence[str], seeds: Sequence[int]) -> Iterator[Row]:
    """The default attack, its quick budget, and the minimal distances that exceed the radius."""
    if not names:
        return
    images, labels = load_npz(CHOOSING.data_file(folder))
    parts = hard_choices.Parts.fit(as_pixels(images[1000:4000]), labels[1000:4000])
    data, eps = (as_pixels(images[: CHOOSING.n]), labels[: CHOOSING.n]), CHOOSING.radius
    for name in names:
        chooser = hard_choices.CHOOSERS[name](parts)
        bound = hard_choices.bound(chooser, parts, *data, CHOOSING.norm, eps)
        for seed in seeds:
            for title, budget in (("a3-plus", None), ("quick", "quick")):
                report = a3jax.evaluate(
                    chooser.model, *data, eps=eps, budget=budget, seed=seed, progress=False
                )
                yield _row(name, report, title, bound)
            nearest = a3jax.minimal_distances(chooser.model, *data, norm="Linf", seed=seed, progress=False)
            yield _row(name, nearest, "minimal", bound) | {"robust": int(np.sum(nearest.distances > eps))}


def silu_network(params: train_demo.Params, images: jax.Array) -> jax.Array:
    """The demo's network, with SiLU for ReLU."""
    features = images
    for name in ("conv1", "conv2"):
        features = jax.lax.conv_general_dilated(
            features, params[f"{name}_kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        features = jax.nn.silu(features + params[f"{name}_bias"])
    features = features.reshape(len(features), -1)
    features = jax.nn.silu(features @ params["dense1_kernel"] + params["dense1_bias"])
    return features @ params["dense2_kernel"] + params["dense2_bias"]


def train_silu_network(images: np.ndarray, labels: np.ndarray) -> train_demo.Params:
    """Trains adversarially, with the radius ramped up over the first half."""
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, SILU_UPDATES))
    radius = optax.linear_schedule(0.0, SILU.radius, SILU_UPDATES // 2)

    def loss(params: train_demo.Params, batch: jax.Array, truth: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(silu_network(params, batch), truth).mean()

    @jax.jit
    def update(params: Any, state: Any, batch: jax.Array, truth: jax.Array, step: int) -> tuple[Any, Any]:
        network, key = functools.partial(silu_network, params), jax.random.key(step)
        attacked = a3jax.pgd(network, batch, truth, key, eps=radius(step), steps=5)
        updates, state = optimiser.update(jax.grad(loss)(params, attacked, truth), state)
        return optax.apply_updates(params, updates), state

    rng, params = np.random.default_rng(0), train_demo.initial_params(jax.random.key(0), demo.KERNEL_SHAPES)
    state = optimiser.init(params)
    for step in range(SILU_UPDATES):
        rows = rng.integers(len(labels), size=train_demo.BATCH)
        params, state = update(params, state, images[rows], labels[rows].astype(np.int32), step)
    return params


def silu_rows(folder: Path, seeds: Sequence[int]) -> Iterator[Row]:
    """The network is attacked on the first images of the test set, and trained on the others."""
    images, labels = load_npz(SILU.data_file(folder))
    model = a3jax.Classifier(silu_network, train_silu_network(images[SILU.n :], labels[SILU.n :]))
    attacks: dict[str, Any] = {
        "a3-plus": None,
        "a3-plus without smoothing": a3jax.attacks.A3Plus(smoothing=False),
        "apgd-ce,apgd-t": ["apgd-ce", "apgd-t"],
    }
    held_out = images[: SILU.n], labels[: SILU.n]
    for title, attack in attacks.items():
        for seed in seeds:
            report = a3jax.evaluate(
                model, *held_out, eps=SILU.radius, attack=attack, seed=seed, progress=False
            )
            yield _row("silu", report, title)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    folder, seeds = Path(options.reference_dir), [int(seed) for seed in options.seeds]
    if unknown := set(options.rows) - set(ROWS):
        raise a3jax.InputError(f"--rows takes {', '.join(ROWS)}, not {min(unknown)}.")

    def rows() -> Iterator[Row]:
        yield from masked_rows(folder, [name for name in options.rows if name in MASKINGS], seeds)
        yield from chooser_rows(
            folder, [name for name in options.rows if name in hard_choices.CHOOSERS], seeds
        )
        if "silu" in options.rows:
            yield from silu_rows(folder, seeds)

    reference.tabulate(rows(), options.out)


if __name__ == "__main__":
    reference.define_flags()
    flags.DEFINE_list("rows", ROWS, "Which models to run, and silu for the trained network.")
    flags.DEFINE_list("seeds", ["0"], "One run for each.")
    launch.run(main)
