"""The losses that attacks maximise, for one image's logits.

The choice of loss is data, so that one compiled gradient of a model serves every attack. A user's own
loss functions are numbered after the built-in ones.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, Rule
from a3jax.core.solvers import TINY

T = TypeVar("T")


class Loss(enum.IntEnum):
    """The built-in losses. Wherever one is taken, its name will do, as in "cross-entropy".

    Attributes:
        MARGIN: The largest wrong logit minus the true one.
        CROSS_ENTROPY: The negative log-probability of the true class.
        DLR: The difference of logits ratio, from AutoAttack.
        TARGETED_DLR: Its targeted form.
        WEIGHTED: A weighted sum of the logits, which ODI uses.
        GAP: The margin of the class that a try aims at.
    """

    WEIGHTED = 0
    MARGIN = 1
    CROSS_ENTROPY = 2
    DLR = 3
    TARGETED_DLR = 4
    GAP = 5


LossFunction = Callable[..., jax.Array]
LossChoice = Loss | str | LossFunction
# A user's loss as the search calls it: from one image's logits and goal to the value and its gradient.
OwnLoss = Callable[[jax.Array, Goal], tuple[jax.Array, jax.Array]]

NAMES = {loss.name.lower().replace("_", "-"): loss for loss in Loss if loss not in (Loss.WEIGHTED, Loss.GAP)}
# DLR divides by a spread of the top logits. With fewer classes than it needs, its numerator is used alone.
DLR_CLASSES = {Loss.DLR: 3, Loss.TARGETED_DLR: 4}
_USUAL_LOGIT = 10.0
_MEMORY = 0.85  # the weight that the classes which stood in the way earlier keep at each step


class Objective(NamedTuple):
    """What a search maximises: a loss's number, and a weight on each class for the losses that use one."""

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
    """Replaces each loss's name or function in the kernels by its number. Also returns the functions."""
    functions = list(known)

    def number(field: Any) -> Any:
        if not callable(field):
            return NAMES.get(field, field) if isinstance(field, str) else field
        if field not in functions:
            functions.append(field)
        return len(Loss) + functions.index(field)

    return jax.tree.map(number, kernels), functions


def refuse_loss_beside_goal(rule: Rule, has_own_loss: bool) -> None:
    if has_own_loss and rule.function is not None:
        raise InputError("A goal function is also what the search maximises. Leave your loss function out.")


def gap_weights(label: jax.Array, rivals: jax.Array, classes: int) -> jax.Array:
    """The weights for which `weights · logits` is the rivals' mean logit less the label's."""
    index = jnp.arange(classes)
    is_rival = (index == rivals[:, None]).any(axis=0).astype(jnp.float32)
    return is_rival / is_rival.sum() - (index == label)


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
        if not goal.rule.balances:
            return goal.margin(z)
        value, weights = _balanced(jax.lax.stop_gradient(z), goal, chosen)
        pull = jnp.sum(weights * z)
        return value + (pull - jax.lax.stop_gradient(pull))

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

    gap = margin if goal.rule.balances else weighted
    built_in = map(jax.value_and_grad, (weighted, margin, cross_entropy, dlr, targeted_dlr, gap))
    return jax.lax.switch(chosen.loss, [*built_in, *(lambda z, f=f: f(z, goal) for f in own)], logits)


def with_memory(asked: Objective, last: Objective, logits: jax.Array, goal: Goal) -> Objective:
    """A try's next objective: the one asked for, with `_balanced`'s weights if its aim has not changed."""
    same_classes = ((asked.weights > 0) == (last.weights > 0)).all()
    same_loss = (asked.loss == last.loss) & (last.loss != Loss.WEIGHTED)
    goes_on = same_loss & ((last.loss != Loss.GAP) | same_classes)
    return asked._replace(weights=jnp.where(goes_on, _balanced(logits, goal, last)[1], asked.weights))


def _balanced(logits: jax.Array, goal: Goal, chosen: Objective) -> tuple[jax.Array, jax.Array]:
    """The margin when several gaps must close at once, and the weights on the logits to climb for it.

    The *climbers* are the classes that must pass every blocker. The margin's own gradient sees one pair at a
    time, so a search that follows it zigzags and stalls. These weights are a running mean that raises the
    climbers that have lately lagged, and lowers the blockers that led.
    """
    index, gaps, is_aimed = jnp.arange(logits.size), goal.gaps(logits), chosen.loss == Loss.GAP
    blockers, climbers = goal.blocks(index), jnp.where(is_aimed, chosen.weights > 0, gaps == gaps.max())
    lowest = logits.min(where=climbers, initial=jnp.inf)
    highest = logits.max(where=blockers, initial=-jnp.inf)
    pulls, memory = _shares(highest - logits, climbers) - _shares(logits - lowest, blockers), chosen.weights
    if goal.rule.reject_class is not None:
        pulls, memory = _past_rejection(logits, goal, climbers, memory)
    weights = _MEMORY * memory + (1 - _MEMORY) * pulls
    # The weights also say which classes are aimed at, so those never fade to 0.
    return lowest - highest, jnp.where(climbers, jnp.maximum(weights, TINY), weights)


def _past_rejection(
    logits: jax.Array, goal: Goal, climbers: jax.Array, memory: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """This step's weights and the running mean, when the climbers must pass the label and be accepted."""
    index, reject = jnp.arange(logits.size), goal.rule.reject_class
    is_label, is_reject = (jnp.float32(index == each) for each in (goal.label, reject))
    own = logits.max(where=climbers, initial=-jnp.inf)
    best = logits.max(where=index != reject, initial=-jnp.inf)
    excess, label_leads = logits[reject] - best, logits[goal.label] >= own
    # A reject logit far beyond the others' scale is a switch, or nearly one. Its gradient says little, so
    # the class also draws away from its rivals, which is what most defences look at.
    trust = 1 / jnp.maximum(excess / (jnp.abs(best) + _USUAL_LOGIT), 1)
    rivals = jax.nn.softmax(logits, where=~climbers & (index != reject))
    blockers = trust * is_reject + (1 - trust) * rivals
    # While the label leads, the quickest way to be accepted is back towards it. So the label comes first.
    blockers = jnp.where(label_leads | (logits[goal.label] > logits[reject]), is_label, blockers)
    is_lost = label_leads & (excess > 1)
    memory = jnp.where(is_lost, memory + memory[reject] * (is_label - is_reject), memory)
    return climbers / climbers.sum() - blockers, memory


def _shares(shortfalls: jax.Array, among: jax.Array) -> jax.Array:
    """Weights that sum to 1 over `among`: in proportion to the positive shortfalls, or all on the largest."""
    shortfalls = jnp.where(among, shortfalls, -jnp.inf)
    shares = jnp.where(shortfalls.max() > 0, jnp.maximum(shortfalls, 0), shortfalls == shortfalls.max())
    return shares / shares.sum()


def _largest(logits: jax.Array, count: int) -> jax.Array:
    """The `count` largest logits. `jax.lax.top_k` takes ten times as long on a CPU."""
    index, rest, values = jnp.arange(logits.size), jax.lax.stop_gradient(logits), []
    for _ in range(count):
        is_next = index == jnp.min(jnp.where(rest == rest.max(), index, logits.size))
        values.append(jnp.sum(jnp.where(is_next, logits, 0)))
        rest = jnp.where(is_next, -jnp.inf, rest)
    return jnp.stack(values)


def _ratio(gap: jax.Array, spread: jax.Array) -> jax.Array:
    return gap / jnp.where(spread > TINY, spread, 1)
