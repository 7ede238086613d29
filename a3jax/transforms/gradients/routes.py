"""Lets the search force the hard choices that a model makes once for each image.

No gradient reaches a network that only chooses, as the gate of a mixture of experts or of an early exit does.
A try can therefore take a *route*: the model runs as if the choice had gone another way, and also gives the
route's *lead*, which is positive once the choice goes that way by itself. The image is broken when both the
margin and the lead are positive. Choices that are made for each token or pixel get a surrogate instead.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.transforms import jaxprs
from a3jax.transforms.gradients import choices, surrogates
from a3jax.transforms.gradients.choices import COMPARISONS, RANKINGS, ROUNDINGS, Site

# A route has a row for each site (see `choices.py`), which holds a `Turn` and a rank, an option or a level.
NO_ROUTE = np.zeros((choices.MOST_SITES, 2), np.int32)

_FAR = 1e6  # masked scores lie further apart than this


class Turn(enum.IntEnum):
    """What a route does at one site. A pass replaces `BY_RANK` with one of the last two."""

    NONE = 0
    BY_RANK = 1  # the option that now has this rank is dropped if it is chosen, and else chosen
    IN = 2  # this option is chosen, or this level is reached
    OUT = 3  # this option is not chosen, or this level is not passed


class Survey(NamedTuple):
    """A model's hard choices."""

    ranks: tuple[tuple[int, ...], ...] = ()  # for each site, the ranks that are worth a route
    blind: frozenset[str] = frozenset()  # the operations that choose, with neither a route nor a surrogate


def survey(jaxpr: Any) -> Survey:
    jaxpr = choices.opened(jaxpr)
    sites = choices.find(jaxpr)
    blind = surrogates.blind_choices(jaxpr, {site.equation for site in sites})
    return Survey(tuple(tuple(site.ranks) for site in sites), blind)


def rerouted(jaxpr: Any) -> Any | None:
    """Adds the routes as first argument to a program from `choices.opened`. Without sites, returns None.

    The new program returns one matrix, which `unpacked` takes apart.
    """
    if not (sites := choices.find(jaxpr)):
        return None

    def model(routes: jax.Array, *arguments: Any) -> jax.Array:
        leads, turns = [], list(routes.swapaxes(0, 1))

        def force(how: Callable[..., Any], number: int, *operands: jax.Array) -> jax.Array:
            forced, lead, turns[number] = _exempt(how, sites[number])(turns[number], *operands)
            leads.append(lead)
            return forced

        def step(equation: Any, inputs: list[Any]) -> list[Any]:
            own = [number for number, site in enumerate(sites) if site.equation is equation]
            if not own:
                return jaxprs.apply(equation, inputs)
            if equation.primitive.name in RANKINGS:
                for number in own:
                    inputs[0] = force(_force_ranking, number, inputs[0])
                return _exempt(jaxprs.apply, equation)(inputs)
            # The operation itself is not exempt, and so keeps its surrogate.
            (result,) = jaxprs.apply(equation, inputs)
            change = force(_force_step, own[0], *inputs)
            return [result ^ change if change.dtype == bool else result + change]

        (logits,) = jaxprs.interpret(jaxpr, arguments, step)
        return _exempt(_packed)(logits, leads, turns)

    routes = jax.ShapeDtypeStruct((jaxpr.invars[-2].aval.shape[0], *NO_ROUTE.shape), np.int32)
    return jax.make_jaxpr(model)(routes, *jaxprs.input_types(jaxpr))


def _packed(logits: jax.Array, leads: list[jax.Array], turns: list[jax.Array]) -> jax.Array:
    lead = functools.reduce(lambda a, b: jnp.where(a < b, a, b), leads)
    return jnp.concatenate([logits, lead[:, None], *turns], axis=1, dtype=np.float32)


def unpacked(outputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits a rerouted model's outputs into logits, leads and routes, in which `BY_RANK` is resolved.

    The lead is infinite for an image that takes no route.
    """
    classes = outputs.shape[1] - 1 - NO_ROUTE.size
    logits, lead, routes = jnp.split(outputs, [classes, classes + 1], axis=1)
    return logits, lead[:, 0], routes.astype(np.int32).reshape(-1, *NO_ROUTE.shape)


def _exempt(function: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
    """Wraps `function(*settings, ...)` as a call that keeps its true derivative under surrogates."""
    return jax.jit(jaxprs.named(surrogates.EXEMPT, function, *settings))


def _force_ranking(site: Site, turn: jax.Array, operand: jax.Array) -> tuple[jax.Array, ...]:
    """Forces a ranking by moving one score just past the boundary. Returns the scores, lead and turn."""
    moved = jnp.moveaxis(operand, choices.axis_of(site.equation), -1)
    scores = site.sign * moved.reshape(len(turn), -1)
    kept = jnp.full(len(turn), site.kept)
    option, wanted = _option(turn, scores, kept)
    boundary = _boundary(scores, option, kept)
    lead = _lead(turn, wanted, jnp.where(option, scores, 0).sum(1) - boundary)
    forced = _across(scores, option & (lead <= 0)[:, None], wanted, boundary)
    forced = jnp.moveaxis((site.sign * forced).reshape(moved.shape), -1, choices.axis_of(site.equation))
    return forced, lead, _fixed(turn, wanted, option.argmax(1))


def _force_step(site: Site, turn: jax.Array, *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Forces a comparison or a rounding. Returns the change to its result, the lead and the turn."""
    (result,), name = jaxprs.apply(site.equation, operands), site.equation.primitive.name
    if name in ROUNDINGS:
        change, lead, turn = _force_level(name, turn, operands[0].ravel(), result.ravel().astype(np.int32))
        return change.astype(result.dtype).reshape(result.shape), lead, turn
    excess = jnp.broadcast_to(operands[0] - operands[1], result.shape).reshape(len(turn), -1)
    scores = COMPARISONS[name] * excess if COMPARISONS[name] else -jnp.abs(excess)
    chosen = (~result if name == "ne" else result).reshape(scores.shape)
    kept = chosen.sum(1)
    option, wanted = _option(turn, scores, kept)
    # A threshold that is one of the scores, such as the third highest, makes this a ranking.
    ranks = (scores == 0).any(1) & (kept > 0) & (kept < scores.shape[1])
    boundary = jnp.where(ranks, _boundary(scores, option, kept), 0)
    lead = _lead(turn, wanted, jnp.where(option, scores, 0).sum(1) - boundary)
    moved = _across(scores, option, wanted, boundary)
    by_rank = jnp.argsort(jnp.argsort(-lax.stop_gradient(moved), axis=1), axis=1) < kept[:, None]
    forced = jnp.where(ranks[:, None], by_rank, jnp.where(option, wanted[:, None], chosen))
    change = (forced != chosen) & (lead <= 0)[:, None]
    return change.reshape(result.shape), lead, _fixed(turn, wanted, option.argmax(1))


def _force_level(name: str, turn: jax.Array, value: jax.Array, level: jax.Array) -> tuple[jax.Array, ...]:
    """Forces a rounding to another level. Ranks 0, 1, 2... mean one level down, one up, two down..."""
    kind, number = turn.T
    rises = jnp.where(kind == Turn.BY_RANK, number % 2 == 1, kind == Turn.IN)
    wanted = jnp.where(kind == Turn.BY_RANK, level + jnp.where(rises, 1, -1) * (number // 2 + 1), number)
    upper = jnp.where(rises, wanted, wanted + 1)
    edge = upper + ROUNDINGS[name]
    if name == "convert_element_type":  # a cast rounds towards zero
        edge = jnp.where(upper > 0, edge, edge - 1)
    lead = _lead(turn, rises, value - edge)
    return jnp.where(lead <= 0, wanted - level, 0), lead, _fixed(turn, rises, wanted)


def _option(turn: jax.Array, scores: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mask of the option that the turn is about, and whether it is to be chosen."""
    kind, number = turn.T
    order = jnp.argsort(-lax.stop_gradient(scores), axis=1)
    by_rank = jnp.take_along_axis(order, number[:, None], 1, mode="clip")[:, 0]
    option = jnp.where(kind == Turn.BY_RANK, by_rank, number)[:, None] == jnp.arange(scores.shape[1])
    return option, jnp.where(kind == Turn.BY_RANK, number >= kept, kind == Turn.IN)


def _boundary(scores: jax.Array, option: jax.Array, kept: jax.Array) -> jax.Array:
    """The score that an option must pass to be among those kept."""
    order = jnp.argsort(jnp.where(option, np.inf, -lax.stop_gradient(scores)), axis=1)
    rival = jnp.take_along_axis(order, kept[:, None] - 1, 1, mode="clip")
    return jnp.take_along_axis(scores, rival, 1)[:, 0]


def _across(scores: jax.Array, moving: jax.Array, upwards: jax.Array, boundary: jax.Array) -> jax.Array:
    step = 2 * jnp.finfo(scores.dtype).eps * jnp.maximum(jnp.abs(boundary), 1e-3)
    return jnp.where(moving, (boundary + jnp.where(upwards, step, -step))[:, None], scores)


def _lead(turn: jax.Array, wanted: jax.Array, excess: jax.Array) -> jax.Array:
    lead = jnp.clip(jnp.nan_to_num(jnp.where(wanted, excess, -excess).astype(np.float32)), -_FAR, _FAR)
    return jnp.where(turn[:, 0] == Turn.NONE, np.inf, lead)


def _fixed(turn: jax.Array, wanted: jax.Array, number: jax.Array) -> jax.Array:
    """The turn as `IN` or `OUT`, so that later passes force the same option even if the ranks change."""
    fixed = jnp.stack([jnp.where(wanted, int(Turn.IN), int(Turn.OUT)), number], axis=1).astype(np.int32)
    return jnp.where(turn[:, :1] == Turn.NONE, turn, fixed)
