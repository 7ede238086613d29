"""Tries that change one of the model's hard choices, such as which expert or exit an image takes.

A *route* is one way to force the choices, and a *site* is one place where the model makes one. An image's
margin says nothing of how near a choice is to changing, so the waves would never pick these tries. Instead
every image gets a short try on every route, and those that came nearest get longer ones.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from a3jax.attacks.a3_plus.spending import Spending
from a3jax.attacks.a3_plus.tries import TryKind, Tuning, kernels_of
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries
from a3jax.kernels.starts import Detour

NOTE = "The model makes hard choices, so some tries forced a choice and attacked it along with the margin."

_MOST_ROUTES = 24
_SCOUT_STEPS, _FEWEST_STEPS = 5, 2
# A retry's steps, and how many images take it on each route: a share of the survivors, and at least so many.
_FIRST_RETRY, _LATER_RETRY = (20, 0.25, 16), (60, 0.05, 8)
# Detours may take this share of the budget that is left, and the first, short tries this share of that.
_BUDGET_SHARE, SCOUTING_SHARE = 0.7, 0.6


def routes(problem: Problem) -> list[Detour]:
    """The routes that are worth trying, the likeliest first. Every site gets one before any gets a second."""
    sites = problem.choices.ranks if problem.draws == 1 else ()
    singles = [[Detour(site, site, rank) for rank in ranks] for site, ranks in enumerate(sites)]
    # To reach a late exit, an image must pass up all the earlier ones.
    chains = [Detour(0, site, 0) for site in range(1, len(sites))]
    ordered = [route for turn in itertools.zip_longest(*singles) for route in turn if route]
    return [*ordered[: len(sites)], *chains, *ordered[len(sites) :]][:_MOST_ROUTES]


def rounds(ledger: Ledger, spending: Spending, tuning: Tuning, widening: float) -> Iterator[Round]:
    chosen, ids, start = routes(ledger.problem), ledger.survivors, spending.spent
    if not chosen or not len(ids):
        return
    allowed = _BUDGET_SHARE * spending.left if spending.has_budget else np.inf
    each = SCOUTING_SHARE * allowed / len(ids)
    steps = int(np.clip(each / len(chosen), _FEWEST_STEPS, _SCOUT_STEPS))
    chosen = chosen[: int(min(each / steps, len(chosen)))]
    margins = np.full((len(chosen), len(ledger)), -np.inf)  # the best on each route

    def attempt(stage: str, images: list[np.ndarray], steps: int, noisy: bool) -> Iterator[Round]:
        kind = TryKind(steps, "noise" if noisy else "clean", targeted=False)
        climb = kernels_of(ledger.problem, kind, tuning, widening)
        tries = (Tries(ids, (route, *climb)) for route, ids in zip(chosen, images, strict=True))
        round_ = spending.round(stage, *tries, capped=False, note=NOTE)
        yield round_
        np.maximum.at(margins, (round_.groups, round_.ids), ledger.try_margins)

    with ledger.on_routes(len(chosen)):
        if chosen:
            yield from attempt("other routes", [ids] * len(chosen), steps, noisy=False)
        # The later kind of retry is repeated for as long as it breaks images.
        for turn in itertools.count():
            steps, share, least = _LATER_RETRY if turn else _FIRST_RETRY
            ids, left = ledger.survivors, allowed - (spending.spent - start)
            nearest = ids[np.argsort(-margins[:, ids], kind="stable")[:, : int(max(share * len(ids), least))]]
            # A budget goes to the nearest misses of any route.
            places = np.take_along_axis(margins, nearest, 1).ravel().argsort(stable=True)[::-1].argsort()
            affordable = places.reshape(nearest.shape) + 1 <= left / steps
            if not affordable.any():
                break
            images = [own[paid] for own, paid in zip(nearest, affordable, strict=True)]
            yield from attempt(f"other routes, again ({turn + 1})", images, steps, noisy=turn > 0)
            if turn and len(ledger.survivors) == len(ids):
                break
    if not spending.has_budget:
        spending.exempt += spending.spent - start
