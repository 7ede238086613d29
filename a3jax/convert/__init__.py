"""Loads PyTorch weights into Flax NNX networks, without PyTorch."""

from a3jax.convert.checkpoint import read_checkpoint
from a3jax.convert.weights import load_weights

__all__ = ["load_weights", "read_checkpoint"]
