"""Square Attack (Andriushchenko et al. 2020): random search over windows, with no gradients."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys
from a3jax.core.errors import checked_count
from a3jax.core.images import channel_axis
from a3jax.core.losses import Loss, LossChoice
from a3jax.core.pytrees import traced_fields
from a3jax.core.solvers import TINY
from a3jax.core.threat import L2, Linf, Norm
from a3jax.kernels.base import Kernel, Query, Reply, Task

# The first window's share of the image, and the queries after which its area is halved.
_FIRST_SHARE = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class SquareState(NamedTuple):
    best_point: jax.Array
    best_loss: jax.Array
    key: jax.Array


class Window(NamedTuple):
    """Each row's and column's offset from the window's corner, shaped to broadcast over (H, W, C)."""

    rows: jax.Array
    columns: jax.Array
    height: jax.Array
    width: jax.Array

    @property
    def mask(self) -> jax.Array:
        in_rows = (self.rows >= 0) & (self.rows < self.height)
        return in_rows & (self.columns >= 0) & (self.columns < self.width)


@traced_fields
class Square(Kernel):
    """Redraws one window at a time and keeps what raises the margin, or the gap to `target_rank`."""

    queries: int = 5000
    target_rank: int = 0
    loss: LossChoice = Loss.MARGIN

    norms = ("Linf", "L2", "L1")
    projects = black_box = True

    def passes(self, classes: int) -> list[bool]:
        return [False] * (1 + checked_count(self.queries, "The number of Square queries"))

    def init(self, threat: Any, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, SquareState]:
        threat, clean = _as_pictures(threat, task.clean)
        point = _as_input((_stripes if isinstance(threat, Linf) else _tiles)(threat, clean, key), start.shape)
        state = SquareState(point, jnp.float32(-jnp.inf), jax.random.key_data(key))
        return Query(point, task.aim(self.loss, self.target_rank)), state

    def step(
        self, threat: Any, task: Task, query: Query, state: SquareState, reply: Reply, index: jax.Array
    ) -> tuple[Query, SquareState]:
        best = jnp.where(reply.loss > state.best_loss, query.point, state.best_point)
        state = state._replace(best_point=best, best_loss=jnp.maximum(reply.loss, state.best_loss))
        threat, clean = _as_pictures(threat, task.clean)
        area = _FIRST_SHARE * clean.shape[0] * clean.shape[1] / 2 ** jnp.sum(index > jnp.array(_HALVINGS))
        # One call to the generator serves a whole proposal: it is the costliest part of a step.
        draws = keys.uniform(keys.fold(state.key, step=index + 1), (5 + clean.shape[2],))
        propose = _repaint if isinstance(threat, Linf) else _move_mass
        proposal = _as_input(propose(threat, clean, _as_picture(best), area, draws), best.shape)
        return query._replace(point=jnp.where(index == self.queries, best, proposal)), state


def _as_pictures(threat: Norm, clean: jax.Array) -> tuple[Norm, jax.Array]:
    """The image, and the bounds of each of its pixels, as (H, W, C)."""
    return jax.tree.map(lambda array: _as_picture(array) if jnp.ndim(array) else array, (threat, clean))


def _as_picture(image: jax.Array) -> jax.Array:
    """Any input as (H, W, C). A flat vector is one column, and a long axis is never taken for channels."""
    if (axis := channel_axis(image.shape)) is not None:
        return jnp.moveaxis(image, axis, 2)
    return image.reshape(-1, image.shape[-1] if image.ndim > 1 else 1, 1)


def _as_input(picture: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `_as_picture`."""
    return jnp.moveaxis(picture, 2, 0) if channel_axis(shape) == 0 else picture.reshape(shape)


def _window(shape: tuple[int, ...], side: jax.Array, draws: jax.Array) -> Window:
    """A window at a uniformly random place, which can touch every edge."""
    height, width = jnp.minimum(side, shape[0]), jnp.minimum(side, shape[1])
    top = (draws[0] * (shape[0] - height + 1)).astype(jnp.int32)
    left = (draws[1] * (shape[1] - width + 1)).astype(jnp.int32)
    rows, columns = jnp.arange(shape[0])[:, None, None], jnp.arange(shape[1])[None, :, None]
    return Window(rows - top, columns - left, height, width)


def _side(area: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.round(jnp.sqrt(area)), 1).astype(jnp.int32)


def _stripes(threat: Norm, clean: jax.Array, key: jax.Array) -> jax.Array:
    """Linf: the first point, which has vertical stripes of ±eps."""
    shape = clean.shape if clean.shape[1] == 1 else (1, *clean.shape[1:])
    return threat.clip(clean + threat.eps * keys.signs(keys.uniform(key, shape)))


def _repaint(threat: Norm, clean: jax.Array, best: jax.Array, area: jax.Array, draws: jax.Array) -> jax.Array:
    """Linf: sets a window to ±eps, with one sign for each channel."""
    mask = _window(clean.shape, _side(area), draws).mask
    drawn, opposite = (threat.clip(clean + sign * threat.eps * keys.signs(draws[5:])) for sign in (1, -1))
    # A proposal that changes nothing would waste its query.
    return jnp.where(mask, jnp.where(jnp.any(mask & (drawn != best)), drawn, opposite), best)


def _bump(threat: Norm, window: Window, draw: jax.Array) -> jax.Array:
    """Two peaks of opposite sign that fill the window, side by side or one above the other."""
    reach = max(window.rows.size, window.columns.size)
    # A peak is a stack of centred squares, the k-th of height 1/k² (1/k⁴ under L1).
    layers = 1 / np.arange(1, reach + 2) ** (2.0 if isinstance(threat, L2) else 4.0)
    stacked = jnp.asarray(np.concatenate([[0], np.cumsum(layers)]), jnp.float32)

    def pair(along: jax.Array, length: jax.Array, across: jax.Array, breadth: jax.Array) -> jax.Array:
        total = jnp.zeros((), jnp.float32)
        for sign, first, size in ((1, 0, length // 2), (-1, length // 2, length - length // 2)):
            top = stacked[jnp.maximum(size, breadth) // 2 + 1]
            lengthwise = top - stacked[jnp.minimum(jnp.abs(along - first - size // 2), reach)]
            crosswise = top - stacked[jnp.minimum(jnp.abs(across - breadth // 2), reach)]
            inside = window.mask & (along >= first) & (along < first + size)
            total += sign * _normalised(threat, jnp.where(inside, jnp.minimum(lengthwise, crosswise), 0))
        return _normalised(threat, total)

    rows, columns = (window.rows, window.height), (window.columns, window.width)
    return jnp.where(draw < 0.5, pair(*rows, *columns), pair(*columns, *rows))


def _mass(threat: Norm, offset: jax.Array) -> jax.Array:
    """Each channel's norm, to the power that makes it add up over pixels."""
    return jnp.sum(jnp.abs(offset) ** threat.order, axis=(0, 1))


def _normalised(threat: Norm, offset: jax.Array) -> jax.Array:
    return offset / jnp.maximum(_mass(threat, offset), TINY) ** (1 / threat.order)


def _spend(threat: Norm, clean: jax.Array, offset: jax.Array) -> jax.Array:
    """Turns an offset into a point within the threat. Under L2 it is scaled to use all of eps."""
    if isinstance(threat, L2):
        return threat.clip(clean + threat.eps * threat.unit(threat.movable(offset)))
    return threat.project(clean + offset, clean)


def _tiles(threat: Norm, clean: jax.Array, key: jax.Array) -> jax.Array:
    """L2 and L1: the first point, a grid of bumps, five to a side, with a random sign for each channel."""
    height, width, channels = clean.shape
    side = max(min(height, width) // 5, 1)
    grid = (height // side, width // side)
    draws = keys.uniform(key, (math.prod(grid), 1 + channels))
    offsets, length = jnp.arange(side), jnp.int32(side)
    tile = Window(offsets[:, None, None], offsets[None, :, None], length, length)
    bumps = jax.vmap(lambda draw: _bump(threat, tile, draw[0]) * keys.signs(draw[1:]))(draws)
    tiled = bumps.reshape(*grid, side, side, channels).swapaxes(1, 2).reshape(grid[0] * side, -1, channels)
    spare = (height % side, width % side, 0)
    return _spend(threat, clean, threat.span * jnp.pad(tiled, [(gap // 2, gap - gap // 2) for gap in spare]))


def _move_mass(
    threat: Norm, clean: jax.Array, best: jax.Array, area: jax.Array, draws: jax.Array
) -> jax.Array:
    """L2 and L1: empties one window, and puts its share of the norm and any unspent share into another."""
    side = jnp.maximum(_side(area), 3) | 1
    filled, emptied = _window(clean.shape, side, draws[0:2]), _window(clean.shape, side, draws[2:4])
    offset, channels = best - clean, clean.shape[2]
    bump = _bump(threat, filled, draws[4]) * keys.signs(draws[5:])
    shape = bump + _normalised(threat, offset * filled.mask)
    unspent = jnp.maximum(threat.eps**threat.order - jnp.sum(_mass(threat, offset)), 0)
    mass = _mass(threat, offset * (filled.mask | emptied.mask)) + unspent / channels
    # Under L1 the window is overfilled, so that the projection thins out the rest of the image.
    size = jnp.sqrt(mass) if isinstance(threat, L2) else mass * channels
    offset = jnp.where(filled.mask, size * _normalised(threat, shape), jnp.where(emptied.mask, 0, offset))
    return _spend(threat, clean, offset)
