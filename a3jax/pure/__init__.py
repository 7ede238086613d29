"""Attacks as pure functions of one batch, for use inside `jit`, `vmap` and `shard_map`.

`inputs.py` reads the arguments, and `dispatch.py` decides whether the model runs in JAX or in PyTorch. Then
`assembly.py` traces the model (`model.py`) and builds the search, whose loops are in `search.py`.
"""

from a3jax.pure.perturb import Perturbation, perturb
from a3jax.pure.pgd import pgd

__all__ = ["Perturbation", "perturb", "pgd"]
