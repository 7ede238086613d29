"""The seven analyses of the RobustBench paper (Croce et al. 2021). `pictures` draws their results."""

from a3jax.analyses.accuracy import distribution_shift, fairness, shift_trends, transferability, with_noise
from a3jax.analyses.confidence import as_outliers, calibration, out_of_distribution, privacy_leakage
from a3jax.analyses.lipschitz import smoothness

__all__ = [
    "as_outliers",
    "calibration",
    "distribution_shift",
    "fairness",
    "out_of_distribution",
    "privacy_leakage",
    "shift_trends",
    "smoothness",
    "transferability",
    "with_noise",
]
