"""Kernels, each of which is an algorithm that searches for one image's adversarial example.

A kernel has pure `init` and `step` functions that propose points and never call the model.
`attacks.Restarts` turns one into an attack. Where a kernel has a `target_rank`, 0 leaves it untargeted,
1 aims it at the likeliest wrong class, 2 at the next, and so on.
"""

from a3jax.core.losses import Loss
from a3jax.core.pytrees import traced_fields
from a3jax.kernels.apgd import Apgd
from a3jax.kernels.base import Kernel, Query, Reply, Task
from a3jax.kernels.fab import Fab
from a3jax.kernels.pgd import Pgd
from a3jax.kernels.random_search import HillClimb, SparseSearch
from a3jax.kernels.smoothed_pgd import SmoothedPgd
from a3jax.kernels.sparse_pgd import SparsePgd
from a3jax.kernels.square import Square
from a3jax.kernels.starts import Bias, Odi, RandomCorner, SphereNoise, UniformNoise

__all__ = [
    "Apgd",
    "Bias",
    "Fab",
    "HillClimb",
    "Kernel",
    "Loss",
    "Odi",
    "Pgd",
    "Query",
    "RandomCorner",
    "Reply",
    "SmoothedPgd",
    "SparsePgd",
    "SparseSearch",
    "SphereNoise",
    "Square",
    "Task",
    "UniformNoise",
    "traced_fields",
]
