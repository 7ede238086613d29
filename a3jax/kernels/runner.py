"""The names that the engine still imports from here."""

from a3jax.kernels.batch import Position, Record, Running, narrow_type
from a3jax.kernels.batch import start_row as start

__all__ = ["Position", "Record", "Running", "narrow_type", "start"]
