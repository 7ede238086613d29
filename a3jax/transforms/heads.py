"""Finds the logits behind a head that flattens them, such as a softmax, a one-hot or a saturated tanh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from a3jax.transforms import jaxprs, sigmoids, unstable
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.tracing import Program, cached_by_program

SIGMOID = -1  # in the place of a cut

# With these alone, a head at most shifts and scales the logits, as `log_softmax` does, or adds constant ones.
_HARMLESS = {"add", "sub", "mul", "div", "neg", "convert_element_type", "reshape", "squeeze", "copy"}
_HARMLESS |= {
    "broadcast_in_dim",
    "reduce_max",
    "reduce_sum",
    "stop_gradient",
    "exp",
    "log",
    "concatenate",
    "pad",
}
_PLUMBING = {"jit", "custom_jvp_call", "custom_vjp_call"}
_TRIALS, _SCALES, _LEAD = (256, 4096), (0.2, 2.0, 200.0), 0.1


@outside_mesh()
def find(program: Program, weights: Sequence[Any], key: Any) -> int | None:
    """Which of the model's cuts lies before a head that picks the largest logit and hides by how much."""
    if program.classes == 2 and sigmoids.without_sigmoid(program.jaxpr) is not None:
        return SIGMOID
    places = reversed(range(len(_opened(program)[1])))
    return next((place for place in places if _keeps_the_winner(program, place, weights, key)), None)


@outside_mesh()
def without_head(jaxpr: Any, cut: int) -> Any:
    if cut == SIGMOID:
        return sigmoids.without_sigmoid(jaxpr)
    jaxpr = jaxprs.inlined(jaxpr)
    logits = _cuts(jaxpr)[cut]
    last = next(place for place, equation in enumerate(jaxpr.eqns) if logits in equation.outvars)
    shortened = jaxprs.edited(jaxpr, eqns=jaxpr.eqns[: last + 1], outvars=[logits])
    added = jaxpr.outvars[0].aval.shape[1] - logits.aval.shape[1]

    def with_every_class(*inputs: Any) -> jax.Array:
        outputs = unstable.evaluate(shortened, *inputs)[0].astype(np.float32)
        return jax.lax.pad(outputs, np.float32(-np.inf), [(0, 0, 0), (0, added, 0)])

    return jax.make_jaxpr(with_every_class)(*(jaxprs.plain_type(var.aval) for var in jaxpr.invars)).jaxpr


@cached_by_program
def _opened(program: Program) -> tuple[Any, list[Any]]:
    jaxpr = jaxprs.inlined(program.jaxpr)
    return jaxpr, _cuts(jaxpr)


def _cuts(jaxpr: Any) -> list[Any]:
    """The values, from the last, through which every path goes and whose margins the rest may flatten."""
    varying, output = {jaxpr.invars[-2]}, jaxpr.outvars[0]

    def inputs(equation: Any) -> set[Any]:
        return {var for var in equation.invars if not isinstance(var, core.Literal) and var in varying}

    for equation in jaxpr.eqns:
        varying.update(equation.outvars if inputs(equation) else ())
    needed, cuts = {output}, []
    since_last_cut: set[str] = set()
    for equation in reversed([] if isinstance(output, core.Literal) else jaxpr.eqns):
        if needed.isdisjoint(equation.outvars):
            continue
        if len(needed) == 1 and _could_be_logits(cut := next(iter(needed)), output):
            # Of two cuts that only scaling and shifting separate, the later one has the biases.
            flattens = not since_last_cut <= _HARMLESS or (
                "exp" in since_last_cut and "log" not in since_last_cut
            )
            if flattens and jax.numpy.issubdtype(cut.aval.dtype, np.floating):
                cuts.append(cut)
                since_last_cut = set()
            elif cuts and "reduce_max" in since_last_cut:  # a softmax's own shift, without which it overflows
                cuts[-1], since_last_cut = cut, set()
        if not (names := _names(equation)).isdisjoint(jaxprs.PRODUCTS):
            break
        needed = (needed - set(equation.outvars)) | inputs(equation)
        since_last_cut |= names
    return cuts


def _could_be_logits(cut: Any, output: Any) -> bool:
    """A head may add classes of its own, such as one for images that it rejects."""
    (size, classes), shape = output.aval.shape, cut.aval.shape
    return bool(len(shape) == 2 and shape[0] == size and min(classes, 3) <= shape[1] <= classes)


def _names(equation: Any) -> set[str]:
    """Its primitives, at any depth. A maximum counts only where it can change single logits."""
    within = (inner for program in jaxprs.inner_programs(equation) for inner in jaxprs.equations(program))
    counted = (e for e in (equation, *within) if e.primitive.name != "max" or e.outvars[0].aval.ndim > 1)
    return {e.primitive.name for e in counted} - _PLUMBING


def _keeps_the_winner(program: Program, place: int, weights: Sequence[Any], key: Any) -> bool:
    """Tries the head on made-up logits, in which each class in turn wins narrowly."""
    cut = _opened(program)[1][place]
    (size, classes), rng = cut.aval.shape, np.random.default_rng(0)
    count = size * (int(np.clip(classes, *_TRIALS)) // size + 1)
    winners, scales = np.resize(rng.permutation(classes), count), rng.choice(_SCALES, (count, 1))
    logits = rng.standard_normal((count, classes), np.float32)
    logits[np.arange(count), winners] = logits.max(axis=1) + _LEAD
    batches = (logits * scales).astype(cut.aval.dtype).reshape(-1, size, classes)
    return np.array_equal(np.asarray(_predictor(program, place)(batches, weights, key)).ravel(), winners)


@cached_by_program
def _predictor(program: Program, place: int) -> Any:
    """From batches of values at the cut to the model's predictions."""
    jaxpr, cuts = _opened(program)
    cut = cuts[place]
    equations = [equation for equation in jaxpr.eqns if cut not in equation.outvars]
    head = unstable.new_jaxpr([cut, *jaxpr.invars], jaxpr.outvars, equations, jaxpr.effects)

    def predictions(batches: jax.Array, weights: Any, key: jax.Array) -> jax.Array:
        images = jax.numpy.zeros(jaxpr.invars[-2].aval.shape, np.float32)  # which nothing reads
        return jax.lax.map(lambda z: unstable.evaluate(head, z, *weights, images, key)[0].argmax(1), batches)

    return jax.jit(predictions)
