"""Fairness: how evenly accuracy is spread over the classes."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.report import Report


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
    classes, places, counts = np.unique(report.labels, return_inverse=True, return_counts=True)
    clean, robust = (
        np.bincount(places, x) / counts for x in (report.status != "misclassified", report.robust)
    )
    return Fairness(classes, counts, clean, robust)


def _variation(accuracies: np.ndarray) -> float:
    """The standard deviation over the mean, or NaN if nothing is correct."""
    return float(stats.variation(accuracies)) if accuracies.any() else np.nan
