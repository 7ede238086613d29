"""Surrogate gradients for any model, by reinterpreting its jaxpr.

Every value stays exactly as the model computes it, and only derivatives change. Each image has two widths:

- `smoothing` is for ReLUs in any spelling, whose derivative becomes a ramp.
- `widening` is for all that can hide a gradient. Steps, rounding, casts, saturating and rippling functions
  get their secant, and a softmax gets a higher temperature. What has no derivative at all, such as a callback
  or a `while_loop`, counts as the identity if it keeps its input's shape.

With both at 0 the gradient is the model's own, with the user's own derivative rules.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.transforms import jaxprs, secants

RELU = "ReLU"

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
# The functions that get their secant, each with its least reach. That of rounding spans one whole step.
_UNARY = dict.fromkeys(("round", "floor", "ceil"), 0.5) | dict.fromkeys(
    ("sign", "tanh", "logistic", "erf", "erfc", "atan", "sin", "cos", "reduce_precision"), 0.0
)
_REARRANGING = {"broadcast_in_dim", "reshape", "transpose", "squeeze", "slice", "rev", "copy", "copy_p"}
_BRIDGE_LENGTH = 8  # equations
_EXEMPT = "without_surrogates"
_PLUMBING = {"jit", "broadcast_in_dim", "convert_element_type"}


class _Interval(NamedTuple):
    """What an integer or a boolean becomes at the two ends of a secant's interval."""

    low: jax.Array
    high: jax.Array
    unit: jax.Array  # see `secants.per_unit`


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    array: Any
    varies: bool = False  # with the images
    # The equation that made it, and that equation's inputs.
    equation: Any = None
    inputs: Sequence["_Value"] = ()
    interval: _Interval | None = None
    # If it varies and has no derivative: the nearest values before it that have one.
    anchors: tuple["_Value", ...] = ()

    @property
    def has_derivative(self) -> bool:
        return self.varies and not self.anchors

    def origin(self, *skipped: str) -> "_Value":
        """The value from which only these primitives led to this one."""
        return self.inputs[0].origin(*skipped) if self.made_by in skipped else self

    @property
    def made_by(self) -> str:
        return "" if self.equation is None else str(self.equation.primitive.name)


def run(
    jaxpr: Any, weights: Sequence[Any], images: jax.Array, key: Any, smoothing: Any, widening: Any
) -> Any:
    """A model's outputs. Each width has an entry for each image."""
    return _Interpreter(images, smoothing, widening).outputs(jaxpr, weights, key)


def exempt(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that is about to be jitted as one that keeps its true derivative."""
    function.__name__ = _EXEMPT
    return function


def replaced(jaxpr: Any) -> frozenset[str]:
    """The names of the model's operations that get a surrogate. It raises if they give no gradient."""
    names: set[str] = set()

    def probe(*arguments: Any) -> Any:
        *weights, images, key = arguments

        def total(images: jax.Array) -> jax.Array:
            interpreter = _Interpreter(images, *jnp.zeros((2, len(images)), jnp.float32))
            outputs = interpreter.outputs(jaxpr, weights, key)
            names.update(interpreter.replaced)
            return jnp.sum(outputs)

        return jax.grad(total)(images)

    jax.eval_shape(probe, *(jaxprs.plain_type(var.aval) for var in jaxpr.invars))
    return frozenset(names)


class _Interpreter:
    def __init__(self, images: jax.Array, smoothing: jax.Array, widening: jax.Array) -> None:
        self._images, self._smoothing, self._widening = images, smoothing, widening
        self.replaced: set[str] = set()

    def outputs(self, jaxpr: Any, weights: Sequence[Any], key: Any) -> Any:
        return self._run(jaxpr, [*map(_Value, weights), _Value(self._images, True), _Value(key)])[0].array

    def _run(self, program: Any, inputs: Sequence[_Value]) -> list[_Value]:
        return jaxprs.interpret(program, inputs, self._step, _Value)

    def _step(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, arrays = equation.primitive.name, [value.array for value in inputs]
        if not any(value.varies for value in inputs):
            return list(map(_Value, jaxprs.apply(equation, arrays)))
        if equation.params.get("name") == _EXEMPT:
            return [_Value(array, True) for array in jaxprs.apply(equation, arrays)]
        if name in jaxprs.CALLS or _is_relu_or_softmax(equation):
            return self._run(jaxprs.inner_programs(equation)[0], inputs)
        if name in ("scan", "cond"):
            return [
                _Value(array, True)
                for array in (self._scan if name == "scan" else self._cond)(equation, inputs)
            ]
        if jaxprs.is_users_rule(equation):
            return self._users_rule(equation, inputs)

        opaque = name in ("while", "stop_gradient") or (
            "callback" in equation.params and bool(equation.outvars)
        )
        # A softmax stops the gradient of its maximum, which would cancel anyway.
        opaque &= not (name == "stop_gradient" and _is_maximum(inputs[0]))
        results = jaxprs.apply(equation, list(map(_held, arrays)) if opaque else arrays)
        values = [_Value(result, True, equation, inputs) for result in results]
        if len(values) == 1 and not opaque and (value := self._with_surrogate(values[0])):
            return [value]
        differentiable = not opaque and any(value.has_derivative for value in inputs)
        return [v if differentiable and _is_float(v.array) else self._bridged(v) for v in values]

    def _with_surrogate(self, value: _Value) -> _Value | None:
        """The result of one equation with its surrogate, or None if it needs none."""
        name, inputs, result = value.made_by, value.inputs, value.array
        varying = [operand for operand in inputs if operand.varies]
        if any(jnp.issubdtype(jax.typeof(x.array).dtype, jnp.complexfloating) for x in (value, *inputs)):
            return None
        if not _is_float(result):
            interval = self._interval(value)
            return interval and dataclasses.replace(value, interval=interval, anchors=_anchors(inputs))
        if jnp.ndim(result) > 1 and (choice := self._as_choice(value)):
            return dataclasses.replace(value, array=secants.choice(result, *choice))
        if not any(operand.has_derivative for operand in inputs):
            if (interval := self._interval(value)) is None:
                return None
            self.replaced.add("steps and casts")
            rise = jnp.nan_to_num(interval.high.astype(jnp.float32) - interval.low.astype(jnp.float32))
            return dataclasses.replace(
                value, array=secants.with_derivative_of(result, _held(rise) * interval.unit)
            )

        elementwise = len(varying) == 1 and jnp.shape(varying[0].array) == jnp.shape(result)
        if elementwise and (name in _UNARY or name in ("rem", "custom_jvp_call")):
            self.replaced.add(name if name not in jaxprs.RULES else "smooth activations")

            def function(array: Any) -> Any:
                return jaxprs.apply(value.equation, [array if x.varies else x.array for x in inputs])[0]

            array = secants.unary(function, varying[0].array, self._widening, _UNARY.get(name, 0))
            return dataclasses.replace(value, array=array)
        if name == "div" and inputs[0].made_by == "exp":
            total = inputs[1].origin(*_REARRANGING)
            if total.made_by == "reduce_sum" and total.inputs[0] is inputs[0]:
                self.replaced.add("softmax")
                logits, axes = inputs[0].inputs[0].array, total.equation.params["axes"]
                return dataclasses.replace(value, array=secants.softmax(result, logits, axes, self._widening))
        return None

    def _as_choice(self, value: _Value) -> tuple[Any, Any, Any, Any] | None:
        """An operation as (a, its value where a > 0, its value elsewhere, the width), if it chooses so."""
        name, inputs = value.made_by, value.inputs
        arrays = [operand.array for operand in inputs]
        # Neither a clip of the pixels themselves nor a softmax's floor under its maximum is an activation.
        if any(x.array is self._images or x.made_by == "reduce_max" for x in inputs):
            return None
        if not any(operand.has_derivative for operand in inputs):
            return None
        choice = None
        if name in ("max", "min"):
            choice = (arrays[0] - arrays[1]) * (1 if name == "max" else -1), arrays[0], arrays[1]
        elif name == "abs":
            choice = arrays[0], arrays[0], -arrays[0]
        elif name == "clamp":
            nearer = jnp.where(2 * arrays[1] < arrays[0] + arrays[2], arrays[0], arrays[2])
            choice = jnp.minimum(arrays[1] - arrays[0], arrays[2] - arrays[1]), arrays[1], nearer
        elif name == "select_n" and len(inputs) == 3 and (tested := _comparison_behind(inputs[0])):
            choice = _excess(tested), arrays[2], arrays[1]
            if not any(operand in tested.inputs for operand in inputs[1:]):
                self.replaced.add("selections")
                return *choice, self._widening
        elif name == "mul":
            for gate, operand in (inputs, inputs[::-1]):
                if (tested := _comparison_behind(gate)) and operand in tested.inputs:
                    choice = _excess(tested), operand.array, 0
        if choice is None:
            return None
        self.replaced.add(RELU)
        return *choice, self._smoothing

    def _interval(self, value: _Value) -> _Interval | None:
        """Starts an interval where a float becomes discrete, and carries it through what follows."""
        name, inputs = value.made_by, value.inputs

        def at(arrays: Sequence[Any]) -> Any:
            return jaxprs.apply(value.equation, arrays)[0]

        if name in _COMPARISONS and _comparison_behind(value):
            excess = jnp.broadcast_to(_excess(value), jnp.shape(value.array))
            delta = secants.reach(excess, self._widening)
            return _Interval(excess - delta > 0, excess + delta > 0, secants.per_unit(excess, delta))
        if name == "convert_element_type" and inputs[0].has_derivative and not _is_float(value.array):
            array, delta = inputs[0].array, secants.reach(inputs[0].array, self._widening)
            delta = jnp.where(delta > 0, jnp.maximum(delta, 0.5), 0)
            # Within the range that the layer has anyway, since a cast or a table may misbehave beyond it.
            ends = (
                jnp.clip(array + side, array.min(), array.max()).astype(array.dtype)
                for side in (-delta, delta)
            )
            low, high = (at([_held(end)]) for end in ends)
            return _Interval(low, high, secants.per_unit(array, delta))

        carriers = [operand.interval for operand in inputs if operand.interval]
        if not carriers or any(operand.has_derivative for operand in inputs):
            return None
        unit, shape = carriers[0].unit, jnp.shape(value.array)
        if name in _REARRANGING:
            unit = value.equation.primitive.bind(unit, **value.equation.params)
        elif (
            name == "gather" and not inputs[0].varies
        ):  # a look-up table, perhaps with a vector in each entry
            unit = unit[..., 0].reshape(*unit.shape[:-1], *[1] * (len(shape) - unit.ndim + 1))
        if unit.ndim != len(shape) or any(a not in (1, b) for a, b in zip(unit.shape, shape, strict=True)):
            return None
        low, high = (at([x.interval[end] if x.interval else x.array for x in inputs]) for end in (0, 1))
        return _Interval(low, high, jnp.broadcast_to(unit, shape))

    def _bridged(self, value: _Value) -> _Value:
        """A value with no derivative gets that of the nearest earlier value of its shape, if there is one."""
        anchors = _anchors(value.inputs)
        alike = _is_float(value.array) and jnp.ndim(value.array) and _nearest(anchors, jnp.shape(value.array))
        if not alike:
            return dataclasses.replace(value, anchors=anchors)
        self.replaced.add(value.made_by)
        return dataclasses.replace(
            value, array=secants.if_widened(alike.array, _held(value.array), self._widening)
        )

    def _users_rule(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        """The user's rule is an adaptive attack of its own. With widening, the function behind it is used."""
        (body,) = jaxprs.inner_programs(equation)
        results = jaxprs.apply(equation, [value.array for value in inputs])
        if any("callback" in inner.params for inner in jaxprs.equations(body)):  # it would run twice
            return [_Value(result, True) for result in results]
        self.replaced.add("your own derivative rules")
        return [
            _Value(
                secants.if_widened(inner.array, result, self._widening) if _is_float(result) else result, True
            )
            for result, inner in zip(results, self._run(body, inputs), strict=True)
        ]

    def _scan(self, equation: Any, inputs: list[_Value]) -> list[Any]:
        (body,) = jaxprs.inner_programs(equation)
        inner = jaxprs.bare(body)
        # What is stacked has one more axis outside the loop than within it.
        stacked = sum(
            a.aval.shape != b.aval.shape for a, b in zip(equation.invars, inner.invars, strict=True)
        )
        carried = sum(
            a.aval.shape == b.aval.shape for a, b in zip(equation.outvars, inner.outvars, strict=True)
        )
        first, last = len(inputs) - stacked - carried, len(inputs) - stacked

        def turn(carry: Any, slices: Any) -> Any:
            sliced = [_Value(array, outer.varies) for array, outer in zip(slices, inputs[last:], strict=True)]
            values = self._run(body, [*inputs[:first], *(_Value(a, _is_float(a)) for a in carry), *sliced])
            return [value.array for value in values[:carried]], [value.array for value in values[carried:]]

        carry, stacks = ([value.array for value in part] for part in (inputs[first:last], inputs[last:]))
        carry, outputs = lax.scan(turn, carry, stacks, equation.params["length"], equation.params["reverse"])
        return [*carry, *outputs]

    def _cond(self, equation: Any, inputs: list[_Value]) -> list[Any]:
        def branch(program: Any) -> Callable[[], list[Any]]:
            return lambda: [value.array for value in self._run(program, inputs[1:])]

        return lax.switch(inputs[0].array, list(map(branch, jaxprs.inner_programs(equation))))


def _anchors(inputs: Sequence[_Value]) -> tuple[_Value, ...]:
    """The nearest values with a derivative behind these: one of each shape."""
    found = [anchor for value in inputs if value.varies for anchor in value.anchors or (value,)]
    return tuple({jnp.shape(anchor.array): anchor for anchor in reversed(found)}.values())


def _nearest(anchors: Sequence[_Value], shape: tuple[int, ...]) -> _Value | None:
    """The first value of this shape among the anchors or just before them, as with a codebook."""
    for _ in range(_BRIDGE_LENGTH):
        if alike := [anchor for anchor in anchors if jnp.shape(anchor.array) == shape]:
            return alike[0]
        anchors = list(dict.fromkeys(x for anchor in anchors for x in anchor.inputs if x.has_derivative))
    return None


def _comparison_behind(value: _Value) -> _Value | None:
    """The comparison of differentiable floats that this is, or is a cast of."""
    tested = value.origin("convert_element_type")
    return tested if tested.made_by in _COMPARISONS and any(x.has_derivative for x in tested.inputs) else None


def _is_maximum(value: _Value) -> bool:
    value = value.origin(*_REARRANGING)
    return "reduce_max" in (value.made_by, *(x.made_by for x in value.inputs if value.made_by == "max"))


def _excess(comparison: _Value) -> Any:
    """What is positive where the comparison holds."""
    return _COMPARISONS[comparison.made_by] * (comparison.inputs[0].array - comparison.inputs[1].array)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


def _held(array: Any) -> Any:
    return lax.stop_gradient(array) if _is_float(array) else array


def _is_relu_or_softmax(equation: Any) -> bool:
    """JAX gives these rules of their own only for the kink or for speed."""
    if equation.primitive.name != "custom_jvp_call" or jaxprs.is_users_rule(equation):
        return False
    inside = {
        inner.primitive.name for inner in jaxprs.equations(jaxprs.inner_programs(equation)[0])
    } - _PLUMBING
    return inside <= {"max", "min"} or "reduce_sum" in inside
