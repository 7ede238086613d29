"""Turns a user's model into a program with its weights as arguments.

The model is traced anew for each evaluation, so a closure whose weights have changed is never
stale. Programs that compute the same thing are equal, and so share their compiled code.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.core import keys
from a3jax.core.classifier import Classifier, undeclared_randomness
from a3jax.core.errors import InputError, first_line
from a3jax.transforms import jaxprs, unstable
from a3jax.transforms.meshes import for_one_device, outside_mesh

KEY_TYPE = jax.ShapeDtypeStruct((2,), np.uint32)
_MOST_PROGRAMS, _MOST_CALLBACKS = 128, 3

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Program:
    """A model traced at one batch size, without its weights. `signature` identifies what it computes."""

    signature: str
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    weights: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(compare=False, repr=False)
    images: jax.ShapeDtypeStruct = dataclasses.field(compare=False)
    classes: int = dataclasses.field(compare=False)
    # The signature knows a Python callback by its position only.
    callbacks: tuple[Any, ...] = ()
    # Why reverse mode fails, if it does.
    gradient_error: str | None = dataclasses.field(compare=False, default=None)

    def __call__(self, weights: Sequence[jax.Array], images: jax.Array, key: Any) -> jax.Array:
        (outputs,) = unstable.evaluate(self.jaxpr, *weights, images, key)
        return outputs


def cached_by_program(function: Callable[..., T]) -> Callable[..., T]:
    """Caches a function whose first argument is a `Program`, or anything else that has `callbacks`.

    A callback may hold a whole model's weights, so results with callbacks are kept for only a few models.
    """
    new_cache = functools.partial(functools.lru_cache(maxsize=_MOST_PROGRAMS), function)
    plain, for_callbacks = new_cache(), functools.lru_cache(_MOST_CALLBACKS)(lambda _: new_cache())

    @functools.wraps(function)
    def cached(program: Any, *others: Any) -> T:
        cache = for_callbacks(program.callbacks) if program.callbacks else plain
        return cache(program, *others)

    return cached


def trace(classifier: Classifier, shape: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """The model's jaxpr on a batch of this shape, and its weights: closed-over arrays, then `params`.

    The jaxpr takes the weights, the images and a key. It is for one device, wherever the weights are now.
    """
    leaves, structure = jax.tree.flatten(classifier.params)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]

    def model(arrays: list[jax.Array], images: jax.Array, key: jax.Array) -> jax.Array:
        traced = dict(zip(places, arrays, strict=True))
        params = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        extra = (keys.fold(key),) if classifier.stochastic else ()
        return checked_logits(classifier.apply(params, images, *extra), len(images))

    arrays = [leaves[i] for i in places]
    weights = [jaxprs.plain_type(jax.typeof(array)) for array in arrays]
    types = weights, jax.ShapeDtypeStruct(shape, np.float32), KEY_TYPE

    def make_jaxpr() -> Any:
        # GPUs default to TF32 and TPUs to bfloat16, and the verdict must use neither.
        with jax.default_matmul_precision("highest"):
            closed = jax.make_jaxpr(lambda *inputs: model(*inputs))(*types)
        if any(map(_holds_constants, closed.eqns)):
            return jaxprs.retraced(closed, jaxprs.apply, opens=_holds_constants)
        return closed

    jaxpr, constants = for_one_device(make_jaxpr)
    if any(isinstance(constant, jax.core.Tracer) for constant in constants):
        raise undeclared_randomness("it keeps a key or other state from one call to the next")
    return jaxpr, [*constants, *arrays]


def _holds_constants(equation: Any) -> bool:
    """Whether this call holds constants at any depth, as a jitted closure holds its weights."""
    if not jaxprs.is_call(equation):
        return False
    body = jaxprs.body(equation)
    return bool(getattr(body, "consts", ())) or any(map(_holds_constants, body.eqns))


def checked_logits(outputs: Any, count: int) -> jax.Array:
    """Checks the model's outputs for `count` images, and returns them as float32 with a column per class."""
    if not isinstance(outputs, jax.Array | np.ndarray):
        raise InputError(
            f"The model returns a {type(outputs).__name__}, not one array of logits. "
            "Wrap it in a function that picks out the logits."
        )
    # A squeeze() leaves no axis at all for a batch of one.
    has_one_output = outputs.size == count and outputs.shape[:1] in ((count,), ())
    has_rows = outputs.ndim == 2 and len(outputs) == count
    if not (has_one_output or has_rows) or not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"For {count} images the model returns {outputs.dtype} shaped {outputs.shape}. "
            f"It must return floating-point logits shaped ({count}, classes)."
        )
    logits = jnp.asarray(outputs, jnp.float32)
    return as_two_logits(logits) if has_one_output else logits


@jax.jit
def as_two_logits(logit: jax.Array) -> jax.Array:
    """Turns a binary model's logit z into [-z/2, z/2], which, unlike [0, z], can't pass for probabilities."""
    half = logit.reshape(-1, 1) / 2
    return jnp.concatenate([-half, half], axis=1)


def variant(program: Program, jaxpr: Any, name: str) -> Program:
    """Wraps another trace of the same model, as for another batch size. `name` says how the trace differs."""
    signature = f"{program.signature} {name}"
    return dataclasses.replace(unnamed(jaxpr), signature=signature, callbacks=program.callbacks)


def unnamed(jaxpr: Any) -> Program:
    """Wraps a jaxpr as a program with no signature, which must not be used to look up compiled code."""
    *weights, images, _ = jaxprs.input_types(jaxpr)
    return Program("", jaxpr, tuple(weights), images, jaxpr.outvars[0].aval.shape[1])


@outside_mesh()
def make_program(jaxpr: Any) -> Program:
    """Wraps a jaxpr as a program whose signature is a hash of its forward and backward passes."""
    program = unnamed(jaxpr)
    types = list(program.weights), program.images, KEY_TYPE

    def forward(weights: Any, images: jax.Array, key: jax.Array) -> jax.Array:
        return program(weights, images, key)

    # Saved runs hold a hash of this function's lowered text, name included.
    def both_passes(weights: Any, images: jax.Array, key: jax.Array) -> Any:
        logits, pull_back = jax.vjp(lambda x: program(weights, x, key), images)
        # A derivative rule has its own forward pass, so the plain one is included as well.
        return program(weights, images, key), pull_back(logits)

    try:
        traced, failure = jax.jit(both_passes, keep_unused=True).trace(*types), None
    except Exception as error:  # whatever the user's own derivative rules raise
        traced, failure = jax.jit(forward, keep_unused=True).trace(*types), first_line(error)
    signature, callbacks = _signature(traced), callbacks_in(traced.jaxpr)
    return dataclasses.replace(program, signature=signature, callbacks=callbacks, gradient_error=failure)


def callbacks_in(program: Any) -> tuple[Any, ...]:
    return tuple(e.params["callback"] for e in jaxprs.equations(program) if "callback" in e.params)


def _signature(traced: Any, platforms: tuple[str, ...] | None = None) -> str:
    digest = hashlib.sha256(traced.lower(lowering_platforms=platforms).as_text().encode())
    # The lowered text may omit array literals.
    for equation in jaxprs.equations(traced.jaxpr):
        for var in equation.invars:
            if isinstance(var, core.Literal) and np.ndim(var.val):
                digest.update(np.asarray(var.val).tobytes())
    return digest.hexdigest()


def signature_of(closed: Any) -> str:
    """A hash of what a small traced function computes. It is the same on any hardware."""
    traced = jax.jit(core.jaxpr_as_fun(closed)).trace(*jaxprs.input_types(closed))
    return _signature(traced, ("cpu",))
