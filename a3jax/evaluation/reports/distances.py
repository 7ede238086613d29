from a3jax.evaluation.reports.report import Distances  # noqa: F401
