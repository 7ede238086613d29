"""The compiled passes of a model: the verdict, and the search's forward pass and gradient."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax import keys, losses
from a3jax.kernels import Query
from a3jax.runtime import cpu_rewrites
from a3jax.runtime.tracing import KEY_TYPE, Program
from a3jax.solvers import TINY

# A witness should survive another batch size's rounding, so the search goes on until the margin
# exceeds this share of the largest logit.
_CLEAR_MARGIN = 1e-4


class Health(enum.IntEnum):
    """What can be counted against a pass. `GRADIENTS` is the number that the next two are out of."""

    GRADIENTS = 0
    ZERO_GRADIENTS = 1
    NON_FINITE_GRADIENTS = 2
    NON_FINITE_LOGITS = 3


class Observation(NamedTuple):
    """The search's view of one image. A randomised model's is the mean over its draws."""

    logits: jax.Array
    loss: jax.Array
    margin: jax.Array  # infinite where a logit is NaN
    misclassified: jax.Array  # the share of draws
    clearly_misclassified: jax.Array
    health: jax.Array
    gradient: jax.Array | None


@functools.lru_cache(maxsize=64)
def compile_verdict(program: Program, draws: int) -> Callable[..., jax.Array]:
    """(weights, images, key) to the unmodified model's outputs, shaped (draws, images, classes)."""

    def verdict(weights: Any, images: jax.Array, key: jax.Array) -> jax.Array:
        if draws == 1:
            return program(weights, images, key)[None]
        return jax.lax.map(lambda draw: program(weights, images, _draw_key(key, draw)), jnp.arange(draws))

    return jax.jit(verdict).lower(list(program.weights), program.images, KEY_TYPE).compile()


@functools.lru_cache(maxsize=128)
def compile_search(
    program: Program, *, gradient: bool, draws: int, take_log: bool
) -> Callable[..., Observation]:
    """(weights, query, labels, key) to an observation. A gradient costs one pass in each direction."""

    def observe_once(weights: Any, query: Query, labels: jax.Array, key: jax.Array) -> Observation:
        def model(points: jax.Array) -> jax.Array:
            outputs = program(weights, points, key)
            return jnp.log(jnp.maximum(outputs, TINY)) if take_log else outputs

        raw, pull_back = jax.vjp(model, query.point) if gradient else (model(query.point), None)
        observation, slopes = jax.vmap(_judge)(raw, labels, query.objective)
        if pull_back is None:
            return observation
        return jax.vmap(_add_gradient)(observation, pull_back(slopes)[0], query)

    def observe(weights: Any, query: Query, labels: jax.Array, key: jax.Array) -> Observation:
        if draws == 1:
            return observe_once(weights, query, labels, key)
        each = jax.lax.map(
            lambda draw: observe_once(weights, query, labels, _draw_key(key, draw)), jnp.arange(draws)
        )
        mean = jax.tree.map(lambda values: values.mean(0, dtype=jnp.float32), each)
        return mean._replace(
            clearly_misclassified=each.clearly_misclassified.all(0), health=each.health.sum(0, jnp.int32)
        )

    size = program.images.shape[0]
    labels = jax.ShapeDtypeStruct((size,), np.int32)
    goal = losses.Objective(labels, jax.ShapeDtypeStruct((size, program.classes), np.float32))  # type: ignore[arg-type]
    query = Query(program.images, goal)  # type: ignore[arg-type]
    return (
        jax.jit(cpu_rewrites.tuned(observe)).lower(list(program.weights), query, labels, KEY_TYPE).compile()
    )


def _draw_key(key: jax.Array, draw: jax.Array) -> jax.Array:
    return jax.random.key_data(keys.fold(key, step=draw))


def _judge(raw: jax.Array, label: jax.Array, goal: losses.Objective) -> tuple[Observation, jax.Array]:
    logits, undefined = losses.finite(raw), jnp.isnan(raw).any()
    loss, slopes = losses.value_and_gradient(logits, label, goal)
    margin = jnp.where(undefined, jnp.inf, losses.margin(logits, label))
    observation = Observation(
        logits=logits,
        loss=loss,
        margin=margin,
        misclassified=(undefined | (jnp.argmax(logits) != label)).astype(jnp.float32),
        clearly_misclassified=margin > _CLEAR_MARGIN * jnp.abs(jnp.max(logits)),
        health=jnp.zeros(len(Health), jnp.int32).at[Health.NON_FINITE_LOGITS].set(~jnp.isfinite(raw).all()),
        gradient=None,
    )
    return observation, slopes


def _add_gradient(observation: Observation, gradient: jax.Array, query: Query) -> Observation:
    broken = ~jnp.isfinite(gradient)
    largest = jnp.max(jnp.where(broken, 0, jnp.abs(gradient)))
    # A pixel with no derivative, such as a square root's at 0, is sent inwards to where it has one.
    sign = jnp.where(jnp.isnan(gradient), jnp.where(query.point < 0.5, 1, -1), jnp.sign(gradient))
    # Cross-entropy underflows on confident models that are sound, so it is no evidence.
    telling = query.objective.loss != losses.Loss.CROSS_ENTROPY
    counts = jnp.array([telling, telling & (largest == 0) & ~broken.any(), broken.any()], jnp.int32)
    return observation._replace(
        gradient=jnp.where(broken, sign * jnp.where(largest > 0, largest, 1), gradient),
        health=observation.health.at[: Health.NON_FINITE_LOGITS].set(counts),
    )
