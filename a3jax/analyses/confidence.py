"""Analyses of a model's confidence: calibration, the detection of outliers, and membership inference."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from a3jax.analyses.network import Analysed, analysis_threat
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError, checked_count
from a3jax.core.images import Images, check_label_range, read_labels

_TEMPERATURES = (1e-3, 1e3)


class Reliability(NamedTuple):
    """A reliability diagram. Each array has an entry for every bin of confidence that holds an image."""

    confidence: np.ndarray
    accuracy: np.ndarray
    images: np.ndarray

    @property
    def ece(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.accuracy - self.confidence), weights=self.images))

    @property
    def overconfidence(self) -> float:
        """Mean confidence less accuracy. It is negative for an underconfident model."""
        return float(np.average(self.confidence - self.accuracy, weights=self.images))


class Calibration(NamedTuple):
    before: Reliability
    after: Reliability
    temperature: float


class Detection(NamedTuple):
    auroc: float
    # The top probability of each image.
    inliers: np.ndarray
    outliers: np.ndarray


def calibration(
    model: Model, images: Any, labels: Any, *, fit_share: float = 0.2, bins: int = 15, seed: int = 0
) -> Calibration:
    """Measures the expected calibration error, in equally wide bins, before and after temperature scaling.

    The temperature is fitted by likelihood on a random `fit_share` of the images, and both errors are
    measured on the others. The result has `before.ece`, `temperature` and `after.ece`.
    """
    bins, seed = checked_count(bins, "The number of bins"), checked_count(seed, "The seed", least=0)
    network = Analysed(model, images, labels)
    count = len(network.images)
    if not 0 < fit_share < 1 or not 0 < (fitted := round(fit_share * count)) < count:
        raise InputError(
            f"fit_share={fit_share} must leave some of the {count} images to fit on and some to measure on."
        )
    logits, truth = network.logits(network.images), network.labels
    fit, rest = np.split(np.random.default_rng(seed).permutation(count), [fitted])
    temperature = fit_temperature(logits[fit], truth[fit])
    before, after = (reliability(logits[rest] / t, truth[rest], bins) for t in (1, temperature))
    return Calibration(before, after, temperature)


def reliability(logits: np.ndarray, labels: np.ndarray, bins: int = 15) -> Reliability:
    """Computes a reliability diagram, with bins of confidence that have equal widths in [0, 1]."""
    confidence, correct = _top_probability(logits), logits.argmax(axis=1) == labels
    values = [confidence, correct, np.ones(len(labels))]
    sums = scipy.stats.binned_statistic(confidence, values, "sum", bins, range=(0, 1)).statistic
    confidences, hits, counts = sums[:, sums[-1] > 0]
    return Reliability(confidences / counts, hits / counts, counts.astype(int))


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that makes the labels likeliest (Guo et al. 2017)."""

    def loss(log_temperature: float) -> float:
        log_probabilities = scipy.special.log_softmax(logits / math.exp(log_temperature), axis=1)
        return -log_probabilities[np.arange(len(labels)), labels].mean()

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)


def out_of_distribution(model: Model, images: Any, outliers: Mapping[str, Any]) -> dict[str, Detection]:
    """Measures how well the top softmax probability tells the test images from each named set of outliers.

    The result for each set has the `auroc`, with the test images as the positives, and the top probabilities
    of the `inliers` and `outliers`. Images are ranked by log odds, so probabilities that round to 1 don't
    tie.
    """
    if not isinstance(outliers, Mapping) or not outliers:
        raise InputError("Pass the sets of outliers by name, as in {'svhn': images}.")
    network = Analysed(model, images)
    sets = {name: network.read(others, f"outliers {name!r}") for name, others in outliers.items()}
    inside = network.logits(network.images)
    return {name: _detect(inside, network.logits(others)) for name, others in sets.items()}


def _detect(inside: np.ndarray, outside: np.ndarray) -> Detection:
    scores = [_log_odds(logits, logits.argmax(axis=1)) for logits in (inside, outside)]
    # U counts the pairs in which the inlier scores higher, and ties as half.
    wins = scipy.stats.mannwhitneyu(*scores, method="asymptotic").statistic
    auroc = float(wins) / (len(inside) * len(outside))
    return Detection(auroc, _top_probability(inside), _top_probability(outside))


def as_outliers(images: Any, shape: tuple[int, ...]) -> Any:
    """Converts NHWC images to the (H, W, C) `shape` that a model takes, as for digits on a CIFAR model."""
    given = Images(images)
    if given.shape[1:] == tuple(shape):
        return images
    if len(given.shape) != 4 or len(shape) != 3:
        raise InputError(f"Images shaped {given.shape} can't be resized to {shape}. Both must be NHWC.")

    def fitted(pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[-1] != shape[-1]:
            pixels = pixels.mean(axis=-1, keepdims=True).repeat(shape[-1], axis=-1)
        return np.clip(np.asarray(jax.image.resize(pixels, (len(pixels), *shape), "bilinear")), 0, 1)

    return np.concatenate([fitted(given[chunk]) for chunk in given.chunks()])


def _top_probability(logits: np.ndarray) -> np.ndarray:
    return scipy.special.softmax(logits, axis=1).max(axis=1)


class Leakage(NamedTuple):
    """How well two attacks guess whether an image was trained on. `privacy_leakage` explains the fields."""

    inputs: str
    member_accuracy: float
    other_accuracy: float
    from_correctness: float
    from_confidence: float
    p_value: float


def privacy_leakage(
    model: Model,
    members: tuple[Any, Any],
    others: tuple[Any, Any],
    *,
    norm: str = "Linf",
    eps: float | None = None,
    seed: int = 0,
) -> list[Leakage]:
    """Measures how well an attacker can tell whether the model was trained on an image (Song et al. 2019).

    `members` are images and labels that the model was trained on, and `others` ones that it wasn't. There is
    one result for the clean inputs, and one for those of ten-step PGD.

    `from_correctness` is the attacker's accuracy when it guesses from whether the model is right, and
    `from_confidence` when it uses the best threshold on the true class's probability. Members and others
    weigh equally, so 0.5 is chance. `p_value`, from a one-sided Kolmogorov-Smirnov test, is the probability
    of so good a threshold if members and others were alike.
    """
    threat = analysis_threat(norm, eps)
    network = Analysed(model, *others)
    trained = network.read(members[0], "members")
    labels = read_labels(members[1], len(trained)), network.labels
    check_label_range(labels[0], network.classes)
    clean, attacked = [], []
    for images, truth in zip((trained, network.images), labels, strict=True):
        clean.append(network.logits(images))
        batches = network.attack(images, truth, threat, "PGD-10", seed)
        attacked.append(np.concatenate([network.logits(points) for _, points in batches]))
    return [_infer("clean", clean, labels), _infer("adversarial", attacked, labels)]


def _infer(inputs: str, logits: list[np.ndarray], labels: tuple[np.ndarray, ...]) -> Leakage:
    member, other = (float(np.mean(z.argmax(axis=1) == y)) for z, y in zip(logits, labels, strict=True))
    # The best threshold's true less its false positive rate is the one-sided Kolmogorov-Smirnov statistic.
    test = scipy.stats.ks_2samp(*map(_log_odds, logits, labels), alternative="less", method="asymp")
    from_confidence = (1 + float(test.statistic)) / 2
    return Leakage(inputs, member, other, (1 + member - other) / 2, from_confidence, float(test.pvalue))


def _log_odds(logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns log(p / (1 − p)) for each row's class. It ranks rows as p does, with no ties near p = 1."""
    chosen = np.arange(logits.shape[1]) == classes[:, None]
    return logits[chosen] - scipy.special.logsumexp(np.where(chosen, -np.inf, logits), axis=1)
