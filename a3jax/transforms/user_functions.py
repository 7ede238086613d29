"""Checks a user's own goal or loss function, and traces it so that equal ones share compiled code."""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.core.errors import InputError, first_line
from a3jax.core.foreign import ancestors_of
from a3jax.core.goal import Goal
from a3jax.core.losses import LossFunction, OwnLoss
from a3jax.core.outputs import OutputLayout
from a3jax.core.settings import array_bytes
from a3jax.transforms import jaxprs, tracing, unstable
from a3jax.transforms.meshes import outside_mesh

# Where a goal has no slope, as a distance has none at 0, the outputs are moved by this share of their size.
_NUDGE = 1e-3

NO_GRADIENT = (
    "The goal {name} has no gradient{where}, so it can't lead a search. Return how far the attack is from "
    "winning, as in `score - threshold`, and not only whether it has won. Look for argmax, a comparison, "
    "clipping or a saturated softmax. Join conditions with jnp.minimum for 'and', and jnp.maximum for 'or'."
)


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function as it was when traced, with the values that it closed over."""

    signature: str
    callbacks: tuple[Any, ...]  # which the signature knows by their positions only
    structures: tuple[Any, Any]  # of its arguments and its results
    program: Any = dataclasses.field(compare=False, repr=False)

    @classmethod
    @outside_mesh()
    def of(cls, function: Callable[..., Any], *types: Any) -> Self:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*types)
        # Copies, which the user can't change under the compiled code.
        copies = [each if isinstance(each, jax.Array) else np.array(each) for each in closed.consts]
        structures = jax.tree.structure(types), jax.tree.structure(results)
        program = core.ClosedJaxpr(closed.jaxpr, copies)
        return cls(tracing.signature_of(closed), tracing.callbacks_in(closed), structures, program)

    def __call__(self, *arguments: Any) -> Any:
        return self.structures[1].unflatten(unstable.evaluate(self.program, *jax.tree.leaves(arguments)))


def own_loss(function: LossFunction) -> OwnLoss:
    """Wraps a user's loss to give its value and gradient. Tracing refuses one that gives no single number."""

    def loss(logits: jax.Array, goal: Goal) -> jax.Array:
        targets = [] if goal.target is None else [goal.target]
        if targets and "target" not in inspect.signature(function).parameters:
            raise InputError(f"With targets, the loss {_name(function)} must take (logits, label, target).")
        label = goal.label if goal.given is None else goal.given
        return _checked(function, "loss", logits, label, *targets).squeeze().astype(jnp.float32)

    return jax.value_and_grad(loss)


def traced_loss(function: LossFunction, classes: int, targeted: bool, one_hot: bool) -> TracedFunction:
    """Traces a user's loss, which gets one-hot labels if the user gave them in that form."""

    def loss(logits: jax.Array, goal: Goal) -> tuple[jax.Array, jax.Array]:
        given = jax.nn.one_hot(goal.label, classes, dtype=np.float32) if one_hot else None
        return own_loss(function)(logits, Goal(goal.label, goal.target, given))

    logits, label = jax.ShapeDtypeStruct((classes,), np.float32), jax.ShapeDtypeStruct((), np.int32)
    return TracedFunction.of(loss, logits, Goal(label, label if targeted else None))


@dataclasses.dataclass(frozen=True)
class GoalFunction:
    """A goal as a function of one image's row of outputs, and of its label."""

    value: Callable[[jax.Array, Any], jax.Array]
    name: str = dataclasses.field(compare=False)
    row_type: Any = dataclasses.field(compare=False, repr=False)
    label_type: Any = dataclasses.field(compare=False, repr=False)
    signature: str = ""  # a hash of what it computes, once it is `frozen`

    @classmethod
    def of(cls, function: Callable[..., Any], layout: OutputLayout, labels: Any) -> "GoalFunction":
        """Wraps a user's goal, and refuses one that doesn't give a single number with a gradient."""

        def value(row: jax.Array, label: Any) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return _checked(function, "goal", layout.read(row), label).reshape(()).astype(jnp.float32)

        label_type = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), labels)
        goal = cls(value, _name(function), jax.ShapeDtypeStruct((layout.width,), np.float32), label_type)
        goal._refuse_without_gradient()
        return goal

    def frozen(self) -> "GoalFunction":
        """Traces the goal with the values that it now closes over. Two that compute the same are equal."""
        value = TracedFunction.of(self.value, self.row_type, self.label_type)
        digest = hashlib.sha256(b"".join([value.signature.encode(), *map(array_bytes, value.program.consts)]))
        return dataclasses.replace(self, value=value, signature=digest.hexdigest())

    def measure(self, row: jax.Array, label: Any, direction: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the goal's value, its gradient, and the scale of its rounding error: Σ |slope · output|.

        If the gradient is zero or undefined, it is taken a little way along `direction` instead.
        """
        value, slopes = jax.value_and_grad(self.value)(row, label)
        sizes = jnp.abs(jnp.nan_to_num(row, posinf=0, neginf=0))
        nudge = _NUDGE * (sizes + jnp.where(sizes.any(), sizes.mean(), 1)) * direction
        is_telling = slopes.any() & jnp.isfinite(slopes).all()
        slopes = jnp.where(is_telling, slopes, jax.grad(self.value)(row + nudge, label))
        return value, slopes, jnp.nan_to_num(jnp.abs(slopes) * sizes, posinf=0).sum()

    def _refuse_without_gradient(self) -> None:
        def pulled_back(row: jax.Array, label: Any, slope: jax.Array) -> jax.Array:
            return jax.vjp(lambda row: self.value(row, label), row)[1](slope)[0]

        try:
            traced = jaxprs.pruned(jax.make_jaxpr(pulled_back)(self.row_type, self.label_type, np.float32(1)))
        except InputError:
            raise
        except Exception as error:  # as from a callback or a while loop
            raise InputError(NO_GRADIENT.format(name=self.name, where=f" ({first_line(error)})")) from error
        if not any(traced.invars[-1] in equation.invars for equation in traced.eqns):
            raise InputError(NO_GRADIENT.format(name=self.name, where=""))


def _checked(function: Callable[..., Any], noun: str, output: Any, *labels: Any) -> jax.Array:
    """Calls the user's "goal" or "loss" on one image's output, and refuses any result but one float."""
    subject = f"The {noun} {_name(function)}"
    try:
        value = function(output, *labels)
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"{subject} fails on one image's output, {_shapes(output)}, and its label, {_shapes(labels[0])}: "
            f"{first_line(error)}\nIt is called for one image at a time, under jit. So write it in "
            "jax.numpy, and not in NumPy or torch, even for a PyTorch model."
        ) from error
    if "torch.Tensor" in ancestors_of(value):
        raise InputError(f"{subject} returns a tensor. Write it in jax.numpy, even for a PyTorch model.")
    is_one_number = isinstance(value, jax.Array) and value.size == 1
    if is_one_number and jnp.issubdtype(value.dtype, jnp.floating):
        return value
    if is_one_number and noun == "goal" and not jnp.iscomplexobj(value):
        raise InputError(NO_GRADIENT.format(name=_name(function), where=f", since it returns {value.dtype}"))
    wanted = "is positive when the attack has won" if noun == "goal" else "rises as the attack gains"
    raise InputError(
        f"{subject} must return a scalar: one floating-point number that depends on one image's output, and "
        f"{wanted}. It returns {_shapes(value)}."
    )


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _shapes(tree: Any) -> str:
    shown = jax.tree.map(lambda x: f"{x.dtype} shaped {x.shape}" if hasattr(x, "shape") else x, tree)
    return str(shown).replace("'", "")
