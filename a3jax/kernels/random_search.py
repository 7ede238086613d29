"""Random searches, which take no gradients. Square Attack is one too, and has a file of its own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys
from a3jax.core.errors import checked_count
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.sparse import Patch, channel_axes, restricted, widths
from a3jax.core.threat import Norm, Threat
from a3jax.kernels.base import Kernel, Query, Reply, Task, select

_FIRST_SWAP = 0.2  # the share of the changed entries that the first proposals replace
_RECOLOURINGS, _MOVES = 0.25, 0.3  # the shares of the proposals that keep the pixels, and that move a patch
# `HillClimb`'s step grows on a success and shrinks on a failure, which balances at one success in five.
# It also grows on a tie, to get off the plateaus of a model that rounds its input.
_GROWTH, _GROWTH_ON_TIE, _SHRINKAGE = 1.5, 1.1, 0.9
_SMALLEST_STEP, _FIRST_STEP, _LARGEST_STEP = 0.02, 0.3, 1.0


class ClimbState(NamedTuple):
    best_point: jax.Array
    best_loss: jax.Array
    step: jax.Array  # as a share of eps
    key: jax.Array


@traced_fields
class HillClimb(Kernel):
    """Tries random steps from the best point, keeping what raises the margin or the gap to `target_rank`.

    It is a (1+1) evolution strategy. Under L2 it refines a point that Square's windows are too coarse for.
    """

    queries: int = 1000
    target_rank: int = 0
    loss: LossChoice = Loss.MARGIN

    projects = black_box = True

    def passes(self, classes: int) -> list[bool]:
        return [False] * checked_count(self.queries, "The number of queries")

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, ClimbState]:
        state = ClimbState(start, jnp.float32(-jnp.inf), jnp.float32(_FIRST_STEP), jax.random.key_data(key))
        return Query(start, task.aim(self.loss, self.target_rank)), state

    def step(
        self, threat: Threat, task: Task, query: Query, state: ClimbState, reply: Reply, index: jax.Array
    ) -> tuple[Query, ClimbState]:
        better, tied = reply.loss > state.best_loss, reply.loss == state.best_loss
        best = jnp.where(better, query.point, state.best_point)
        factor = jnp.where(better, _GROWTH, jnp.where(tied, _GROWTH_ON_TIE, jnp.float32(_SHRINKAGE)))
        size = jnp.clip(state.step * factor, _SMALLEST_STEP, _LARGEST_STEP)
        noise = threat.movable(2 * keys.uniform(keys.fold(state.key, step=index), best.shape) - 1)
        proposal = threat.project(threat.ascend(best, noise, size * threat.eps), task.clean)
        state = ClimbState(best, jnp.maximum(reply.loss, state.best_loss), size, state.key)
        return query._replace(point=jnp.where(index == self.queries - 1, best, proposal)), state


class Candidate(NamedTuple):
    point: jax.Array
    signs: jax.Array  # for each entry, the bound that it goes to if it changes
    scores: jax.Array  # the entries with the highest scores are those that change


class Draws(NamedTuple):
    """The uniform draws behind one proposal."""

    choices: jax.Array  # four: the kind of proposal, a shift along each axis, and a side
    colours: jax.Array  # one for each entry
    places: jax.Array  # one for each entry


class SearchState(NamedTuple):
    best: Candidate
    best_loss: jax.Array
    latest: Candidate
    key: jax.Array


@traced_fields
class SparseSearch(Kernel):
    """Swaps or recolours a few pixels, or moves or repaints a patch, after Sparse-RS (Croce et al. 2022)."""

    queries: int = 5000
    target_rank: int = 0
    loss: LossChoice = Loss.MARGIN

    projects = black_box = True

    @classmethod
    def suits(cls, threat: Threat) -> bool:
        return not isinstance(threat, Norm)

    def passes(self, classes: int) -> list[bool]:
        return [False] * checked_count(self.queries, "The number of queries")

    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, SearchState]:
        colours, places = keys.uniform(key, (2, *start.shape))
        first = _candidate(threat, task.clean, _signs(threat, task.clean, colours), places)
        state = SearchState(first, jnp.float32(-jnp.inf), first, jax.random.key_data(key))
        return Query(first.point, task.aim(self.loss, self.target_rank)), state

    def step(
        self, threat: Threat, task: Task, query: Query, state: SearchState, reply: Reply, index: jax.Array
    ) -> tuple[Query, SearchState]:
        # A tie is accepted, to get off the plateaus of a model that rounds or thresholds its input.
        best = select(reply.loss >= state.best_loss, state.latest, state.best)
        uniform = keys.uniform(keys.fold(state.key, step=index + 1), (4 + 2 * query.point.size,))
        draws = Draws(uniform[:4], *uniform[4:].reshape(2, *query.point.shape))
        propose = _move_or_repaint if isinstance(threat, Patch) else _swap_or_recolour
        signs, scores = propose(threat, task.clean, best, (1 - index / self.queries) ** 3, draws)
        latest = select(index == self.queries - 1, best, _candidate(threat, task.clean, signs, scores))
        state = SearchState(best, jnp.maximum(reply.loss, state.best_loss), latest, state.key)
        return query._replace(point=latest.point), state


def _candidate(threat: Threat, clean: jax.Array, signs: jax.Array, scores: jax.Array) -> Candidate:
    values = threat.clip(clean + signs * widths(threat))
    return Candidate(restricted(threat, values, clean, threat.movable(scores)), signs, scores)


def _signs(threat: Threat, clean: jax.Array, draws: jax.Array) -> jax.Array:
    """Random signs, but none towards a bound that an entry is at already."""
    signs = keys.signs(draws)
    return jnp.where(threat.room(clean, signs) > 0, signs, -signs)


def _swap_or_recolour(
    threat: Threat, clean: jax.Array, best: Candidate, boldness: jax.Array, draws: Draws
) -> tuple[jax.Array, jax.Array]:
    """The signs and scores of a proposal under L0. `boldness` falls from 1 to 0 during the search."""
    choices, colours, places = draws
    changed = best.point != clean
    free = threat.movable(jnp.ones_like(clean)) * ~changed
    share = _FIRST_SWAP * boldness * changed.sum() / jnp.maximum(free.sum(), 1)
    added = (free > 0) & (places >= jnp.minimum(1 - share, jnp.max(places * free)))
    # Sent to its other bound, an entry that started at a bound would merely drop out.
    movable = changed & (threat.room(clean, -best.signs) > 0)
    recolours = (choices[0] < _RECOLOURINGS) & movable.any()
    flipped = recolours & movable & (places == jnp.max(places * movable))
    signs = jnp.where(changed, jnp.where(flipped, -best.signs, best.signs), _signs(threat, clean, colours))
    # The added entries outscore all others, and so push out random ones.
    return signs, changed * (0.01 + places**3) + 10 * (added & ~recolours)


def _move_or_repaint(
    threat: Any, clean: jax.Array, best: Candidate, boldness: jax.Array, draws: Draws
) -> tuple[jax.Array, jax.Array]:
    """The signs and scores of a proposal that moves the patch, or gives a square within it a new colour."""
    choices, colours, places = draws
    channels = channel_axes(clean.shape)
    axes = tuple(axis for axis in range(clean.ndim) if axis not in channels)
    window = threat.best_support(threat.movable(best.scores)).astype(jnp.float32)
    reach = 1.5 + boldness * np.take(clean.shape, axes)
    shift = jnp.round(reach * (2 * choices[1:3] - 1)).astype(jnp.int32)
    moved = jnp.roll(best.signs, shift, axes), jnp.roll(window, shift, axes)

    side = jnp.ceil(choices[3] * boldness * threat.eps).clip(1)
    square = threat.with_eps(side).best_support(threat.movable(window), 1 + 0.1 * places)
    colour = keys.signs(colours[tuple(slice(None if axis in channels else 1) for axis in range(clean.ndim))])
    # A proposal that changes nothing would waste its query.
    colour = jnp.where(jnp.any(square & (colour != best.signs)), colour, -colour)
    return select(choices[0] < _MOVES, moved, (jnp.where(square, colour, best.signs), window))
