"""Attacks as pure functions of one batch, for use inside `jit`, `vmap` and `shard_map`.

`inputs.py` reads the arguments, `tensors.py` deals with PyTorch, `setting.py` traces the model (`model.py`)
wherever the arrays are placed, and `search.py` runs the loops.
"""

from a3jax.pure.perturb import Perturbation, perturb
from a3jax.pure.pgd import pgd

__all__ = ["Perturbation", "perturb", "pgd"]
