"""The model's answer to a batch of queries: its logits, each row's loss and, if wanted, the gradient."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys, losses
from a3jax.core.goal import Goal, finite
from a3jax.core.losses import Loss
from a3jax.kernels.base import Query
from a3jax.transforms.gradients import routes

# A witness should survive the rounding of another batch size or device, so the search goes on until the
# margin exceeds this share of the largest logit.
CLEAR_MARGIN = 1e-4
_MASKED_GAP = 1e6  # a class whose logit is this far below the highest has been masked, as with -1e9 or -inf


class Health(enum.IntEnum):
    """The columns of a `health` array, which counts faults. `GRADIENTS` is the total for the next two."""

    GRADIENTS = 0
    ZERO_GRADIENTS = 1
    NON_FINITE_GRADIENTS = 2
    NON_FINITE_LOGITS = 3


class Observation(NamedTuple):
    """The search's view of one image. A randomised model's is the mean over its draws."""

    logits: jax.Array
    loss: jax.Array
    margin: jax.Array  # infinite where a logit is NaN
    misclassified: jax.Array  # the share of draws that meet the goal, so usually 0 or 1
    clearly_misclassified: jax.Array
    health: jax.Array
    gradient: jax.Array | None
    route: jax.Array | None = None  # the query's route, with each rank replaced by the option it picked


def observe(
    model: Callable[[jax.Array], jax.Array],
    query: Query,
    goal: Goal,
    gradient: bool,
    own_losses: Sequence[losses.OwnLoss] = (),
    rerouted: bool = False,
) -> Observation:
    """One forward pass over a batch and, for a gradient, one backward pass. The rows may share one loss.

    A `rerouted` model runs with some of its hard choices forced. It also gives each row's *lead*, which is
    positive once the model would make those choices by itself. A break then needs a positive lead as well.
    """
    outputs, pull_back = jax.vjp(model, query.point) if gradient else (model(query.point), None)
    raw, lead, route = routes.unpacked(outputs) if rerouted else (outputs, None, query.route)
    loss, weights = query.objective
    read = functools.partial(_read_logits, own_losses) if goal.rule.function is None else _read_output
    seen, slopes = jax.vmap(read, (0, 0, 0 if loss.ndim else None, 0))(raw, goal, loss, weights)
    if lead is not None:
        seen, slopes = jax.vmap(_with_lead)(seen, slopes, lead)
        slopes = jnp.pad(slopes, [(0, 0), (0, outputs.shape[1] - slopes.shape[1])])
    if pull_back is not None:
        objectives = losses.Objective(jnp.broadcast_to(loss, len(raw)), weights)
        seen = jax.vmap(_add_gradient)(seen, pull_back(slopes)[0], query.point, objectives)
    return seen._replace(route=route)


def _with_lead(seen: Observation, slopes: jax.Array, lead: jax.Array) -> tuple[Observation, jax.Array]:
    """Joins a route's lead to the loss and the margin. The new slopes are the logits' and then the lead's."""

    def joint(gap: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A value that is positive if the gap and the lead both are, and its slopes with respect to them."""
        both = jnp.stack([gap, lead])
        is_short, distance = (both < 0).all(), jnp.hypot(gap, lead)
        shares = jnp.where(is_short, -both / distance, jnp.stack([gap <= lead, gap > lead]))
        return jnp.where(is_short, -distance, both.min()), shares

    (loss, shares), (margin, _) = joint(seen.loss), joint(seen.margin)
    seen = seen._replace(
        loss=loss,
        margin=margin,
        misclassified=jnp.where(lead > 0, seen.misclassified, 0),
        clearly_misclassified=seen.clearly_misclassified & is_clear(margin, seen.logits),
    )
    return seen, jnp.append(shares[0] * slopes, shares[1])


def with_gradient_of(logits: jax.Array, surrogate_logits: jax.Array) -> jax.Array:
    """A model's logits, exactly, with a surrogate's derivative."""
    led = finite(surrogate_logits)
    return logits + (led - jax.lax.stop_gradient(led))


def mean_over_draws(each: Observation) -> Observation:
    """Averages a randomised model's observations, which are stacked on a first axis."""
    mean = jax.tree.map(lambda values: values.mean(0, dtype=jnp.float32), each)
    return mean._replace(
        route=jax.tree.map(lambda route: route[0], each.route),
        clearly_misclassified=each.clearly_misclassified.all(0),
        health=each.health.sum(0, jnp.int32),
    )


def margin_query(points: Any, classes: int) -> Query:
    """A batch of queries for the margin at these points, as host arrays."""
    count = points.shape[0]
    loss: Any = np.full(count, Loss.MARGIN, np.int32)
    weights: Any = np.zeros((count, classes), np.float32)
    smoothing, widening = np.zeros((2, count), np.float32)
    route = np.zeros((count, *routes.NO_ROUTE.shape), np.int32)
    return Query(points, losses.Objective(loss, weights), smoothing, widening, route)


def is_clear(margin: Any, logits: Any) -> Any:
    return margin > CLEAR_MARGIN * abs(logits.max(axis=-1))


def _read_logits(
    own_losses: Sequence[losses.OwnLoss], raw: jax.Array, goal: Goal, chosen: jax.Array, weights: jax.Array
) -> tuple[Observation, jax.Array]:
    """One row's observation without its gradient, and the loss's slopes with respect to the logits."""
    logits, undefined = finite(raw), jnp.isnan(raw).any()
    loss, slopes = losses.value_and_gradient(logits, goal, losses.Objective(chosen, weights), own_losses)
    margin, met = goal.judge(raw)
    overflows = ~jnp.isfinite(raw.max())  # -inf beside finite logits only masks a class
    seen = Observation(
        logits=logits,
        loss=loss,
        margin=margin,
        misclassified=met.astype(jnp.float32),
        clearly_misclassified=is_clear(margin, logits),
        health=jnp.zeros(len(Health), jnp.int32).at[Health.NON_FINITE_LOGITS].set(undefined | overflows),
        gradient=None,
    )
    return seen, slopes


def _read_output(
    output: jax.Array, goal: Goal, chosen: jax.Array, weights: jax.Array
) -> tuple[Observation, jax.Array]:
    """Like `_read_logits`, under a goal function. That function then replaces every loss but ODI's."""
    # Two scores leave ODI no direction to choose, so its random weights seed one among the outputs.
    key = keys.fold(jax.lax.bitcast_convert_type(weights, np.uint32))
    direction = 2 * keys.uniform(key, output.shape) - 1
    value, slopes, size = goal.rule.function.measure(output, goal.given, direction)
    seen, _ = _read_logits((), jnp.stack([0, value]), goal, jnp.int32(Loss.MARGIN), weights)
    # The size of the logits is what tells the rest of the search how large a rounding error can be.
    logits = seen.logits + size
    seen = seen._replace(logits=logits, clearly_misclassified=is_clear(seen.margin, logits))
    return seen, jnp.where(chosen == Loss.WEIGHTED, direction, slopes)


def _add_gradient(
    seen: Observation, gradient: jax.Array, point: jax.Array, objective: losses.Objective
) -> Observation:
    """Adds one row's gradient to its observation, with non-finite entries replaced, and counts its faults."""
    broken = ~jnp.isfinite(gradient)
    largest = jnp.max(jnp.where(broken, 0, jnp.abs(gradient)))
    # A pixel with no derivative, such as a square root's at 0, is sent inwards to where it has one.
    sign = jnp.where(jnp.isnan(gradient), jnp.where(point < 0.5, 1, -1), jnp.sign(gradient))
    # A zero gradient is not always a fault. On a sound model cross-entropy can underflow, and DLR is flat
    # where the label ranks third or the target is a masked class. A user's own loss may be flat anywhere.
    loss, weights = objective
    aims_at_masked = ((weights > 0) & (seen.logits < seen.logits.max() - _MASKED_GAP)).any()
    may_be_flat = (loss == Loss.CROSS_ENTROPY) | ((loss == Loss.TARGETED_DLR) & aims_at_masked)
    telling = ~may_be_flat & (loss < len(Loss)) & (seen.misclassified == 0)
    counts = jnp.array([telling, telling & (largest == 0) & ~broken.any(), broken.any()], jnp.int32)
    return seen._replace(
        gradient=jnp.where(broken, sign * jnp.where(largest > 0, largest, 1), gradient),
        health=seen.health.at[: Health.NON_FINITE_LOGITS].set(counts),
    )
