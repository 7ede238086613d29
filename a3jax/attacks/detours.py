"""Tries that change one of the model's hard choices, such as which expert or exit an image takes.

An image's margin says nothing of how near a choice is to changing, so the odds can't lead to these tries.
Every route is scouted on every image, and those that came nearest get longer tries.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from a3jax.attacks import recipes
from a3jax.attacks.recipes import Recipe, Style
from a3jax.attacks.spending import Spending
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.nearest import NearestLedger
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels import Kernel
from a3jax.kernels.detour import Detour

NOTE = "The model makes hard choices, so some tries forced a choice and attacked it along with the margin."

_MOST_ROUTES = 24
_SCOUT_STEPS, _FEWEST_STEPS = 5, 2
# The later tries' steps, and how many images take them on each route: a share of the survivors, and at least.
_RETRIES = (20, 0.25, 16), (60, 0.05, 8)
_BUDGET_SHARE, _SCOUTING_SHARE = 0.7, 0.6  # of a budget that is left, and of that share
_SHRINK_SCOUT_STEPS, _SHRINK_RETRY_STEPS = 8, 30


def routes(problem: Problem) -> list[Detour]:
    """The likeliest first. Each site has its turn before any has a second."""
    sites = problem.choices.ranks if problem.draws == 1 else ()
    singles = [[Detour(site, site, rank) for rank in ranks] for site, ranks in enumerate(sites)]
    # To reach a late exit, an image must pass up all the earlier ones.
    chains = [Detour(0, site, 0) for site in range(1, len(sites))]
    ordered = [route for turn in itertools.zip_longest(*singles) for route in turn if route]
    return [*ordered[: len(sites)], *chains, *ordered[len(sites) :]][:_MOST_ROUTES]


def kernels(problem: Problem) -> tuple[Kernel, ...]:
    return tuple(routes(problem)[:1])


def rounds(ledger: Ledger, spending: Spending, style: Style, widening: float) -> Iterator[Round]:
    chosen, ids = routes(ledger.problem), ledger.survivors
    if not chosen or not len(ids):
        return
    allowed = _BUDGET_SHARE * spending.left if spending.has_budget else np.inf
    each = _SCOUTING_SHARE * allowed / len(ids)
    steps = int(np.clip(each / len(chosen), _FEWEST_STEPS, _SCOUT_STEPS))
    chosen = chosen[: int(min(each / steps, len(chosen)))]
    ledger.took_detours = len(chosen) >= len(ledger.problem.choices.ranks)
    nearest, start = np.full((len(chosen), len(ledger)), -np.inf), spending.spent

    def attempt(stage: str, images: list[np.ndarray], steps: int, noisy: bool) -> Iterator[Round]:
        recipe = Recipe(steps, "noise" if noisy else "clean", targeted=False)
        climb = recipes.kernels(ledger.problem, recipe, style, widening)
        tries = (Tries(ids, (route, *climb)) for route, ids in zip(chosen, images, strict=True))
        yield (round_ := dataclasses.replace(spending.round(stage, *tries, capped=False), note=NOTE))
        np.maximum.at(nearest, (round_.groups, round_.ids), ledger.try_margins)

    with _keeping_margins(ledger), spending.on_top():
        if chosen:
            yield from attempt("other routes", [ids] * len(chosen), steps, False)
        # The last kind of try is repeated for as long as it breaks images.
        for turn, (steps, share, least) in enumerate(
            itertools.chain(_RETRIES, itertools.repeat(_RETRIES[-1]))
        ):
            ids, left = ledger.survivors, allowed - (spending.spent - start)
            count = int(max(share * len(ids), least))
            order = np.argsort(-nearest[:, ids], axis=1, kind="stable")[:, :count]
            # A budget goes to the nearest misses of any route.
            misses = np.take_along_axis(nearest[:, ids], order, 1)
            affordable = (
                misses.ravel().argsort(stable=True)[::-1].argsort().reshape(misses.shape) + 1 <= left / steps
            )
            if not affordable.any():
                return
            images = [ids[places[paid]] for places, paid in zip(order, affordable, strict=True)]
            yield from attempt(f"other routes, again ({turn + 1})", images, steps, turn > 0)
            if turn and len(ledger.survivors) == len(ids):
                return


@contextlib.contextmanager
def _keeping_margins(ledger: Ledger) -> Iterator[None]:
    """The margins on a forced route are not the model's own, so the unbroken images don't keep them."""
    margins, gaps = ledger.best_margin.copy(), ledger.best_gaps.copy()
    yield
    unbroken = ledger.correct > 0
    ledger.best_margin[unbroken], ledger.best_gaps[unbroken] = margins[unbroken], gaps[unbroken]


def nearest_rounds(
    ledger: NearestLedger,
    attack: str,
    restarts: Iterator[int],
    steps: int,
    shrink: Callable[[int, int], Kernel],
) -> Iterator[Round]:
    """For minimal distances, in so many steps for each image. `shrink(steps, turn)` gives a kernel."""
    ids, scouting = ledger.survivors, min(_SHRINK_SCOUT_STEPS, steps)
    chosen = routes(ledger.problem)[: max(int(_SCOUTING_SHARE * steps / scouting), 1)]
    ledger.took_detours = len(chosen) >= len(ledger.problem.choices.ranks)
    distances, retries = np.zeros((2, len(chosen), len(ids)))
    with _keeping_margins(ledger):
        for number, route in enumerate(chosen):
            tries = Tries(ids, (route, shrink(scouting, 0)))
            yield Round(attack, next(restarts), f"route {number + 1}/{len(chosen)}", (tries,), note=NOTE)
            distances[number] = ledger.try_distances
        spare = steps - scouting * len(chosen)
        turns = min(max(spare // _SHRINK_RETRY_STEPS, 1), spare)
        for turn in range(turns):
            # A route that has been retried seems further away, so that a close second gets its turn.
            best = (np.minimum(distances, ledger.threat.eps) * (1 + 0.1 * retries)).argmin(axis=0)
            groups = [
                Tries(ids[best == n], (route, shrink(spare // turns, turn))) for n, route in enumerate(chosen)
            ]
            yield Round(attack, next(restarts), f"route retry {turn + 1}/{turns}", tuple(groups))
            order = np.argsort(best, kind="stable")
            np.minimum.at(distances, (best[order], order), ledger.try_distances)
            retries[best[order], order] += 1
