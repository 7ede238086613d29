"""The kinds of try that `a3-plus` chooses from, and the kernels that carry them out."""

import dataclasses
from typing import Literal, NamedTuple

from a3jax.attacks import adi
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Norm, Threat
from a3jax.engine.ledger import Problem
from a3jax.kernels import Bias, Kernel, Odi, SmoothedPgd, SparsePgd, UniformNoise


class Recipe(NamedTuple):
    """A kind of try. One from the clean image is only ever a pair's first, since it would repeat itself."""

    steps: int
    start: Literal["clean", "noise", "odi"]
    targeted: bool = True
    precise: bool = False  # whether it is for margins too thin for bfloat16
    # The least chance of an untargeted try on the nearest miss, and the places in the ranking that halve it.
    # The nearest misses are often the luckiest so far, so their gains understate those of far images.
    luck: tuple[float, int] = 0.0, 1


class Style(NamedTuple):
    """The settings that compete within a recipe."""

    smoothing: float  # the surrogate gradient's width for ReLUs
    first_step: float = 1.0  # as a share of eps
    sparse: bool = False  # whether it uses `SparsePgd` in place of `SmoothedPgd`


TARGETED = Recipe(6, "clean"), Recipe(20, "noise"), Recipe(20, "odi")
UNTARGETED = Recipe(20, "odi", False, luck=(0.04, 10)), Recipe(10, "odi", False, luck=(0.008, 150))
ENDGAME = Recipe(80, "noise", precise=True)

# The first of each serves until there are results. A width of 0 is the true gradient.
WIDENINGS = 0.4, 1.5, 0.0
_STYLES = Style(0.4), Style(1.5), Style(0.1), Style(0.0)
_ENDGAME_STYLES = Style(0.0, first_step=2.0), Style(1.0), Style(0.3, first_step=2.0), Style(2.0)
# Large changes to a few pixels reach much further into a ReLU's range.
SPARSE_SMOOTHINGS = 1.5, 0.4, 3.0, 0.1

_ODI_SHARE = 0.2  # of the steps
_SPARSE_NOISE = {"clean": 0.0, "noise": 0.25, "odi": 0.5}
# A retry's inertia carries it over small bumps. The endgame's tries end on all but the true gradient.
_INERTIA, _ENDGAME_INERTIA, _ENDGAME_LAST_SMOOTHING = 0.3, 0.4, 0.002
_RANDOMISED_MOMENTUM = 0.8  # which averages out the noise


def styles(threat: Threat, smooths: bool, precise: bool) -> list[Style]:
    """A user's threat may be of either kind, so both searches compete under it."""
    chosen = list(_ENDGAME_STYLES if precise else _STYLES)
    if not isinstance(threat, Norm):
        sparse = [Style(width, sparse=True) for width in SPARSE_SMOOTHINGS]
        chosen = sparse if isinstance(threat, Sparse) else [*sparse[:2], *chosen]
    return chosen if smooths else list(dict.fromkeys(style._replace(smoothing=0.0) for style in chosen))


def kernels(problem: Problem, recipe: Recipe, style: Style, widening: float = 0.0) -> tuple[Kernel, ...]:
    """The kernels of one try. `widening` is the width for operations that can hide a gradient."""
    rank, steps = int(recipe.targeted), recipe.steps
    if style.sparse:
        return (SparsePgd(steps, rank, style.smoothing, widening, _SPARSE_NOISE[recipe.start]),)
    start: list[Kernel] = [] if recipe.start == "clean" else [UniformNoise()]
    if recipe.start == "odi" and problem.differentiable and Odi.suits(problem.threat):
        # It leans towards a target as ADI does.
        odi_steps = round(_ODI_SHARE * steps)
        start.append(Odi(odi_steps, adi.Signs().bias(rank=1) if recipe.targeted else Bias()))
        steps -= odi_steps
    momentum = _RANDOMISED_MOMENTUM if problem.draws > 1 else 0.0
    search = SmoothedPgd(steps, rank, style.smoothing, widening, momentum, first_step=style.first_step)
    if recipe.precise:
        search = dataclasses.replace(search, inertia=_ENDGAME_INERTIA, last_smoothing=_ENDGAME_LAST_SMOOTHING)
    elif start:
        search = dataclasses.replace(search, inertia=_INERTIA)
    return *start, search


def every_kernel(problem: Problem) -> list[Kernel]:
    """One of each type that the recipes may use."""
    recipe = TARGETED[0] if problem.draws > 1 else UNTARGETED[0]
    tries = (
        kernels(problem, recipe, style) for style in styles(problem.threat, smooths=False, precise=False)
    )
    return [kernel for each in tries for kernel in reversed(each)]
