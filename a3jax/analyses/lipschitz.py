"""Smoothness: how far each layer's output moves within the ball."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.analyses.network import Analysed, analysis_threat, start_points
from a3jax.core.classifier import Model
from a3jax.core.errors import checked_count
from a3jax.core.solvers import TINY


class LayerSmoothness(NamedTuple):
    """One layer's local Lipschitz constant, as the mean of the lower bounds found for each image."""

    layer: int  # from 1; the last is the logits
    depth: float  # `layer` divided by the number of layers
    size: int
    lipschitz: float
    # Divided by the norm of the layer's clean output, so that rescaling the layer doesn't change it.
    relative_lipschitz: float


def smoothness(
    model: Model,
    images: Any,
    *,
    norm: str = "Linf",
    eps: float | None = None,
    steps: int = 50,
    most_layers: int = 6,
    seed: int = 0,
) -> list[LayerSmoothness]:
    """Estimates the local Lipschitz constant of up to `most_layers` evenly spaced layers, by PGD.

    For a layer f, the constant is max ‖f(x + δ) − f(x)‖ / ‖δ‖. The denominator is in `norm`, and the
    numerator in its dual: L1 for Linf, as in Yang et al. (2020). A layer's output is what the next
    convolution or matrix product is fed, and the last layer is the logits.

    Each layer's result has `lipschitz`, the mean over the images, and `relative_lipschitz`, in which each
    constant is divided by the norm of the layer's clean output. That makes layers and models comparable.
    """
    threat = analysis_threat(norm, eps)
    steps = checked_count(steps, "The number of steps")
    most_layers = checked_count(most_layers, "most_layers")
    network = Analysed(model, images)
    count = len(network.layer_sizes)
    chosen = np.unique(np.linspace(count - 1, 0, min(most_layers, count)).round().astype(int))
    ends = np.cumsum([network.layer_sizes[i] for i in chosen])

    def change(outputs: jax.Array, target: Any) -> jax.Array:
        """How far one layer has moved. Its index is an argument, so one compiled search serves all."""
        picked, reference = target
        moves = jnp.split(outputs - reference, ends[:-1])
        # The norm's slope at 0 is NaN, and a layer that doesn't move must not spoil the others'.
        return jnp.stack([threat.dual_length(jnp.where(move.any(), move, 1.0)) for move in moves])[picked]

    def joined(layers: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([layers[i] for i in chosen], axis=-1)

    climb = network.climber(joined, threat, steps=steps, loss=change)
    totals = np.zeros((len(chosen), 2))
    for ids, real in network.batches(network.images):
        clean = network.images[ids]
        layers, start = network.layers(clean), start_points(threat, clean, ids, seed)
        for place, layer in enumerate(chosen):
            points = np.asarray(climb(clean, (np.full(len(ids), place), joined(layers)), start))
            moved, scale = (
                np.linalg.norm(np.asarray(values, float)[:real], threat.dual_order, axis=1)
                for values in (network.layers(points)[layer] - layers[layer], layers[layer])
            )
            ratios = moved / np.maximum(threat.distances(points, clean)[:real], TINY)
            totals[place] += ratios.sum(), np.sum(ratios / np.maximum(scale, TINY))
    return [
        LayerSmoothness(i + 1, (i + 1) / count, network.layer_sizes[i], *means)
        for i, means in zip(chosen.tolist(), (totals / len(network.images)).tolist(), strict=True)
    ]
