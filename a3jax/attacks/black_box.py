"""The end of `a3-plus`: a probe without gradients, and a full search where that does better than they did."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from a3jax.attacks.osd import nearest_first, spread_sample
from a3jax.attacks.restarts import Restarts
from a3jax.attacks.spending import QUERIES_PER_GRADIENT, Spending
from a3jax.core.sparse import Sparse
from a3jax.core.threat import L2
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries, cost_of
from a3jax.kernels import HillClimb, Kernel, SparseSearch, Square
from a3jax.transforms.surrogates import RELU

# The probe fills an accelerator's small batch. With fewer images, each gets more queries, up to a limit.
_PROBE_IMAGES, _PROBE_QUERIES, _MOST_PROBE_QUERIES = 64, 75, 200
_PROBE_SHARE = 0.05  # of a budget's queries, at most
_PROBE_WINS = 0.125  # the share of the sample on which the probe must do better
_CLEARLY = 0.05  # better by this share of the margin that is left
_QUERIES, _TARGETED_QUERIES, _TARGETS = 5000, 1000, 3
_FIRST_GROUP = 64
_CLIMB_QUERIES = 1000


def sparse_search(queries: int = _QUERIES, restarts: int = 1) -> Restarts:
    """Random search without gradients, for L0 and patches."""
    return Restarts("sparse-search", SparseSearch(queries), (), restarts)


def rounds(ledger: Ledger, spending: Spending, trusted: bool) -> Iterator[Round]:
    """If the gradients, or their surrogates, are not `trusted`, all survivors get the full search."""
    if trusted and not (yield from _probe(ledger, spending)):
        return
    # Nearest first, in growing groups. If only the probe doubted gradients, a group with no break ends it.
    waiting, size = nearest_first(ledger), _FIRST_GROUP if trusted else len(ledger)
    while True:
        standing = len(ledger.survivors)
        yield from _search(ledger, spending, waiting[:size])
        waiting, size = waiting[size:], 2 * size
        if not len(waiting) or len(ledger.survivors) == standing:
            return


def kernels(problem: Problem, queries: int = _PROBE_QUERIES, target_rank: int = 0) -> tuple[Kernel, ...]:
    """Square Attack or a sparse search. A user's threat gets the latter, and then hill climbing."""
    if Square.suits(problem.threat):
        return (Square(queries, target_rank),)
    if isinstance(problem.threat, Sparse):
        return (SparseSearch(queries, target_rank),)
    half = max(queries // 2, 1)
    return SparseSearch(half, target_rank), HillClimb(half, target_rank)


def cost(problem: Problem, survivors: int, budget: float) -> Passes:
    """Its likely queries, when the whole attack has a budget of so many gradients."""
    queries = QUERIES_PER_GRADIENT * budget
    if problem.gradients_trusted or problem.surrogates - {RELU}:
        return Passes(math.prod(_probe_size(survivors, queries)))
    return Passes(int(min(survivors * _queries_per_image(problem), queries)))


def _probe_size(survivors: int, queries_left: float) -> tuple[int, int]:
    """Its images, and the queries for each."""
    queries = int(min(_PROBE_IMAGES * _PROBE_QUERIES, _PROBE_SHARE * queries_left))
    count = min(survivors, queries // _PROBE_QUERIES)
    return count, min(queries // count, _MOST_PROBE_QUERIES) if count else _PROBE_QUERIES


def _probe(ledger: Ledger, spending: Spending) -> Generator[Round, None, bool]:
    """Whether a short search beats the gradients' best margins on a sample."""
    count, queries = _probe_size(len(ledger.survivors), spending.queries_left)
    sample = np.sort(spread_sample(ledger, count))
    to_beat = (1 - _CLEARLY) * ledger.best_margin[sample]
    yield spending.round("black-box probe", Tries(sample, kernels(ledger.problem, queries)))
    # Under a tight budget a break may only mean too few gradients, and noise can fake a better margin.
    broke_one = spending.queries_left == math.inf and bool((ledger.correct[sample] == 0).any())
    wins = np.sum(ledger.try_margins > to_beat) if ledger.problem.draws == 1 else 0
    return broke_one or wins >= max(_PROBE_WINS * len(sample), 1)


def _search(ledger: Ledger, spending: Spending, ids: np.ndarray) -> Iterator[Round]:
    """A search on the margin, and then on each of the nearest classes, as the margin picks one early."""
    queries = max(len(ids), 1) * _queries_per_image(ledger.problem)
    thrift = min(spending.queries_left / queries, 1)
    on_margin = Tries(ids, _kernels(ledger.problem, False, thrift))
    yield spending.round("black-box search", on_margin, expected=Passes(int(thrift * queries)))
    nearest = np.argsort(-ledger.best_gaps[ids], axis=1, kind="stable").T[: _targets(ledger.problem)]
    targeted = _kernels(ledger.problem, True, thrift)
    yield spending.round("black-box search", *(Tries(ids, targeted, targets) for targets in nearest))


def _targets(problem: Problem) -> int:
    return min(_TARGETS, problem.rivals) if problem.rivals > 1 else 0


def _kernels(problem: Problem, targeted: bool, thrift: float = 1) -> tuple[Kernel, ...]:
    def cut(queries: int) -> int:
        return max(int(thrift * queries), 1)

    queries = cut(_TARGETED_QUERIES if targeted else _QUERIES)
    climb = (HillClimb(cut(_CLIMB_QUERIES), int(targeted)),) if isinstance(problem.threat, L2) else ()
    return *kernels(problem, queries, int(targeted)), *climb


def _queries_per_image(problem: Problem) -> int:
    on_margin, targeted = (
        cost_of(_kernels(problem, aims), problem.classes).forward for aims in (False, True)
    )
    return on_margin + _targets(problem) * targeted
