"""Accuracy under the 15 common corruptions at 5 severities (Hendrycks and Dietterich 2019), and mCE."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.images import Images
from a3jax.data import CORRUPTIONS, SEVERITIES, Labelled
from a3jax.engine.hosts import Hosts
from a3jax.engine.model import TracedModel
from a3jax.evaluation.inputs.opening import open_model
from a3jax.evaluation.running.progress import bar

# AlexNet's mean errors on RobustBench's 5,000 images, from its unaggregated_results.csv. Those in the
# ImageNet-C paper are for all 50,000, and don't give the leaderboard's figures.
ALEXNET_ERRORS = {
    "shot_noise": 0.88832,
    "motion_blur": 0.78724,
    "snow": 0.86800,
    "pixelate": 0.71856,
    "gaussian_noise": 0.88160,
    "defocus_blur": 0.82204,
    "brightness": 0.55848,
    "fog": 0.82364,
    "zoom_blur": 0.79572,
    "frost": 0.83148,
    "glass_blur": 0.83080,
    "impulse_noise": 0.91724,
    "contrast": 0.85432,
    "jpeg_compression": 0.60680,
    "elastic_transform": 0.64804,
}


def mean_corruption_error(accuracies: Mapping[str, Sequence[float]]) -> float:
    """Computes ImageNet-C's mCE: the mean, over corruptions, of the model's error divided by AlexNet's.

    `accuracies` maps each of the 15 corruptions to its five accuracies, as `Benchmark.corruptions` does.
    """
    for name in ALEXNET_ERRORS:
        given = np.asarray(accuracies.get(name, ()), float)
        if given.shape != (len(SEVERITIES),) or not ((given >= 0) & (given <= 1)).all():
            raise InputError(f"mCE needs five accuracies in [0, 1] for {name}, and has {given.tolist()}.")
    return float(np.mean([(1 - np.mean(accuracies[name])) / error for name, error in ALEXNET_ERRORS.items()]))


def accuracy(model: TracedModel, images: Images, labels: np.ndarray) -> float:
    correct = (model.verdict(images[chunk], labels[chunk]).correct for chunk in images.chunks())
    return sum(float(part.sum()) for part in correct) / len(images)


def corrupted_accuracies(
    model: Model, load: Callable[[str, int], Labelled], labels: np.ndarray, seed: int, progress: bool
) -> dict[str, list[float]]:
    """Each corruption's accuracy at each severity. The hosts share the 75 sets between them."""
    hosts, cells = Hosts(), list(itertools.product(CORRUPTIONS, SEVERITIES))
    first = Images(load(*cells[0])[0])
    # A missing or mismatched file should show now, and not after hours.
    for corruption, severity in cells:
        images, given = load(corruption, severity)
        name = f"{corruption} at severity {severity}"
        if not np.array_equal(given, labels):
            raise InputError(
                f"The labels of {name} are not those of the clean images. The clean set must be the "
                "published test set, from its start and in its order."
            )
        if tuple(images.shape) != first.shape:
            raise InputError(
                f"{name} is shaped {images.shape}, and {cells[0][0]} {first.shape}. Copy it again."
            )

    # ImageNet-C is always 224 pixels wide, which the clean images need not be.
    traced = open_model(model, first, labels, seed)
    found: list[float] = []
    turns = range(0, len(cells), hosts.count)
    for start in bar(iterable=turns, desc="corruptions", disable=not (progress and hosts.leads)):
        own = cells[start + hosts.index :][:1]
        scores = [accuracy(traced, Images(load(*cell)[0]), labels) for cell in own]
        found += itertools.chain(*hosts.gather_json(scores))
    table = np.reshape(found, (len(CORRUPTIONS), len(SEVERITIES)))
    return dict(zip(CORRUPTIONS, table.tolist(), strict=True))
