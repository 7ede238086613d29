"""What each ATen operator computes, in JAX. PyTorch decomposes most other operators into these."""

from a3jax.pytorch.rules import draws, elementwise, indexing, layers, reductions, resampling  # noqa: F401
