"""Attacks by name."""

import difflib
import re
from collections.abc import Sequence

from a3jax.attacks import baselines
from a3jax.attacks.a3 import A3, PaperA3
from a3jax.attacks.a3_plus import A3Plus
from a3jax.attacks.base import Attack
from a3jax.core.errors import InputError
from a3jax.kernels import Kernel

AttackChoice = str | Attack | Sequence[str | Attack]

_BUILT_IN = (
    A3Plus(),
    A3(),
    PaperA3(),
    baselines.AutoAttack(),
    baselines.AutoAttack("plus"),
    baselines.AutoAttack("rand"),
    baselines.apgd(),
    baselines.apgd_ce(),
    baselines.apgd_dlr(),
    baselines.apgd_targeted(),
    baselines.fab(),
    baselines.fab_targeted(),
    baselines.square(),
    baselines.sparse_search(),
    baselines.fgsm(),
    baselines.pgd_k(20),
    baselines.ifgsm(),
    baselines.pgd(),
    baselines.odi(),
    baselines.mt_pgd(),
    baselines.adi_pgd(),
    baselines.r_adi_pgd(),
)
ATTACKS: dict[str, Attack] = {attack.name: attack for attack in _BUILT_IN}


def resolve(choice: AttackChoice) -> tuple[Attack, ...]:
    """The attacks meant by a name, an object, a list of either, or names with commas between."""
    if isinstance(choice, Attack):
        return (choice,)
    if isinstance(choice, str):
        return tuple(_named(name.strip()) for name in choice.split(","))
    if isinstance(choice, list | tuple) and choice:
        return tuple(attack for item in choice for attack in resolve(item))
    message = f"attack must be a name, an a3jax.attacks.Attack or a list of them, and is {choice!r}."
    if isinstance(choice, Kernel):
        message += ' Wrap a kernel, as in attacks.Restarts("mine", kernel).'
    raise InputError(message)


def _named(name: str) -> Attack:
    if name.lower() in ATTACKS:
        return ATTACKS[name.lower()]
    if steps := re.fullmatch(r"pgd-([0-9]{1,6})", name.lower()):
        return baselines.pgd_k(int(steps[1]))
    nearest = difflib.get_close_matches(name.lower(), ATTACKS, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InputError(f"The attack {name!r} is unknown.{hint} Choose from: {', '.join(ATTACKS)}.")
