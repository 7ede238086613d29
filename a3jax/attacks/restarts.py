"""An attack assembled from a start, a base search and, optionally, OSD."""

import dataclasses
import functools
from typing import Any, Self

from a3jax.attacks.adi import Adi, Signs
from a3jax.attacks.fixed import FixedSchedule
from a3jax.attacks.osd import Keep, Osd
from a3jax.core.errors import InputError
from a3jax.core.losses import DLR_CLASSES, Loss, read_loss
from a3jax.engine.ledger import Problem
from a3jax.kernels import Kernel, Pgd, SmoothedPgd
from a3jax.kernels.base import checked_count


@dataclasses.dataclass(frozen=True)
class Restarts(FixedSchedule):
    """Runs `base` again and again on the images that survive.

    Attributes:
        name: For the report. It also picks the random draws.
        base: The kernel that searches.
        start: The kernels that make each starting point, or ADI. With none, it is the clean image.
        targets: If not 0, restart r aims at the wrong class of rank 1 + r mod `targets`. A model with
            fewer wrong classes gets fewer restarts in proportion.
        first_from_clean: Whether the first restart of each target leaves `start` out.
        osd: Which survivors each restart gets. With None, all of them.
    """

    name: str
    base: Kernel
    start: tuple[Kernel, ...] | Adi = ()
    restarts: int = 1
    targets: int = 0
    first_from_clean: bool = False
    osd: Osd | None = None

    def __post_init__(self) -> None:
        starts = () if isinstance(self.start, Adi) else self.start
        if not isinstance(starts, tuple | list) or not all(
            isinstance(k, Kernel) for k in (self.base, *starts)
        ):
            raise InputError(
                "Restarts takes a name, a kernel and a tuple of kernels to start with, as in "
                'Restarts("mine", Pgd(10), (UniformNoise(),)).'
            )
        checked_count(self.restarts, "The number of restarts")
        checked_count(self.targets, "The number of targets", least=0)
        if self.targets and not hasattr(self.base, "target_rank"):
            raise InputError(f"{type(self.base).__name__} can't aim at a target. Leave targets at 0.")

    def with_adi(self, steps: int = 7) -> Self:
        """This attack, started by ADI. ADI learns from the first restart, so it needs at least two."""
        return dataclasses.replace(self, name=f"{self.name}+adi", start=Adi(steps), first_from_clean=False)

    def with_osd(self, osd: Osd | None = None) -> Self:
        """This attack, with later restarts only for the images that are nearest to breaking."""
        return dataclasses.replace(self, name=f"{self.name}+osd", osd=osd or Osd())

    def restart_count(self, problem: Problem) -> int:
        return len(self._ranks(problem))

    def try_at(self, problem: Problem, restart: int, signs: Signs) -> tuple[Kernel | None, ...]:
        ranks = self._ranks(problem)
        start: Any = self.start.kernels(restart, signs) if isinstance(self.start, Adi) else self.start
        if self.first_from_clean and ranks[restart] not in ranks[:restart]:
            start = (None,) * len(start)
        aim: Any = {"target_rank": ranks[restart]}
        base: Any = dataclasses.replace(self.base, **aim) if ranks[restart] else self.base  # type: ignore[type-var]
        return *start, *base.phases(problem.threat)

    def keep(self, restart: int) -> Keep:
        return self.osd.at(restart) if self.osd else Keep()

    def note(self, problem: Problem) -> str | None:
        loss = read_loss(getattr(self.base, "loss", Loss.MARGIN))
        if problem.rule.needs_margin:
            return None
        if not isinstance(loss, Loss) or problem.classes >= DLR_CLASSES.get(loss, 0):
            return None
        used = "margin loss" if loss == Loss.DLR else "targeted margin loss, f_t - f_y,"
        return f"DLR is undefined for {problem.classes} classes, so {self.name} used the {used} instead."

    @property
    def allows_bfloat16(self) -> bool:
        return isinstance(self.base, Pgd | SmoothedPgd)

    def _ranks(self, problem: Problem) -> tuple[int, ...]:
        return _ranks(self.restarts, self.targets, problem.rivals, problem.targeted)


@functools.lru_cache(maxsize=64)  # the progress line asks for every restart's, several times a second
def _ranks(restarts: int, targets: int, rivals: int, targeted: bool) -> tuple[int, ...]:
    """The rank of each restart's target, or 0 for none."""
    ranks = [1 + r % targets if targets else 0 for r in range(restarts)]
    if targeted:  # every restart aims at the user's target, from a start of its own
        return tuple(min(rank, 1) for rank in ranks)
    return tuple(rank for rank in ranks if rank <= rivals)
