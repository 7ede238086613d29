"""Checks the threat that a user has written."""

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.threat import Threat
from a3jax.transforms import tracing
from a3jax.transforms.meshes import outside_mesh


@outside_mesh()
def check_threat(threat: Threat, image_shape: tuple[int, ...]) -> None:
    """Traces a user's threat before any work, to find its mistakes."""
    name, image = type(threat).__name__, jax.ShapeDtypeStruct(image_shape, np.float32)

    def both(threat: Threat, point: jax.Array, clean: jax.Array) -> tuple[jax.Array, jax.Array]:
        threat = threat.around(clean, None)
        return threat.length(point), threat.project(point, clean)

    try:
        length, projected = jax.eval_shape(both, threat, image, image)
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
