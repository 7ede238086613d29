"""Models × attacks × norms × radii, as one table that survives bad checkpoints and pre-emption."""

from a3jax.sweep.listing import COLUMNS, DONE, FAILED, PENDING, REPLACED, TABLE, Row, describe, explain
from a3jax.sweep.running import sweep

__all__ = ["COLUMNS", "DONE", "FAILED", "PENDING", "REPLACED", "TABLE", "Row", "describe", "explain", "sweep"]
