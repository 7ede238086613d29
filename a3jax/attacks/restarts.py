"""Attacks whose restarts are known beforehand. `Restarts` assembles one from a start, a search and OSD."""

import abc
import dataclasses
from typing import Any, NamedTuple, Self

from a3jax.attacks.adi import ALL_SIGNS, Adi, Signs
from a3jax.attacks.osd import Keep, Osd
from a3jax.attacks.state_machine import Lookup, Restart, StateMachine, Tally
from a3jax.core.errors import InputError, checked_count
from a3jax.core.losses import DLR_CLASSES, Loss, read_loss
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Problem
from a3jax.engine.rounds import cost_of
from a3jax.kernels import Kernel, Pgd, SmoothedPgd


class _Place(NamedTuple):
    restart: Any = 0
    signs: Any = 0


class FixedSchedule(StateMachine):
    """An attack whose restarts depend on nothing but the signs that ADI sees in the first."""

    @abc.abstractmethod
    def try_at(self, problem: Problem, restart: int, signs: Signs) -> tuple[Kernel | None, ...]:
        """The kernels of one restart. All restarts have the same types in the same places, or else None."""

    @abc.abstractmethod
    def keep(self, restart: int) -> Keep: ...

    def first(self, tally: Tally) -> _Place:
        return _Place()

    def restart_in(self, problem: Problem, state: _Place, tally: Tally) -> Restart:
        restart, signs = (self.restart_count(problem), state.restart), (len(ALL_SIGNS), state.signs)

        def kernel_at(place: int) -> Lookup:
            return Lookup(lambda r, s: self.try_at(problem, r, ALL_SIGNS[s])[place], restart, signs)

        places = range(len(self.try_at(problem, 0, Signs())))
        return Restart(tuple(map(kernel_at, places)), Lookup(self.keep, restart).made())

    def following(self, problem: Problem, state: _Place, tally: Tally) -> _Place:
        return _Place(state.restart + 1, state.signs + (state.restart == 0) * tally.signs)

    def kernels(self, problem: Problem) -> tuple[Kernel, ...]:
        return self._present(problem, self.restart_count(problem) - 1)

    def cost(self, problem: Problem, survivors: int) -> Passes:
        total = Passes()
        for restart in range(self.restart_count(problem)):
            each = cost_of(self._present(problem, restart), problem.classes)
            total = total.plus(each.times(self.keep(restart).out_of(survivors)))
        return total

    def _present(self, problem: Problem, restart: int) -> tuple[Kernel, ...]:
        return tuple(filter(None, self.try_at(problem, restart, Signs())))


@dataclasses.dataclass(frozen=True)
class Restarts(FixedSchedule):
    """Runs `base` again and again on the images that survive.

    Attributes:
        name: What the report calls it. It also picks the random draws.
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
        kernels = (self.base, *starts) if isinstance(starts, tuple | list) else (None,)
        if not all(isinstance(kernel, Kernel) for kernel in kernels):
            raise InputError(
                "Restarts takes a name, a kernel and a tuple of kernels to start with, as in "
                'Restarts("mine", Pgd(10), (UniformNoise(),)).'
            )
        checked_count(self.restarts, "The number of restarts")
        checked_count(self.targets, "The number of targets", least=0)
        if self.targets and not hasattr(self.base, "target_rank"):
            raise InputError(
                f"{type(self.base).__name__} can't aim at a target. Leave targets at 0, or give the kernel a "
                "field target_rank and pass that to task.aim."
            )

    def with_adi(self, steps: int = 7) -> Self:
        """This attack, started by ADI. ADI learns from the first restart, so it needs at least two."""
        return dataclasses.replace(self, name=f"{self.name}+adi", start=Adi(steps), first_from_clean=False)

    def with_osd(self, osd: Osd | None = None) -> Self:
        """This attack, with later restarts only for the images that are nearest to breaking."""
        return dataclasses.replace(self, name=f"{self.name}+osd", osd=osd or Osd())

    def restart_count(self, problem: Problem) -> int:
        if problem.targeted or not self.targets:  # with the user's target, every restart aims at that one
            return self.restarts
        cycles, rest = divmod(self.restarts, self.targets)
        return cycles * min(self.targets, problem.rivals) + min(rest, problem.rivals)

    def try_at(self, problem: Problem, restart: int, signs: Signs) -> tuple[Kernel | None, ...]:
        start: Any = self.start.kernels(restart, signs) if isinstance(self.start, Adi) else self.start
        base: Any = self.base
        if targets := min(self.targets, problem.rivals):
            base = dataclasses.replace(base, target_rank=1 + restart % targets)
        if self.first_from_clean and restart < max(targets, 1):
            start = (None,) * len(start)
        return *start, *base.phases(problem.threat)

    def keep(self, restart: int) -> Keep:
        return self.osd.at(restart) if self.osd else Keep()

    def note(self, problem: Problem) -> str | None:
        loss = read_loss(getattr(self.base, "loss", Loss.MARGIN))
        least_classes = DLR_CLASSES.get(loss, 0) if isinstance(loss, Loss) else 0
        if problem.rule.needs_margin or problem.classes >= least_classes:
            return None
        used = "margin loss" if loss == Loss.DLR else "targeted margin loss, f_t - f_y,"
        return f"DLR is undefined for {problem.classes} classes, so {self.name} used the {used} instead."

    @property
    def allows_bfloat16(self) -> bool:
        return isinstance(self.base, Pgd | SmoothedPgd)
