"""Checks a user's goal function, and reads its value and slopes from a model's flattened output."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.outputs import OutputLayout
from a3jax.core.settings import array_bytes
from a3jax.transforms import jaxprs, tracing
from a3jax.transforms.meshes import outside_mesh

# Where a goal has no slope, as a distance has none at 0, it is taken this share of the outputs' size away.
_NUDGE = 1e-3

NO_GRADIENT = (
    "The goal {name} has no gradient{where}, so it can't lead a search. Return how far the attack is from "
    "winning, as in `score - threshold`, and not only whether it has won. Look for argmax, a comparison, "
    "clipping or a saturated softmax. Join conditions with jnp.minimum for 'and', and jnp.maximum for 'or'."
)


@dataclasses.dataclass(frozen=True)
class GoalFunction:
    """A goal as a function of one image's row of outputs, and of its label.

    Attributes:
        identity: It is equal for goals that may share compiled code.
        signature: A hash of what it computes, if it has been `frozen`.
        label_type: That of one image's label.
    """

    identity: Any
    name: str = dataclasses.field(compare=False)
    value: Callable[[jax.Array, Any], jax.Array] = dataclasses.field(compare=False, repr=False)
    width: int = dataclasses.field(compare=False)
    label_type: Any = dataclasses.field(compare=False, repr=False)
    signature: str = ""

    @classmethod
    def of(cls, function: Callable[..., Any], layout: OutputLayout, labels: Any) -> "GoalFunction":
        """It refuses a function that gives no single number, or none with a gradient."""
        name = getattr(function, "__name__", type(function).__name__)

        def value(row: jax.Array, label: Any) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return _checked(function, name, layout.read(row), label)

        label_type = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), labels)
        goal = cls(value, name, value, layout.width, label_type)
        goal._refuse_without_gradient()
        return goal

    @outside_mesh()
    def frozen(self) -> "GoalFunction":
        """As it is now, with the values that it closes over. Two that compute the same thing are equal."""
        closed = jax.make_jaxpr(self.value)(*self._types)
        digest = hashlib.sha256(tracing.signature_of(closed).encode())
        # Copies, which the user can't change under the compiled code.
        closed = core.ClosedJaxpr(closed.jaxpr, [_copy(constant) for constant in closed.consts])
        for constant in closed.consts:
            digest.update(array_bytes(constant))

        def value(row: jax.Array, label: Any) -> jax.Array:
            return core.jaxpr_as_fun(closed)(row, *jax.tree.leaves(label))[0]

        # The signature knows a Python callback by its position only.
        callbacks = [e.params["callback"] for e in jaxprs.equations(closed) if "callback" in e.params]
        identity = jax.tree.structure(self.label_type), *callbacks
        return dataclasses.replace(self, identity=identity, value=value, signature=digest.hexdigest())

    def measure(self, row: jax.Array, label: Any, direction: jax.Array) -> tuple[jax.Array, ...]:
        """The goal's value, its slopes, and the size that its rounding error is a share of.

        If the slopes are zero or undefined, they are those of a point a little way along `direction`.
        """
        value, slopes = jax.value_and_grad(self.value)(row, label)
        sizes = jnp.abs(jnp.nan_to_num(row, posinf=0, neginf=0))
        nudge = _NUDGE * (sizes + jnp.where(sizes.any(), sizes.mean(), 1)) * direction
        is_telling = slopes.any() & jnp.isfinite(slopes).all()
        slopes = jnp.where(is_telling, slopes, jax.grad(self.value)(row + nudge, label))
        return value, slopes, jnp.nan_to_num(jnp.abs(slopes) * sizes, posinf=0).sum()

    @property
    def _types(self) -> tuple[Any, Any]:
        return jax.ShapeDtypeStruct((self.width,), np.float32), self.label_type

    def _refuse_without_gradient(self) -> None:
        def pulled_back(row: jax.Array, label: Any, slope: jax.Array) -> jax.Array:
            return jax.vjp(lambda row: self.value(row, label), row)[1](slope)[0]

        try:
            traced = jax.make_jaxpr(pulled_back)(*self._types, jax.ShapeDtypeStruct((), np.float32))
        except InputError:
            raise
        except Exception as error:  # as from a callback or a while loop
            where = f" ({tracing.first_line(error)})"
            raise InputError(NO_GRADIENT.format(name=self.name, where=where)) from error
        slope, equations = traced.jaxpr.invars[-1], jaxprs.pruned(traced.jaxpr).eqns
        if not any(var is slope for equation in equations for var in equation.invars):
            raise InputError(NO_GRADIENT.format(name=self.name, where=""))


def _copy(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _checked(function: Callable[..., Any], name: str, output: Any, label: Any) -> jax.Array:
    try:
        value = function(output, label)
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"The goal {name} fails on one image's output, {_shapes(output)}, and its label, "
            f"{_shapes(label)}: {tracing.first_line(error)}\nIt is called for one image at a time, under "
            "jit. So write it in jax.numpy, and not in NumPy or torch, even for a PyTorch model."
        ) from error
    if "torch.Tensor" in ancestors_of(value):
        raise InputError(
            f"The goal {name} returns a tensor. Write it in jax.numpy, even for a PyTorch model."
        )
    if isinstance(value, jax.Array) and not value.shape and not jnp.issubdtype(value.dtype, jnp.inexact):
        raise InputError(NO_GRADIENT.format(name=name, where=f", since it returns {value.dtype}"))
    if not isinstance(value, jax.Array) or value.size != 1 or not jnp.issubdtype(value.dtype, jnp.floating):
        raise InputError(
            f"The goal {name} must return a scalar: one floating-point number that depends on one image's "
            f"output, and is positive when the attack has won. It returns {_shapes(value)}."
        )
    return value.reshape(()).astype(jnp.float32)


def _shapes(tree: Any) -> str:
    shown = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x, tree)
    return str(shown).replace("'", "")
