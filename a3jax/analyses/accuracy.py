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
    """The clean and robust accuracy of each class. Classes with no image are left out of the arrays."""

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
    """Returns each class's clean and robust accuracy in a run, counting any merged outside attacks.

    The result has the arrays `classes`, `n`, `clean_accuracy` and `robust_accuracy`. Its `clean_variation`
    and `robust_variation` are the standard deviation of those accuracies divided by their mean.
    """
    if report.partial:
        raise InputError("The run is partial, so it overstates robustness. Finish it first.")
    return by_class(report)


def by_class(report: Report) -> Fairness:
    """Does the work of `fairness`, and also accepts a partial run."""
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
    """A line fitted across models: `figure` on a shifted set against robust accuracy on the original."""

    test_set: str
    figure: str
    slope: float
    intercept: float
    correlation: float


def distribution_shift(model: Model, sets: Mapping[str, tuple[Any, Any]], **search: Any) -> list[SetAccuracy]:
    """Evaluates the model on several test sets, and returns its clean and robust accuracy on each.

    `sets` maps each name to a pair of images and labels, with the original test set first. `search` holds
    arguments for `evaluate`, such as `norm`, `eps` and `attack`.
    """
    if len(sets) < 2:
        raise InputError("Pass the original test set first, then at least one shifted set.")
    reports = ((name, evaluate(model, *data, **search)) for name, data in sets.items())
    return [
        SetAccuracy(name, r.n, r.clean_accuracy, r.robust_accuracy, " ".join(f.code for f in r.findings))
        for name, r in reports
    ]


def shift_trends(results: Sequence[Sequence[SetAccuracy]]) -> list[Trend]:
    """Fits lines that predict accuracy on each shifted set from robust accuracy on the original set.

    `results` holds what `distribution_shift` returned for each model. Each shifted set gets a line for clean
    and one for robust accuracy, with its `slope`, `intercept` and `correlation`. There are no lines unless
    the models have at least three different robust accuracies on the original set.
    """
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
    """Adds Gaussian noise to the images and clips them to [0, 1], for when no real shifted set is at hand."""
    if not 0 <= sigma <= 1:
        raise InputError(f"The noise is a standard deviation for pixels in [0, 1], such as 0.1, not {sigma}.")
    clean = Images(images)[:]
    return np.clip(clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape, np.float32), 0, 1)


class Transfer(NamedTuple):
    """How one model, the target, fares on the images that an attack made against another, the source."""

    attack: str
    source: str
    target: str
    # The target's accuracy on all of those images.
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
    """Measures how often the adversarial images made against one model fool another.

    There is a result for each `attack`, `source` and `target`, and a model is also its own target. The
    attacks are FGSM, and ten steps of PGD of size eps/4 on cross-entropy from a random start. `success_rate`
    is the share of images that fool the target, among those that both models classify correctly when clean.
    """
    threat, given = analysis_threat(norm, eps), Images(images)
    networks = {name: Analysed(model, images, labels) for name, model in models.items()}

    def correct(batches: Iterable[tuple[Any, np.ndarray]]) -> dict[str, np.ndarray]:
        verdicts = [[network.correct(*batch) for network in networks.values()] for batch in batches]
        return dict(zip(networks, np.hstack(verdicts), strict=False))

    clean = correct((chunk, given[chunk]) for chunk in given.chunks())
    results = []
    for attack, (source, network) in itertools.product(ATTACKS, networks.items()):
        made = network.attack(given, network.labels, threat, attack, seed)
        for target, held in correct(made).items():
            fooled = ~held[clean[source] & clean[target]]
            rate = float(fooled.mean()) if len(fooled) else np.nan
            results.append(Transfer(attack, source, target, float(held.mean()), len(fooled), rate))
    return results
