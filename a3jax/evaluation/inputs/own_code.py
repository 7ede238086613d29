"""Traces a user's kernels, losses and threat before any work, to find mistakes and to identify the code."""

import hashlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import losses
from a3jax.core.errors import InputError
from a3jax.core.threat import Threat
from a3jax.engine import schedule
from a3jax.engine.ledger import Problem
from a3jax.kernels import Kernel
from a3jax.transforms import tracing
from a3jax.transforms.meshes import outside_mesh


@outside_mesh()
def digest(kernels: Iterable[Kernel], problem: Problem, image_shape: tuple[int, ...]) -> str | None:
    """A hash of what the user's code computes, so that a saved run of other code is not mistaken for it."""
    kernels, functions = losses.numbered(list(kernels))
    parts = [_checked_threat(problem.threat, image_shape)] if _is_users(problem.threat) else []
    parts += [problem.traced_loss(f).signature for f in functions]
    for kernel in filter(_is_users, kernels):
        parts.append(schedule.signature_of(schedule.Kind.of(kernel, problem, image_shape, False)))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16] if parts else None


def _is_users(value: object) -> bool:
    return not type(value).__module__.startswith("a3jax.")


def _checked_threat(threat: Threat, image_shape: tuple[int, ...]) -> str:
    name, image = type(threat).__name__, jax.ShapeDtypeStruct(image_shape, np.float32)

    def both(threat: Threat, point: jax.Array, clean: jax.Array) -> tuple[jax.Array, jax.Array]:
        threat = threat.around(clean, None)
        return threat.length(point), threat.project(point, clean)

    try:
        traced, (length, projected) = jax.make_jaxpr(both, return_shape=True)(threat, image, image)
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"{name}.length or {name}.project fails on one image, with {tracing.first_line(error)}\n"
            "They run under jit, where eps is a traced float, so use jax.numpy."
        ) from error
    if length.shape or projected.shape != image_shape or not jnp.issubdtype(projected.dtype, jnp.floating):
        raise InputError(
            f"{name}.length must return one number, and {name}.project floats shaped {image_shape}. They "
            f"return the shape {length.shape}, and {projected.dtype} shaped {projected.shape}."
        )
    return tracing.signature_of(traced)
