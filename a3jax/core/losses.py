"""The losses that attacks maximise, for one image's logits.

The choice of loss is data, so that one compiled gradient of a model serves every attack. A user's own
loss functions are numbered after the built-in ones.
"""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from a3jax.core.errors import InputError
from a3jax.core.goal import HUGE, Goal
from a3jax.core.solvers import TINY

T = TypeVar("T")


class Loss(enum.IntEnum):
    """The built-in losses. Wherever one is taken, its name will do, as in "cross-entropy".

    Attributes:
        MARGIN: The largest wrong logit minus the true one.
        CROSS_ENTROPY: The negative log-probability of the true class.
        DLR: The difference of logits ratio, from AutoAttack.
        TARGETED_DLR: Its targeted form.
        WEIGHTED: A weighted sum of the logits, which ODI and targeted searches use.
    """

    WEIGHTED = 0  # weights · logits: ODI's direction, or the gap from the label to a target
    MARGIN = 1
    CROSS_ENTROPY = 2
    DLR = 3
    TARGETED_DLR = 4


LossFunction = Callable[..., jax.Array]
LossChoice = Loss | str | LossFunction
# A user's loss as the search calls it: from one image's logits and goal to the value and its gradient.
OwnLoss = Callable[[jax.Array, Goal], tuple[jax.Array, jax.Array]]

NAMES = {loss.name.lower().replace("_", "-"): loss for loss in Loss if loss != Loss.WEIGHTED}
# DLR divides by a spread of the top logits. With fewer classes than it needs, its numerator is used alone.
DLR_CLASSES = {Loss.DLR: 3, Loss.TARGETED_DLR: 4}
_MEMORY = 0.85  # the weight that a targeted search's earlier rivals keep at each step


class Objective(NamedTuple):
    loss: jax.Array
    weights: jax.Array


def objective(loss: ArrayLike, weights: jax.Array) -> Objective:
    return Objective(jnp.asarray(loss, jnp.int32), weights)


def read_loss(loss: object) -> Loss | LossFunction:
    if isinstance(loss, Loss) or callable(loss):
        return loss
    if isinstance(loss, str) and loss in NAMES:
        return NAMES[loss]
    raise InputError(
        f"The loss {loss!r} is unknown. Pass {', '.join(NAMES)} or a function loss(logits, label)."
    )


def numbered(kernels: T, known: Sequence[LossFunction] = ()) -> tuple[T, list[LossFunction]]:
    """Kernels with a number in place of each loss's name or function, and those functions in order."""
    functions = list(known)

    def number(field: Any) -> Any:
        if not callable(field):
            return NAMES.get(field, field) if isinstance(field, str) else field
        if field not in functions:
            functions.append(field)
        return len(Loss) + functions.index(field)

    return jax.tree.map(number, kernels), functions


def own_loss(function: LossFunction) -> OwnLoss:
    """A user's function with its gradient. Tracing it refuses one that doesn't give a single number."""
    name = getattr(function, "__name__", type(function).__name__)

    def checked(logits: jax.Array, goal: Goal) -> jax.Array:
        arguments = [logits, goal.label if goal.given is None else goal.given]
        if goal.target is not None:
            arguments.append(goal.target)
            if "target" not in inspect.signature(function).parameters:
                raise InputError(f"With targets, the loss {name} must take (logits, label, target).")
        try:
            value = function(*arguments)
        except Exception as error:  # the user's code can raise anything
            raise InputError(
                f"The loss {name} fails on the logits of one image, shaped {logits.shape}, and its label: "
                f"{type(error).__name__}: {str(error).partition(chr(10))[0]}\n"
                "It is called for one image at a time, under jit, so it must use jax.numpy."
            ) from error
        if not isinstance(value, jax.Array) or value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            given = f"{value.dtype} shaped {value.shape}" if hasattr(value, "shape") else repr(value)
            raise InputError(
                f"The loss {name} must return a scalar: one floating-point number that depends on one "
                f"image's logits. It returns {given}."
            )
        return value.astype(jnp.float32)

    return jax.value_and_grad(checked)


def gap_weights(label: jax.Array, target: jax.Array, classes: int) -> jax.Array:
    """The weights for which `weights · logits` is the target's logit less the label's."""
    index = jnp.arange(classes)
    return (index == target).astype(jnp.float32) - (index == label)


def finite(logits: jax.Array) -> jax.Array:
    return jnp.nan_to_num(logits, posinf=HUGE, neginf=-HUGE)


def logits_of(outputs: Any, probabilities: bool) -> Any:
    """A model's outputs as logits: their logarithms if they are probabilities. For NumPy or JAX arrays."""
    library = np if isinstance(outputs, np.ndarray) else jnp
    return library.log(library.maximum(outputs, TINY)) if probabilities else outputs


def value_and_gradient(
    logits: jax.Array, goal: Goal, chosen: Objective, own: Sequence[OwnLoss] = ()
) -> tuple[jax.Array, jax.Array]:
    """The chosen loss, and its gradient with respect to the logits."""

    def weighted(z: jax.Array) -> jax.Array:
        return jnp.sum(chosen.weights * z)

    def margin(z: jax.Array) -> jax.Array:
        if goal.target is None:
            return goal.margin(z)
        pull = jnp.sum(jax.lax.stop_gradient(towards_target(z, goal, chosen).weights) * z)
        return jax.lax.stop_gradient(goal.margin(z)) + (pull - jax.lax.stop_gradient(pull))

    def cross_entropy(z: jax.Array) -> jax.Array:
        if goal.target is None:
            return optax.softmax_cross_entropy_with_integer_labels(z, goal.label)
        return -optax.softmax_cross_entropy_with_integer_labels(z, goal.target)

    def dlr(z: jax.Array) -> jax.Array:
        if z.size < DLR_CLASSES[Loss.DLR]:
            return margin(z)
        top = _largest(z, 3)
        return _ratio(margin(z), top[0] - top[2])

    def targeted_dlr(z: jax.Array) -> jax.Array:
        if z.size < DLR_CLASSES[Loss.TARGETED_DLR]:
            return weighted(z)
        top = _largest(z, 4)
        return _ratio(weighted(z), top[0] - (top[2] + top[3]) / 2)

    built_in = map(jax.value_and_grad, (weighted, margin, cross_entropy, dlr, targeted_dlr))
    return jax.lax.switch(chosen.loss, [*built_in, *(lambda z, f=f: f(z, goal) for f in own)], logits)


def towards_target(logits: jax.Array, goal: Goal, chosen: Objective) -> Objective:
    """The weights that a targeted margin climbs: the target's logit, less those of its recent rivals.

    The target has to pass every class. The margin's own gradient sees one at a time, and a search that
    follows it zigzags between them and stalls short of the optimum.
    """
    is_target = jnp.arange(logits.size) == goal.target
    leads = jnp.where(is_target, -jnp.inf, logits - logits[goal.target])
    rivals = jnp.where(leads.max() > 0, jnp.maximum(leads, 0), leads == leads.max())
    weights = _MEMORY * chosen.weights + (1 - _MEMORY) * (is_target - rivals / rivals.sum())
    return chosen._replace(weights=weights)


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """As `jax.lax.top_k`, which takes ten times as long on a CPU."""
    index, rest, values = jnp.arange(logits.size), jax.lax.stop_gradient(logits), []
    for _ in range(count):
        is_next = index == jnp.min(jnp.where(rest == rest.max(), index, logits.size))
        values.append(jnp.sum(jnp.where(is_next, logits, 0)))
        rest = jnp.where(is_next, -jnp.inf, rest)
    return jnp.stack(values)


def _ratio(gap: jax.Array, spread: jax.Array) -> jax.Array:
    return gap / jnp.where(spread > TINY, spread, 1)
