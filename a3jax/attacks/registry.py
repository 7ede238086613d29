"""Attacks by name."""

import difflib
import functools
import re
from collections.abc import Callable, Sequence

from a3jax.attacks import autoattack, baselines
from a3jax.attacks.a3 import A3, PaperA3
from a3jax.attacks.a3_plus import A3Plus
from a3jax.attacks.base import Attack
from a3jax.attacks.black_box import sparse_search
from a3jax.core.errors import InputError
from a3jax.kernels import Kernel

AttackChoice = str | Attack | Sequence[str | Attack]

_BUILDERS: tuple[Callable[[], Attack], ...] = (
    A3Plus,
    A3,
    PaperA3,
    autoattack.AutoAttack,
    functools.partial(autoattack.AutoAttack, "plus"),
    functools.partial(autoattack.AutoAttack, "rand"),
    autoattack.apgd,
    autoattack.apgd_ce,
    autoattack.apgd_dlr,
    autoattack.apgd_targeted,
    autoattack.fab,
    autoattack.fab_targeted,
    autoattack.square,
    sparse_search,
    baselines.fgsm,
    functools.partial(baselines.pgd_k, 20),
    baselines.ifgsm,
    baselines.pgd,
    baselines.odi,
    baselines.mt_pgd,
    baselines.adi_pgd,
    baselines.r_adi_pgd,
)
ATTACKS: dict[str, Attack] = {attack.name: attack for attack in (build() for build in _BUILDERS)}


def resolve(choice: AttackChoice) -> tuple[Attack, ...]:
    """The attacks meant by a name, an object, a list of either, or names with commas between."""
    if isinstance(choice, Attack):
        return (choice,)
    if isinstance(choice, str):
        return tuple(_named(name.strip()) for name in choice.split(","))
    if isinstance(choice, list | tuple) and choice:
        return tuple(attack for item in choice for attack in resolve(item))
    hint = ' Wrap a kernel, as in attacks.Restarts("mine", kernel).' * isinstance(choice, Kernel)
    raise InputError(
        f"attack must be a name, an a3jax.attacks.Attack or a list of them, and is {choice!r}.{hint}"
    )


def _named(name: str) -> Attack:
    if name.lower() in ATTACKS:
        return ATTACKS[name.lower()]
    if steps := re.fullmatch(r"pgd-([0-9]{1,6})", name.lower()):
        return baselines.pgd_k(int(steps[1]))
    nearest = difflib.get_close_matches(name.lower(), ATTACKS, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"The attack {name!r} is unknown.{hint} Choose from: {', '.join(ATTACKS)}.")
