"""Finds the logits behind a head that flattens them, such as a softmax, a one-hot or a saturated tanh.

A *head* is the operations at a model's end that turn logits into outputs. A *cut* is a value where a head may
begin: every path from the images to the outputs goes through it. The search attacks the model up to a cut.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.transforms import graph, jaxprs, unstable
from a3jax.transforms.gradients import sigmoids
from a3jax.transforms.graph import Value
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.tracing import Program, cached_by_program

SIGMOID = -1  # what `find` returns, in place of a cut's number, for a binary model's final sigmoid

# With these alone, a head at most shifts and scales the logits, as `log_softmax` does, or adds constant ones.
_HARMLESS = graph.RESHAPES | {
    *("add", "sub", "mul", "div", "neg", "exp", "log", "reduce_max", "reduce_sum", "concatenate", "pad"),
    *("convert_element_type", "stop_gradient", "jit", *jaxprs.DERIVATIVE_RULES),
}
# A softmax and `logsumexp` guard their one number for each image with these, which changes no single logit.
_GUARDS = {"max", "abs", "sign", "is_finite", "select_n"}
# The made-up logits on which a head is tried: how many rows, their scales, and the winner's lead.
_TRIALS, _SCALES, _LEAD = (256, 4096), (0.2, 2.0, 200.0), 0.1
_DROP = 1e4


@outside_mesh()
def find(program: Program, weights: Sequence[Any], key: Any) -> int | None:
    """The number of the earliest cut whose head keeps the winning class but hides its margin, or None."""
    if program.classes == 2 and sigmoids.without_sigmoid(program.jaxpr) is not None:
        return SIGMOID
    for place, (cut, judge) in reversed(list(enumerate(_heads(program)))):
        logits, winners = _narrow_wins(cut.aval)
        wins, _ = judge(logits, winners, weights, key)
        # Where all the logits are low, a head may flatten them into a tie. A defence may reject the image.
        _, loses = judge(logits - _DROP, winners, weights, key)
        if np.all(wins) and not np.any(loses):
            return place
    return None


@outside_mesh()
def without_head(jaxpr: Any, cut: int) -> Any:
    """The model up to the cut that `find` gave. Any classes that the head added get logits of -inf."""
    if cut == SIGMOID:
        return sigmoids.without_sigmoid(jaxpr)
    jaxpr = jaxprs.inlined(jaxpr)
    logits = _cuts(jaxpr)[cut]
    last = jaxpr.eqns.index(logits.equation)
    shortened = jaxprs.edited(jaxpr, eqns=jaxpr.eqns[: last + 1], outvars=[logits.array])
    added = jaxpr.outvars[0].aval.shape[1] - logits.aval.shape[1]

    def with_every_class(*inputs: Any) -> jax.Array:
        outputs = unstable.evaluate(shortened, *inputs)[0].astype(np.float32)
        return jax.lax.pad(outputs, np.float32(-np.inf), [(0, 0, 0), (0, added, 0)])

    return jax.make_jaxpr(with_every_class)(*jaxprs.input_types(jaxpr))


def _cuts(jaxpr: Any) -> list[Value]:
    """The cuts after the last layer with weights whose heads may flatten the margins, the latest first."""
    values, (output,) = graph.read(jaxpr)
    size, classes = output.aval.shape
    # A head may add classes of its own, such as one for images that it rejects.
    widths = range(min(classes, 3), classes + 1)
    needed, cuts, since_last_cut = {output}, [], Counter[str]()
    for value in reversed(values):
        if value not in needed:
            continue
        shape = value.aval.shape
        if len(needed) == 1 and len(shape) == 2 and shape[0] == size and shape[1] in widths:
            # Of two cuts that only scaling and shifting separate, the later one has the biases.
            exponentiates = since_last_cut["exp"] > since_last_cut["log"]
            if value.is_float and (exponentiates or not since_last_cut.keys() <= _HARMLESS):
                cuts.append(value)
                since_last_cut.clear()
            elif cuts and "reduce_max" in since_last_cut:  # a softmax's own shift, without which it overflows
                cuts[-1] = value
                since_last_cut.clear()
        nested = jaxprs.with_nested(value.equation)
        since_last_cut.update(each.primitive.name for each in nested if _counts(each, size))
        if not since_last_cut.keys().isdisjoint(jaxprs.PRODUCTS):
            break
        needed.remove(value)
        needed.update(operand for operand in value.inputs if operand.varies)
    return cuts


def _counts(equation: Any, images: int) -> bool:
    """Whether an equation counts in judging a head. Guards don't, and nor does a log of single classes.

    A logarithm undoes an exponential in `logsumexp`, but not where single classes may have underflowed.
    """
    if all(var.aval.size <= images for var in equation.outvars):
        return equation.primitive.name not in _GUARDS
    return equation.primitive.name != "log"


def _narrow_wins(aval: Any) -> tuple[np.ndarray, np.ndarray]:
    """Batches of made-up logits, in which each class in turn wins narrowly, and the winners."""
    (size, classes), rng = aval.shape, np.random.default_rng(0)
    count = size * (int(np.clip(classes, *_TRIALS)) // size + 1)
    winners, scales = np.resize(rng.permutation(classes), count), rng.choice(_SCALES, (count, 1))
    logits = rng.standard_normal((count, classes), np.float32)
    logits[np.arange(count), winners] = logits.max(axis=1) + _LEAD
    return (logits * scales).astype(np.float32).reshape(-1, size, classes), winners.reshape(-1, size)


@cached_by_program
def _heads(program: Program) -> list[tuple[Value, Any]]:
    """Each cut, with a function that runs its head on batches of made-up logits.

    The function also takes a class for each row, and returns where that class wins and where it clearly
    loses.
    """
    jaxpr = jaxprs.inlined(program.jaxpr)

    def judge(cut: Value, batches: jax.Array, classes: jax.Array, weights: Any, key: jax.Array) -> Any:
        equations = [equation for equation in jaxpr.eqns if equation is not cut.equation]
        head = jaxprs.edited(jaxpr, invars=[cut.array, *jaxpr.invars], eqns=equations)
        inputs = *weights, jnp.zeros(program.images.shape, np.float32), key  # nothing reads the images
        batches = batches.astype(cut.aval.dtype)
        outputs = jax.lax.map(lambda batch: unstable.evaluate(head, batch, *inputs)[0], batches)
        own_input, own_output = (jnp.take_along_axis(x, classes[..., None], 2) for x in (batches, outputs))
        still_leads = (batches >= own_input).sum(2) == 1  # half precision may round its lead away
        return outputs.argmax(2) == classes, still_leads & (outputs > own_output + _LEAD).any(2)

    return [(cut, jax.jit(functools.partial(judge, cut))) for cut in _cuts(jaxpr)]
