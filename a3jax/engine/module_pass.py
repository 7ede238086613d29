"""The search's pass through a PyTorch module, made from the host's loop with no callback."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from a3jax.core import losses
from a3jax.core.goal import Goal, Rule
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable, types_of
from a3jax.engine.model import seed_of
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation, margin_query, mean_over_draws, observe

if TYPE_CHECKING:
    from a3jax.engine.search_model import SearchModel


def observation(
    model: "SearchModel", query: Query, goal: Goal, key: Any, gradient: bool, on: Devices | None = None
) -> Observation:
    """What `SearchModel.observe` gives, with the module's own logits and gradient."""
    original = model.traced.original
    assert original is not None
    precision = model.precision if gradient else model.precision.for_forward_passes
    precision_name = precision.value if precision in original.precisions else "float32"

    def slopes_of(outputs: Any) -> Any:
        return executable(model, len(goal), None)((), (query._replace(point=outputs), goal), on)

    def one_draw(draw: int) -> Observation:
        seed = seed_of(key, draw)
        passed = original.search_pass(query.point, seed, precision_name, slopes_of if gradient else None)
        return executable(model, len(goal), gradient)((), (query, goal, *passed), on)

    if model.draws == 1:
        return one_draw(0)
    return _mean([one_draw(draw) for draw in range(model.draws)])


def with_own_logits(
    model: "SearchModel", seen: Observation, query: Query, goal: Goal, key: Any, on: Devices | None = None
) -> Observation:
    """The module's view of the queries, with the gradient from its translation's view, `seen`."""
    own = observation(model, query, goal, key, False, on)
    return own._replace(gradient=seen.gradient, health=seen.health)


def executable(model: "SearchModel", size: int, gradient: bool | None) -> Executable:
    """The small program that reads the module's results. With None, it gives the loss's slopes."""
    traced = model.traced
    shape = size // len(traced.devices), *traced.image_shape
    takes_log = model.probabilities and not (traced.original and traced.original.searches_logits)
    settings = takes_log, model.rule, model.own_losses
    return model.cached(_compile, traced.devices, shape, traced.program.classes, gradient, *settings)


@functools.lru_cache(maxsize=128)
def _compile(
    devices: Devices,
    shape: tuple[int, ...],
    width: int,
    gradient: bool | None,
    takes_log: bool,
    rule: Rule,
    own_losses: tuple[losses.OwnLoss, ...],
) -> Executable:
    def slopes(_: Any, rows: tuple[Query, Goal]) -> Any:
        as_logits = functools.partial(losses.logits_of, probabilities=takes_log)
        return observe(as_logits, *rows, True, own_losses).gradient

    def read(_: Any, rows: Any) -> Observation:
        query, goal, outputs, pulled_back = rows
        # To `observe` this is a model with those logits and that gradient.
        logits = losses.logits_of(outputs, takes_log)
        known: Any = jax.custom_vjp(lambda _: logits)
        known.defvjp(lambda _: (logits, None), lambda *_: (pulled_back,))
        return observe(known, query, goal, bool(gradient), own_losses)

    points, outputs = (jax.ShapeDtypeStruct(each, np.float32) for each in (shape, (shape[0], width)))
    goal, classes = rule.example(shape[0]), rule.classes(width)
    if gradient is None:
        return Executable(devices, slopes, (), types_of((margin_query(outputs, classes), goal)), "kernel")
    rows = margin_query(points, classes), goal, outputs, points if gradient else None
    return Executable(devices, read, (), types_of(rows), "kernel")


@jax.jit
def _mean(draws: list[Observation]) -> Observation:
    return mean_over_draws(jax.tree.map(lambda *each: jax.numpy.stack(each), *draws))
