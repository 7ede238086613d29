"""The figures behind a run's charts and tables."""

from typing import NamedTuple

import numpy as np

from a3jax.evaluation.reports.report import Report


class ClassScore(NamedTuple):
    name: str
    images: int
    clean: float
    robust: float


def accuracy_against_passes(report: Report) -> tuple[np.ndarray, np.ndarray]:
    """The passes per image, in both directions, at each break and at the end, and the accuracy after each."""
    total = max(report.forward_passes + report.backward_passes, 1)
    fell_at = (report.broken_at_forward + report.broken_at_backward)[report.status == "broken"]
    passes, fallen = np.unique(fell_at.clip(1, total), return_counts=True)
    standing = np.append(report.clean_count - np.cumsum(fallen), report.robust_count)
    return np.append(passes, total) / report.n, standing / report.n


def accuracy_against_eps(report: Report) -> tuple[np.ndarray, np.ndarray]:
    """The radii from 0, and the accuracy at each."""
    points = {0.0: report.clean_accuracy} | {point.eps: point.robust_accuracy for point in report.curve}
    return np.array(list(points)), np.array(list(points.values()))


def class_scores(report: Report, names: list[str]) -> list[ClassScore]:
    """For each class that has images."""
    counts = np.bincount(report.labels)
    clean = np.bincount(report.labels, report.status != "misclassified")
    robust = np.bincount(report.labels, report.robust)
    return [
        ClassScore(names[c], int(counts[c]), clean[c] / counts[c], robust[c] / counts[c])
        for c in np.flatnonzero(counts)
    ]
