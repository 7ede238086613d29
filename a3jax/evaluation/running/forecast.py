"""The passes that a run is likely still to take, from what its attacks declare."""

from collections.abc import Iterable, Sequence

from a3jax.attacks import Attack
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Problem
from a3jax.engine.rounds import Round, cost_of


def cost(parts: Iterable[Attack], problem: Problem, survivors: int) -> Passes | None:
    """The passes that these attacks take at one radius, or None if one of them doesn't declare its cost."""
    costs = [part.cost(problem, survivors) for part in parts]
    return None if None in costs else Passes.total(filter(None, costs)).times(problem.draws)


def passes_left(
    parts: Sequence[Attack],
    round_: Round,
    problem: Problem,
    survivors: int,
    in_part: Passes,
    in_round: Passes,
) -> Passes | None:
    """The passes that are left for the current attack, `parts[0]`, and those after it, or None if unknown.

    `in_part` and `in_round` are the passes taken so far by that attack, and in this round.
    """
    whole, afterwards = cost(parts[:1], problem, survivors), cost(parts[1:], problem, survivors)
    if whole is None or afterwards is None:
        return None
    own = whole.minus(in_part)
    if round_.expected_passes is not None:
        own = round_.expected_passes.times(problem.draws).minus(in_round)
    tries = Passes.total(cost_of(g.kernels, problem.classes).times(len(g.ids)) for g in round_.tries)
    return afterwards.plus(max(own, tries.times(problem.draws).minus(in_round), Passes(), key=sum))
