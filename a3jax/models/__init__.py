"""Networks in Flax NNX that take their weights from PyTorch checkpoints."""

from a3jax.models.architectures import ARCHITECTURES, FAMILIES, Architecture, find_architecture
from a3jax.models.loading import load_checkpoint

__all__ = ["ARCHITECTURES", "FAMILIES", "Architecture", "find_architecture", "load_checkpoint"]
