"""The result of a search for minimal distances."""

import dataclasses

import numpy as np

from a3jax.evaluation.reports.report import CurvePoint, Report

_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Distances(Report):
    """A report whose witnesses are the nearest that were found. Its `eps` only limits the search.

    Each distance is an upper bound on the true minimum, with a verified witness in `adversarial`.
    """

    kind = "distances"

    @property
    def distances(self) -> np.ndarray:
        """For each image: 0 if it is misclassified, infinite if nothing was found, and else the distance."""
        return self.witness_distance

    @property
    def median(self) -> float:
        """The median distance of the images that are classified correctly, or NaN if there are none."""
        return float(np.median(self.distances[self.distances > 0])) if self.clean_count else np.nan

    def accuracy_at(self, eps: float) -> float:
        """The robust accuracy at any radius."""
        return float(self.robust_at(eps).mean())

    @property
    def curve(self) -> list[CurvePoint]:
        """The whole curve: the robust accuracy at 0, and from each distance at which it drops."""
        ordered = np.sort(self.distances)
        radii = np.unique([0, *ordered[np.isfinite(ordered)]])
        counts = self.n - np.searchsorted(ordered, radii, side="right")
        return [
            CurvePoint(eps, n, n / self.n) for eps, n in zip(radii.tolist(), counts.tolist(), strict=True)
        ]

    @property
    def typical_points(self) -> list[CurvePoint]:
        """A few points of the curve, at round radii that span the distances that were found."""
        found = self.distances[self.distances > 0]
        radii = np.quantile(found, _SHARES, method="lower") if len(found) else np.zeros(0)
        rounded = dict.fromkeys(float(f"{radius:.3g}") for radius in radii if radius < np.inf)
        return list(map(self._point_at, rounded))
