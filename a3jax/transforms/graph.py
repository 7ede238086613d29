"""A program as a graph of values, in which to look for patterns."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.transforms import jaxprs

# Primitives that only pass on their first input's entries: in the same order, or in any order.
RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "copy"}
REARRANGEMENTS = RESHAPES | {"transpose", "rev"}
# Primitives that change only an array's type or placement.
CASTS = {"convert_element_type", "copy", "sharding_constraint", "reshard", "pvary"}
MOVES = REARRANGEMENTS | CASTS | {"slice", "dynamic_slice", "gather"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An array in a model, with the equation that made it and that equation's inputs."""

    array: Any  # in a `Graph`, the program's variable or literal for it
    varies: bool = False  # whether it depends on the images
    equation: Any = None
    inputs: Sequence[Any] = ()  # values of the same class
    readers: list["Value"] = dataclasses.field(default_factory=list)  # the values that are made from it

    @property
    def made_by(self) -> str:
        return "" if self.equation is None else str(self.equation.primitive.name)

    @property
    def aval(self) -> Any:
        return self.array.aval if isinstance(self.array, core.Var | core.Literal) else jax.typeof(self.array)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_inexact(self) -> bool:
        """Whether it is a float or a complex number, and so can have a derivative."""
        return jnp.issubdtype(self.aval.dtype, jnp.inexact)

    @property
    def constant(self) -> float | None:
        """The number that fills the whole array, or None if it is not known to be a constant."""
        source = self.origin(MOVES)
        is_number = isinstance(source.array, core.Literal) and not source.aval.shape
        return float(np.float32(np.real(source.array.val))) if is_number else None

    def origin(self, skipped: Collection[str]) -> Any:
        """Walks back through the `skipped` primitives, and returns the first value made by anything else."""
        return self.inputs[0].origin(skipped) if self.made_by in skipped else self


class Graph(NamedTuple):
    values: list[Value]  # the results of the equations, in order
    outputs: list[Value]


def read(program: Any, varying: slice = slice(-2, -1)) -> Graph:
    """Builds a program's graph. A call, such as a `jit`, stays one equation.

    `varying` picks the inputs that count as varying. The default picks a model's images.
    """
    values: list[Value] = []

    def step(equation: Any, inputs: list[Value]) -> list[Value]:
        results = [Value(var, any(x.varies for x in inputs), equation, inputs) for var in equation.outvars]
        for operand in inputs:
            operand.readers.extend(results)
        values.extend(results)
        return results

    inputs = [Value(var, var in program.invars[varying]) for var in program.invars]
    return Graph(values, jaxprs.interpret(program, inputs, step, None, lambda var, _: Value(var)))


def softmax_behind(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """Matches the value against exp(z) / Σ exp(z), and returns z and the axes of the sum, or None."""
    if value.made_by != "div" or value.inputs[0].made_by != "exp":
        return None
    powers, total = value.inputs[0], value.inputs[1].origin(RESHAPES | CASTS)
    if total.made_by != "reduce_sum" or total.inputs[0] is not powers:
        return None
    return powers.inputs[0], tuple(total.equation.params["axes"])
