"""What an attack is: a policy that reads the ledger and asks for rounds."""

import abc
from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np

from a3jax.core.errors import InputError
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Kernel
from a3jax.kernels.contract import check_kernel


class Attack(abc.ABC):
    """The base class of attacks. An attack decides which searches to run on which images, and when.

    Its fields go into the report as its settings, so make a subclass a frozen dataclass with a `name`.
    Only `rounds` is required. It must plan from the ledger alone, and the same way each time.
    """

    name: str
    # Raise it when the same settings search differently, so that an old result is not taken for a new one.
    revision: ClassVar[int] = 1

    @abc.abstractmethod
    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        """Yields rounds one by one. Each one's results are in the ledger before the next is asked for."""

    def parts(self, problem: Problem) -> tuple["Attack", ...]:
        """The attacks that the report lists for this one."""
        return (self,)

    def kernels(self, problem: Problem) -> Iterable[Kernel]:
        """The kernels that it expects to use. One that can't run is then refused before any work."""
        return ()

    def cost(self, problem: Problem, survivors: int) -> Passes | None:
        """About how many passes it takes in all if so many images withstand it, or None if it doesn't say."""
        return None

    @property
    def allows_bfloat16(self) -> bool:
        """Whether an accelerator may search in bfloat16. If not, it stops at TF32, as PyTorch does."""
        return False

    @property
    def minimises(self) -> bool:
        """Whether it seeks each image's nearest witness."""
        return False

    @property
    def draws(self) -> int:
        """The number of keys over which a randomised model's gradient is averaged. AutoAttack takes 20."""
        return 20


def check_round(round_: object, attack: str, ledger: Ledger) -> None:
    """Refuses what a user's attack yields, if the engine can't run it."""
    tries = round_.tries if isinstance(round_, Round) else None
    if not isinstance(tries, tuple | list) or set(map(type, tries)) - {Tries}:
        raise InputError(
            f"The attack {attack!r} must yield Round(name, restart, stage, (Tries(ids, kernels),))."
        )
    for group in tries:
        if not isinstance(group.kernels, tuple | list):
            raise InputError(f"The attack {attack!r} must give Tries a tuple of kernels, such as (Pgd(10),).")
        columns = ("ids", group.ids, len(ledger)), ("targets", group.targets, ledger.classes)
        for name, values, count in columns:
            if values is not None and not _are_indices(values, len(group.ids), count):
                raise InputError(
                    f"The attack {attack!r} must give the {name} of its tries as a NumPy array of integers "
                    f"from 0 to {count - 1}, one for each try. For a mask, use np.flatnonzero(mask)."
                )


def _are_indices(values: object, length: int, count: int) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or values.shape != (length,):
        return False
    return bool(np.all((values >= 0) & (values < count)))


def refuse_unfit(name: str, kernels: Iterable[Kernel], problem: Problem, gradient_error: str | None) -> None:
    """Refuses an attack if one of its kernels can't run on this problem."""
    for kernel in kernels:
        check_kernel(kernel, problem.threat, problem.classes, name)
        if any(kernel.passes(problem.classes)) and not problem.has_gradient(kernel.smooths):
            raise InputError(
                f"The attack {name!r} needs gradients, and reverse mode can't differentiate the "
                f"model ({gradient_error}). Use 'a3-plus' or 'square', or pass a surrogate model."
            )
