"""The published attacks that are restarts of one kernel: the usual baselines, and AutoAttack."""

import dataclasses
from collections.abc import Iterator

from a3jax.attacks.adi import Adi
from a3jax.attacks.base import Attack
from a3jax.attacks.restarts import Restarts
from a3jax.core.errors import InputError, checked_count
from a3jax.core.losses import Loss, LossChoice, read_loss
from a3jax.core.threat import L1
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round
from a3jax.kernels import Apgd, Fab, Odi, Pgd, SparseSearch, SphereNoise, Square, UniformNoise


def fgsm(loss: LossChoice = "cross-entropy") -> Restarts:
    """One step of size eps from the clean image (Goodfellow et al. 2015)."""
    return Restarts("fgsm", Pgd(1, loss=read_loss(loss), relative_step=1.0))


def pgd_k(steps: int, step_size: float | None = None, restarts: int = 1) -> Restarts:
    """PGD-k as papers cite it (Madry et al. 2018): cross-entropy, a random start and a fixed step.

    The step is a quarter of eps by default, as in 2/255 at 8/255. With fewer than ten steps it is
    2.5 eps / steps, so that they can still cross the ball.
    """
    share = max(0.25, 2.5 / checked_count(steps, "The number of PGD steps")) if step_size is None else None
    kernel = Pgd(steps, loss=Loss.CROSS_ENTROPY, step_size=step_size, relative_step=share)
    return Restarts(f"pgd-{steps}", kernel, (UniformNoise(),), restarts)


def ifgsm(
    steps: int = 100, restarts: int = 1, *, loss: LossChoice = "margin", step_size: float | None = None
) -> Restarts:
    """PGD from the clean image. Restarts differ only once ADI is added."""
    return Restarts("i-fgsm", Pgd(steps, loss=read_loss(loss), step_size=step_size), (), restarts)


def pgd(
    steps: int = 25,
    restarts: int = 4,
    *,
    loss: LossChoice = "margin",
    step_size: float | None = None,
    random_start: bool = True,
) -> Restarts:
    """PGD on any loss. Without a `step_size`, the step falls from eps along a cosine."""
    kernel = Pgd(steps, loss=read_loss(loss), step_size=step_size)
    return Restarts("pgd", kernel, (UniformNoise(),) if random_start else (), restarts)


def odi(
    steps: int = 25,
    restarts: int = 4,
    odi_steps: int = 2,
    *,
    loss: LossChoice = "margin",
    step_size: float | None = None,
) -> Restarts:
    """PGD after a few steps along a random direction in the space of logits (Tashiro et al. 2020)."""
    kernel = Pgd(steps, loss=read_loss(loss), step_size=step_size)
    return Restarts("odi", kernel, (UniformNoise(), Odi(odi_steps)), restarts)


def mt_pgd(steps: int = 100, restarts: int = 5, targets: int = 3) -> Restarts:
    """PGD on the gap to one class, taking the likeliest wrong classes in turn."""
    return Restarts("mt-pgd", Pgd(steps), (UniformNoise(),), restarts, targets)


def adi_pgd(
    steps: int = 30,
    restarts: int = 5,
    odi_steps: int = 10,
    *,
    loss: LossChoice = "margin",
    step_size: float | None = None,
) -> Restarts:
    """As `odi`, with directions that lean the way that worked in the first restart."""
    return Restarts("adi", Pgd(steps, loss=read_loss(loss), step_size=step_size), Adi(odi_steps), restarts)


def r_adi_pgd(steps: int = 30, restarts: int = 5, odi_steps: int = 10) -> Restarts:
    """ADI with its direction reversed: an ablation, not an evaluation."""
    return Restarts("r-adi", Pgd(steps), Adi(odi_steps, reverse=True), restarts)


def apgd(steps: int = 100, restarts: int = 1, *, loss: LossChoice = "margin") -> Restarts:
    """Auto-PGD on any loss."""
    return Restarts("apgd", Apgd(steps, read_loss(loss)), (SphereNoise(),), restarts)


def apgd_ce(steps: int = 100, restarts: int = 1) -> Restarts:
    """Auto-PGD on cross-entropy."""
    return Restarts("apgd-ce", Apgd(steps, Loss.CROSS_ENTROPY), (SphereNoise(),), restarts)


def apgd_dlr(steps: int = 100, restarts: int = 1) -> Restarts:
    """Auto-PGD on the difference of logits ratio (DLR)."""
    return Restarts("apgd-dlr", Apgd(steps, Loss.DLR), (SphereNoise(),), restarts)


def apgd_targeted(steps: int = 100, targets: int = 9) -> Restarts:
    """Auto-PGD on targeted DLR, once for each of the likeliest wrong classes."""
    return Restarts("apgd-t", Apgd(steps, Loss.TARGETED_DLR), (SphereNoise(),), targets, targets)


def fab(steps: int = 100, restarts: int = 1) -> Restarts:
    """Untargeted FAB. Each step takes a gradient for every wrong class."""
    return Restarts("fab", Fab(steps), (SphereNoise(0.5),), restarts, first_from_clean=True)


def fab_targeted(steps: int = 100, targets: int = 9) -> Restarts:
    """FAB, once for each of the likeliest wrong classes."""
    return Restarts("fab-t", Fab(steps), (SphereNoise(0.5),), targets, targets, first_from_clean=True)


def square(queries: int = 5000, restarts: int = 1) -> Restarts:
    """Square Attack, which takes no gradients."""
    return Restarts("square", Square(queries), (), restarts)


def sparse_search(queries: int = 5000, restarts: int = 1) -> Restarts:
    """Random search without gradients, for L0 and patches."""
    return Restarts("sparse-search", SparseSearch(queries), (), restarts)


@dataclasses.dataclass(frozen=True)
class AutoAttack(Attack):
    """AutoAttack (Croce and Hein, ICML 2020). Each attack gets the images that those before it left unbroken.

    Attributes:
        version: "standard" is APGD-CE, APGD-T, FAB-T and Square. Under L1, the first has five restarts and
            the second five targets. "plus" is five restarts each of APGD-CE, APGD-DLR and FAB, and then
            Square, APGD-T and FAB-T. "rand" is APGD-CE and APGD-DLR, for randomised models.
    """

    version: str = "standard"

    def __post_init__(self) -> None:
        if self.version not in ("standard", "plus", "rand"):
            raise InputError(f"AutoAttack's versions are standard, plus and rand, not {self.version!r}.")

    @property
    def name(self) -> str:  # type: ignore[override]
        return "autoattack" if self.version == "standard" else f"autoattack-{self.version}"

    def parts(self, problem: Problem) -> tuple[Attack, ...]:
        if self.version == "rand":
            return apgd_ce(), apgd_dlr()
        if self.version == "plus":
            untargeted = apgd_ce(restarts=5), apgd_dlr(restarts=5), fab(restarts=5), square()
            return *untargeted, apgd_targeted(), fab_targeted()
        if isinstance(problem.threat, L1):
            return apgd_ce(restarts=5), apgd_targeted(targets=5), fab_targeted(), square()
        return apgd_ce(), apgd_targeted(), fab_targeted(), square()

    def rounds(self, ledger: Ledger) -> Iterator[Round]:
        for part in self.parts(ledger.problem):
            yield from part.rounds(ledger)
