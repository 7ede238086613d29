"""The attacks that the A3 paper compares with. All use the cosine step, and all but MT-PGD the margin."""

from a3jax.attacks.adi import Adi
from a3jax.attacks.restarts import Restarts
from a3jax.kernels import Odi, Pgd, UniformNoise


def ifgsm(steps: int = 100, restarts: int = 1) -> Restarts:
    """PGD from the clean image. Restarts differ only once ADI is added."""
    return Restarts("i-fgsm", Pgd(steps), (), restarts)


def pgd(steps: int = 25, restarts: int = 4) -> Restarts:
    return Restarts("pgd", Pgd(steps), (UniformNoise(),), restarts)


def odi(steps: int = 25, restarts: int = 4, odi_steps: int = 2) -> Restarts:
    return Restarts("odi", Pgd(steps), (UniformNoise(), Odi(odi_steps)), restarts)


def mt_pgd(steps: int = 100, restarts: int = 5, targets: int = 3) -> Restarts:
    """PGD on the gap to one class, taking the likeliest wrong classes in turn."""
    return Restarts("mt-pgd", Pgd(steps), (UniformNoise(),), restarts, targets)


def adi_pgd(steps: int = 30, restarts: int = 5, odi_steps: int = 10) -> Restarts:
    return Restarts("adi", Pgd(steps), Adi(odi_steps), restarts)


def r_adi_pgd(steps: int = 30, restarts: int = 5, odi_steps: int = 10) -> Restarts:
    """ADI with its direction reversed: an ablation, not an evaluation."""
    return Restarts("r-adi", Pgd(steps), Adi(odi_steps, reverse=True), restarts)
