"""The passes that a run is likely still to take, from what its attacks declare."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from a3jax.attacks import Attack
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Problem
from a3jax.engine.rounds import Round, cost_of


class Place(NamedTuple):
    """Where a run stands among its attacks."""

    parts: Sequence[Attack]
    position: int
    round: Round
    # The run's passes when this attack began, and when this round did.
    part_began: Passes
    round_began: Passes


def cost(parts: Iterable[Attack], problem: Problem, survivors: int) -> Passes | None:
    """That of some attacks at one radius, or None if one of them doesn't declare it."""
    costs = [part.cost(problem, survivors) for part in parts]
    return None if None in costs else _total(filter(None, costs)).times(problem.draws)


def passes_left(place: Place, problem: Problem, survivors: int, done: Passes) -> Passes | None:
    parts, position, round_ = place[:3]
    later = [*parts[position + 1 :], *list(parts) * (problem.radii - problem.radii_done - 1)]
    whole, afterwards = cost([parts[position]], problem, survivors), cost(later, problem, survivors)
    if whole is None or afterwards is None:
        return None
    own, in_round = whole.minus(done.minus(place.part_began)), done.minus(place.round_began)
    if round_.expected_passes is not None:
        own = round_.expected_passes.times(problem.draws).minus(in_round)
    this_round = _total(
        cost_of(group.kernels, problem.classes).times(len(group.ids)) for group in round_.tries
    )
    return afterwards.plus(max(own, this_round.times(problem.draws).minus(in_round), Passes(), key=sum))


def _total(costs: Iterable[Passes]) -> Passes:
    return functools.reduce(Passes.plus, costs, Passes())
