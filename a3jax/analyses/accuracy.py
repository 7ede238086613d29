"""How accuracy varies: between classes, on shifted sets, and on images made against other models."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from a3jax.analyses.network import ATTACKS, Analysed, analysis_threat
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.images import Images
from a3jax.evaluation.evaluate import evaluate
from a3jax.evaluation.reports.report import Report
from a3jax.output.tables import grouped


class Fairness(NamedTuple):
    """Each array has an entry for every class that has an image."""

    classes: np.ndarray
    n: np.ndarray
    clean_accuracy: np.ndarray
    robust_accuracy: np.ndarray

    @property
    def clean_variation(self) -> float:
        return _variation(self.clean_accuracy)

    @property
    def robust_variation(self) -> float:
        return _variation(self.robust_accuracy)


def fairness(report: Report) -> Fairness:
    """Each class's clean and robust accuracy in a run, including any outside attacks merged into it.

    The result's `clean_variation` and `robust_variation` are their standard deviations over their means.
    """
    if report.partial:
        raise InputError("The run is partial, so it overstates robustness. Finish it first.")
    return by_class(report)


def by_class(report: Report) -> Fairness:
    classes, places, counts = np.unique(report.labels, return_inverse=True, return_counts=True)
    clean, robust = np.bincount(places, report.status != "misclassified"), np.bincount(places, report.robust)
    return Fairness(classes, counts, clean / counts, robust / counts)


def _variation(accuracies: np.ndarray) -> float:
    """The standard deviation over the mean, or NaN if nothing is correct."""
    return float(scipy.stats.variation(accuracies)) if accuracies.any() else np.nan


class SetAccuracy(NamedTuple):
    test_set: str
    n: int
    clean_accuracy: float
    robust_accuracy: float
    findings: str


class Trend(NamedTuple):
    """A line through the models: a figure on a shifted set against robust accuracy on the original."""

    test_set: str
    figure: str
    slope: float
    intercept: float
    correlation: float


def distribution_shift(model: Model, sets: Mapping[str, tuple[Any, Any]], **search: Any) -> list[SetAccuracy]:
    """Evaluates the model on each named pair of images and labels, the original first.

    `search` goes to `evaluate`: norm, eps, attack and so on.
    """
    if len(sets) < 2:
        raise InputError("Pass the original test set first, then at least one shifted set.")
    reports = ((name, evaluate(model, *data, **search)) for name, data in sets.items())
    return [
        SetAccuracy(name, r.n, r.clean_accuracy, r.robust_accuracy, " ".join(f.code for f in r.findings))
        for name, r in reports
    ]


def shift_trends(results: Sequence[Sequence[SetAccuracy]]) -> list[Trend]:
    """From several models' results. Empty unless three or more of them differ in robust accuracy."""
    original = [sets[0].robust_accuracy for sets in results]
    if len(set(original)) < 3:
        return []
    trends = []
    for name, shifted in grouped((s for sets in results for s in sets[1:]), lambda s: s.test_set).items():
        if len(shifted) == len(results):
            for figure in ("clean_accuracy", "robust_accuracy"):
                line = scipy.stats.linregress(original, [getattr(found, figure) for found in shifted])
                trends.append(Trend(name, figure, *map(float, (line.slope, line.intercept, line.rvalue))))
    return trends


def with_noise(images: Any, sigma: float, seed: int = 0) -> np.ndarray:
    """The images plus Gaussian noise, clipped to [0, 1]: a stand-in where no shifted set is at hand."""
    if not 0 <= sigma <= 1:
        raise InputError(f"The noise is a standard deviation for pixels in [0, 1], such as 0.1, not {sigma}.")
    clean = Images(images)[:]
    return np.clip(clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape, np.float32), 0, 1)


class Transfer(NamedTuple):
    attack: str
    source: str
    target: str
    # The target's, on all the images made against the source.
    accuracy: float
    # The images that both models classify correctly when clean, and the share of them that fool the target.
    eligible: int
    success_rate: float


def transferability(
    models: Mapping[str, Model],
    images: Any,
    labels: Any,
    *,
    norm: str = "Linf",
    eps: float | None = None,
    seed: int = 0,
) -> list[Transfer]:
    """Every source against every target, itself included, under FGSM and ten-step PGD.

    PGD takes steps of eps/4 on cross-entropy from a random start. A `success_rate` is among the clean
    images that both the source and the target classify correctly.
    """
    threat, given = analysis_threat(norm, eps), Images(images)
    networks = {name: Analysed(model, images, labels) for name, model in models.items()}

    def correct(batches: Iterable[tuple[Any, np.ndarray]]) -> dict[str, np.ndarray]:
        verdicts = [[network.correct(*batch) for network in networks.values()] for batch in batches]
        return dict(zip(networks, np.hstack(verdicts), strict=False))

    clean, results = correct((chunk, given[chunk]) for chunk in given.chunks()), []
    for attack, (source, network) in itertools.product(ATTACKS, networks.items()):
        made = network.attack(given, network.labels, threat, attack, seed)
        for target, held in correct(made).items():
            fooled = ~held[clean[source] & clean[target]]
            rate = float(fooled.mean()) if len(fooled) else np.nan
            results.append(Transfer(attack, source, target, float(held.mean()), len(fooled), rate))
    return results
