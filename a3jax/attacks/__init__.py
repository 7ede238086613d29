"""The built-in attacks, and the parts from which to build your own.

Pass any attack as `attack=` to `evaluate`. `ATTACKS` maps the built-in names to attacks. In the functions
here, `steps` is the number of gradients in each restart, and `step_size` is a fixed step in the units of
eps. `loss` is "margin", "cross-entropy", "dlr", or a function `loss(logits, label)` of one image, to be
maximised. A try is one search of one image, and a survivor is an image that is still unbroken.
"""

from a3jax.attacks.a3 import A3, PaperA3
from a3jax.attacks.a3_plus import A3Plus
from a3jax.attacks.adi import Adi
from a3jax.attacks.base import Attack
from a3jax.attacks.baselines import (
    AutoAttack,
    adi_pgd,
    apgd,
    apgd_ce,
    apgd_dlr,
    apgd_targeted,
    fab,
    fab_targeted,
    fgsm,
    ifgsm,
    mt_pgd,
    odi,
    pgd,
    pgd_k,
    r_adi_pgd,
    sparse_search,
    square,
)
from a3jax.attacks.osd import Osd
from a3jax.attacks.registry import ATTACKS
from a3jax.attacks.restarts import Restarts
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries

__all__ = [
    "A3",
    "ATTACKS",
    "A3Plus",
    "Adi",
    "Attack",
    "AutoAttack",
    "Ledger",
    "Osd",
    "PaperA3",
    "Passes",
    "Problem",
    "Restarts",
    "Round",
    "Tries",
    "adi_pgd",
    "apgd",
    "apgd_ce",
    "apgd_dlr",
    "apgd_targeted",
    "fab",
    "fab_targeted",
    "fgsm",
    "ifgsm",
    "mt_pgd",
    "odi",
    "pgd",
    "pgd_k",
    "r_adi_pgd",
    "sparse_search",
    "square",
]
