"""The end of `a3-plus`. Two other searches each probe a sample, and go on to all survivors if they do better.

An L2 or L1 perturbation can gather on a few pixels and carry them past a threshold that no gradient inside
the ball points to, so FAB comes at the ball from outside. A random search needs no gradients at all.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np

from a3jax.attacks.a3_plus.spending import QUERIES_PER_GRADIENT, Spending
from a3jax.attacks.osd import nearest_classes_first, nearest_first, spread_sample
from a3jax.core.sparse import Sparse
from a3jax.core.threat import L1, L2
from a3jax.engine.cost import Passes
from a3jax.engine.ledger import Ledger, Problem
from a3jax.engine.rounds import Round, Tries, cost_of
from a3jax.kernels import Fab, HillClimb, Kernel, SparseSearch, Square
from a3jax.transforms.gradients.surrogates import RELU

_FAB_IMAGES, _FAB_STEPS, _FAB_TARGETS = 32, 100, 9
_CHEAP = 0.05  # a round of FAB is cheap if it takes at most this share of the gradients spent so far
# The probe fills an accelerator's small batch. With fewer images, each gets more queries, up to a limit.
_PROBE_IMAGES, _PROBE_QUERIES, _MOST_PROBE_QUERIES = 64, 75, 200
_PROBE_SHARE = 0.05  # the most that the probe takes of a budget's queries
_PROBE_WINS = 0.125  # the share of the sample on which the probe must do better
_CLEARLY = 0.05  # to do better, it must close this share of the gap that the gradients left
_QUERIES, _TARGETED_QUERIES, _CLIMB_QUERIES, _TARGETS = 5000, 1000, 1000, 3
_FIRST_GROUP = 64


def fab_kernels(problem: Problem) -> tuple[Kernel, ...]:
    suits = isinstance(problem.threat, L2 | L1) and problem.differentiable and problem.draws == 1
    return (Fab(_FAB_STEPS, 1),) if suits else ()


def fab_rounds(ledger: Ledger, spending: Spending) -> Iterator[Round]:
    """Runs FAB on a sample. If that breaks any image, all survivors get FAB, target by target.

    It stops after two targets that break nothing, unless a further one would cost next to nothing.
    """
    if not (kernels := fab_kernels(ledger.problem)):
        return
    standing = [len(ledger.survivors)]
    yield spending.round("boundary probe", Tries(spread_sample(ledger, _FAB_IMAGES), kernels), capped=False)
    if len(ledger.survivors) == standing[0]:
        return
    for rank in range(1, min(_FAB_TARGETS, ledger.problem.rivals) + 1):
        ids = ledger.survivors
        standing.append(len(ids))
        if len(ids) == max(standing[-3:]) and len(ids) * _FAB_STEPS > _CHEAP * spending.spent:
            return
        yield spending.round("boundary search", Tries(ids, (Fab(_FAB_STEPS, rank),)), capped=False)


def black_box_kernels(problem: Problem, queries: int = _PROBE_QUERIES, rank: int = 0) -> tuple[Kernel, ...]:
    """Square Attack or a sparse search. A user's threat gets the latter, and then hill climbing."""
    if Square.suits(problem.threat):
        return (Square(queries, rank),)
    if isinstance(problem.threat, Sparse):
        return (SparseSearch(queries, rank),)
    half = max(queries // 2, 1)
    return SparseSearch(half, rank), HillClimb(half, rank)


def black_box_cost(problem: Problem, survivors: int, budget: float) -> Passes:
    """The likely queries, when the whole attack has a budget of so many gradients."""
    queries = QUERIES_PER_GRADIENT * budget
    if problem.gradients_trusted or problem.surrogates - {RELU}:
        return Passes(math.prod(_probe_size(survivors, queries)))
    return Passes(int(min(survivors * _queries_per_image(problem), queries)))


def black_box_rounds(ledger: Ledger, spending: Spending, trusted: bool) -> Iterator[Round]:
    """Runs a full black-box search, if the gradients aren't `trusted` or a probe beats them."""
    if trusted and not (yield from _probe(ledger, spending)):
        return
    # Nearest first, in growing groups. If only the probe doubted gradients, a group with no break ends it.
    waiting = nearest_first(ledger)
    size = _FIRST_GROUP if trusted else len(ledger)
    while True:
        standing = len(ledger.survivors)
        yield from _search(ledger, spending, waiting[:size])
        waiting, size = waiting[size:], 2 * size
        if not len(waiting) or len(ledger.survivors) == standing:
            return


def _probe_size(survivors: int, queries_left: float) -> tuple[int, int]:
    """How many images the probe takes, and how many queries each gets."""
    queries = int(min(_PROBE_IMAGES * _PROBE_QUERIES, _PROBE_SHARE * queries_left))
    count = min(survivors, queries // _PROBE_QUERIES)
    return count, (min(queries // count, _MOST_PROBE_QUERIES) if count else _PROBE_QUERIES)


def _probe(ledger: Ledger, spending: Spending) -> Generator[Round, None, bool]:
    """Yields a short search on a sample, and returns whether it beat the gradients' best margins."""
    count, queries = _probe_size(len(ledger.survivors), spending.queries_left)
    sample = np.sort(spread_sample(ledger, count))
    to_beat = (1 - _CLEARLY) * ledger.best_margin[sample]
    yield spending.round("black-box probe", Tries(sample, black_box_kernels(ledger.problem, queries)))
    # Under a tight budget a break may only mean too few gradients, and noise can fake a better margin.
    broke_one = not spending.has_budget and bool((ledger.correct[sample] == 0).any())
    wins = np.sum(ledger.try_margins > to_beat) if ledger.problem.draws == 1 else 0
    return broke_one or wins >= max(_PROBE_WINS * len(sample), 1)


def _search(ledger: Ledger, spending: Spending, ids: np.ndarray) -> Iterator[Round]:
    """A search on the margin, and then on each of the nearest classes, as the margin picks one early."""
    problem = ledger.problem
    queries = max(len(ids), 1) * _queries_per_image(problem)
    share = min(spending.queries_left / queries, 1)
    on_margin = Tries(ids, _full_search(problem, 0, share))
    yield spending.round("black-box search", on_margin, expected_passes=Passes(int(share * queries)))
    nearest = nearest_classes_first(ledger, ids).T[: _targets(problem)]
    targeted = (Tries(ids, _full_search(problem, 1, share), targets) for targets in nearest)
    yield spending.round("black-box search", *targeted)


def _full_search(problem: Problem, rank: int, share: float = 1) -> tuple[Kernel, ...]:
    """The kernels of a full black-box try at `rank`, with this share of the usual queries."""
    kernels = black_box_kernels(problem, max(int(share * (_TARGETED_QUERIES if rank else _QUERIES)), 1), rank)
    if isinstance(problem.threat, L2):
        return *kernels, HillClimb(max(int(share * _CLIMB_QUERIES), 1), rank)
    return kernels


def _targets(problem: Problem) -> int:
    return min(_TARGETS, problem.rivals) if problem.rivals > 1 else 0


def _queries_per_image(problem: Problem) -> int:
    on_margin, targeted = (cost_of(_full_search(problem, rank), problem.classes).forward for rank in (0, 1))
    return on_margin + _targets(problem) * targeted
