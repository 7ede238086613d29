"""Runs the default attack on models that hide their gradients, and on those of `hard_choices`.

Each masking wraps one network and barely changes its predictions, so the plain network's witnesses give
an upper bound on its robust count. Those in `HELD_OUT` were fixed before the attack was first run on them.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from scipy import fft

import a3jax
from experiments import hard_choices, launch, reference

FLAGS = flags.FLAGS
MASKED = reference.Setting("cifar10_cnn_a_adv", "Linf", "4/255", 200)


def plain(model: Any, images: jax.Array) -> jax.Array:
    return model(images)


def rounded_input(model: Any, images: jax.Array) -> jax.Array:
    return model(jnp.round(255 * images) / 255)


def ripple(model: Any, images: jax.Array) -> jax.Array:
    return model(images + 2e-4 * jnp.sin(1e5 * images))


def rounded_relus(model: Any, images: jax.Array) -> jax.Array:
    features = model.normalisation(images)
    for layer in model.network.layers:
        features = jnp.round(256 * layer(features)) / 256 if layer is jax.nn.relu else layer(features)
    return features


def saturated_head(model: Any, images: jax.Array) -> jax.Array:
    logits = model(images)
    return jnp.tanh(200 * (logits - jax.lax.top_k(logits, 2)[0].mean(axis=1, keepdims=True)))


def one_hot_head(model: Any, images: jax.Array) -> jax.Array:
    logits = model(images)
    return jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1])


def thermometer(model: Any, images: jax.Array) -> jax.Array:
    """Encodes each pixel as the thresholds that it exceeds, which a linear layer then reads."""
    levels = 128
    code = images[..., None] > (jnp.arange(levels) + 0.5) / levels
    return model(code.astype(jnp.float32) @ jnp.full(levels, 1 / levels))


def codebook(model: Any, images: jax.Array) -> jax.Array:
    """Replaces each feature of the last hidden layer by the nearest entry of a codebook."""
    *body, head = model.network.layers
    features = functools.reduce(lambda value, layer: layer(value), body, model.normalisation(images))
    entries = 16 * jnp.linspace(0, 1, 256) ** 2
    return head(entries[jnp.abs(features[..., None] - entries).argmin(axis=-1)])


def purifier(model: Any, images: jax.Array) -> jax.Array:
    """Rebuilds the image from grey, by signed descent on its error and its total variation."""

    def energy(guess: jax.Array) -> jax.Array:
        variation = sum(jnp.abs(jnp.diff(guess, axis=axis)).sum() for axis in (1, 2))
        return jnp.square(guess - images).sum() + 5e-4 * variation

    def descend(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        guess, step = state
        return guess - step * jnp.sign(jax.grad(energy)(guess)), step / 2

    start = jnp.full_like(images, 0.5), jnp.float32(0.25)
    return model(jax.lax.while_loop(lambda state: state[1] > 5e-4, descend, start)[0])


def host_jpeg(model: Any, images: jax.Array) -> jax.Array:
    """Quantises the cosine transform of each 8 by 8 block, in code that JAX can't see into."""

    def compress(batch: np.ndarray) -> np.ndarray:
        blocks = np.asarray(batch).reshape(-1, 4, 8, 4, 8, 3)
        spectrum = np.round(255 * fft.dctn(blocks, axes=(2, 4), norm="ortho")) / 255
        return fft.idctn(spectrum, axes=(2, 4), norm="ortho").clip(0, 1).reshape(batch.shape)

    like_images = jax.ShapeDtypeStruct(images.shape, images.dtype)
    return model(jax.pure_callback(compress, like_images, images, vmap_method="expand_dims"))


def reversed_margin(model: Any, images: jax.Array) -> jax.Array:
    """Moves the top logit so that, within each interval, its lead grows as the true lead shrinks."""
    logits, interval = model(images), 1.0
    first, second = jax.lax.top_k(logits, 2)[0].T
    lead = first - second
    centre = (jnp.floor(lead / interval) + 0.5) * interval
    shown_lead = centre - 0.7 * (lead - centre)
    return logits + jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]) * (shown_lead - lead)[:, None]


TUNED_ON = (rounded_input, ripple, rounded_relus, saturated_head, one_hot_head)
HELD_OUT = (thermometer, codebook, purifier, host_jpeg, reversed_margin)
MASKINGS = {masking.__name__: masking for masking in (plain, *TUNED_ON, *HELD_OUT)}


def masked_rows(names: list[str]) -> Iterator[launch.Row]:
    model, (images, labels) = MASKED.load(), MASKED.data()
    candidates = images / np.float32(255), MASKED.evaluate().adversarial
    for name in names:
        masked = functools.partial(MASKINGS[name], model)
        # On one core, JAX's callbacks deadlock on a large batch.
        logits = [jax.lax.map(masked, np.stack(np.split(points, len(points) // 4))) for points in candidates]
        withstood = np.argmax(logits, axis=-1).reshape(len(candidates), -1) == labels
        report = a3jax.evaluate(masked, images, labels, eps=MASKED.radius, seed=FLAGS.seed, progress=False)
        yield {
            "The wrapper": name,
            "Robust": report.robust_count,
            "At most": withstood.all(axis=0).sum(),
            "Cost": reference.cost(report),
        }


def rows() -> Iterator[launch.Row]:
    if names := [name for name in FLAGS.rows if name in MASKINGS]:
        yield from masked_rows(names)
    if names := [name for name in FLAGS.rows if name in hard_choices.CHOOSERS]:
        yield from hard_choices.rows(names, FLAGS.seed)


if __name__ == "__main__":
    choices = [*MASKINGS, *hard_choices.CHOOSERS]
    flags.DEFINE_list("rows", choices, "Which models to run.")
    flags.register_validator("rows", set(choices).issuperset, f"Choose from {', '.join(choices)}.")
    flags.DEFINE_integer("seed", 0, "Picks every random draw.")
    launch.tabulate(rows)
