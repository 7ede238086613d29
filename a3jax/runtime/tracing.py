"""Turns a user's model into a program with its weights as arguments.

The model is traced anew for each evaluation, so a closure whose weights have changed is never
stale. Programs that compute the same thing are equal, and so share their compiled code.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax import keys
from a3jax.classifier import Classifier
from a3jax.errors import InputError
from a3jax.runtime import jaxprs

KEY_TYPE = jax.ShapeDtypeStruct((2,), np.uint32)


@dataclasses.dataclass(frozen=True)
class Program:
    """A model at one batch size. It holds no weights."""

    signature: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    weights: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(compare=False, repr=False)
    images: jax.ShapeDtypeStruct = dataclasses.field(compare=False)
    classes: int = dataclasses.field(compare=False)
    # Why reverse mode fails, if it does.
    gradient_error: str | None = dataclasses.field(compare=False, default=None)

    def __call__(self, weights: Sequence[jax.Array], images: jax.Array, key: jax.Array) -> jax.Array:
        (outputs,) = jax.core.eval_jaxpr(self.jaxpr, [], *weights, images, key)
        return outputs


def trace(classifier: Classifier, shape: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """The model's jaxpr on a batch of this shape, and its weights: closed-over arrays, then `params`."""
    leaves, structure = jax.tree.flatten(classifier.params)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]

    def model(arrays: list[jax.Array], images: jax.Array, key: jax.Array) -> jax.Array:
        traced = dict(zip(places, arrays, strict=True))
        params = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        extra = (keys.fold(key),) if classifier.stochastic else ()
        return _checked_logits(classifier.apply(params, images, *extra), len(images))

    arrays = [leaves[i] for i in places]
    closed = jax.make_jaxpr(model)(arrays, jax.ShapeDtypeStruct(shape, np.float32), KEY_TYPE)
    return closed, [*closed.consts, *arrays]


def _checked_logits(outputs: Any, count: int) -> jax.Array:
    if not isinstance(outputs, jax.Array | np.ndarray):
        raise InputError(
            f"The model returns a {type(outputs).__name__}, not one array of logits. "
            "Wrap it in a function that picks out the logits."
        )
    if outputs.shape in ((count,), (count, 1)):
        raise InputError(
            "The model returns one number for each image, and a3jax needs one logit for each class. "
            "For a binary logit z, return the two columns [0, z]."
        )
    if outputs.ndim != 2 or len(outputs) != count or not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"For {count} images the model returns {outputs.dtype} shaped {outputs.shape}. "
            f"It must return floating-point logits shaped ({count}, classes)."
        )
    return jnp.asarray(outputs, jnp.float32)


def make_program(closed: Any, *, differentiate: bool) -> Program:
    """Names a traced model by what it computes. With `differentiate`, its gradient rules count too."""
    jaxpr = jaxprs.without_constants(closed)
    *weights, images, _ = (
        jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype, weak_type=var.aval.weak_type)
        for var in jaxpr.invars
    )
    program = Program("", jaxpr, tuple(weights), images, closed.out_avals[0].shape[1])

    def forward(weights: Any, images: jax.Array, key: jax.Array) -> jax.Array:
        return program(weights, images, key)

    def both_passes(weights: Any, images: jax.Array, key: jax.Array) -> Any:
        logits, pull_back = jax.vjp(lambda x: program(weights, x, key), images)
        return logits, pull_back(logits)

    traced, gradient_error = None, None
    if differentiate:
        try:
            traced = jax.jit(both_passes, keep_unused=True).trace(weights, images, KEY_TYPE)
        except Exception as error:  # whatever the user's own derivative rules raise
            gradient_error = first_line(error)
    traced = traced or jax.jit(forward, keep_unused=True).trace(weights, images, KEY_TYPE)
    return dataclasses.replace(program, signature=_signature(traced), gradient_error=gradient_error)


def _signature(traced: Any) -> str:
    digest = hashlib.sha256(traced.lower().as_text().encode())
    # The lowered text names a Python callback by its position only, and may omit array literals.
    for equation in jaxprs.equations(traced.jaxpr):
        if "callback" in equation.params:
            digest.update(str(id(equation.params["callback"])).encode())
        for var in equation.invars:
            if isinstance(var, core.Literal) and np.ndim(var.val):
                digest.update(np.asarray(var.val).tobytes())
    return digest.hexdigest()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"
