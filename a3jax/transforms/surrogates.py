"""Surrogate gradients for any model, by reinterpreting its jaxpr.

Every value stays exactly as the model computes it, and only derivatives change. Each image has two widths:

- `smoothing` is for ReLUs in any spelling, whose derivative becomes a ramp.
- `widening` is for all that can hide a gradient. Steps, rounding, casts, saturating and rippling functions
  get their secant, and a softmax gets a higher temperature. An index from an argmax, a top-k or a sort gets
  the derivative of a soft choice between it and its nearest rival. What has no derivative at all, such as a
  callback or a `while_loop`, counts as the identity if it keeps its input's shape.

With both at 0 the gradient is the model's own, with the user's own derivative rules.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.transforms import choices, jaxprs, secants

RELU = "ReLU"

_COMPARISONS = {name: sign for name, sign in choices.COMPARISONS.items() if sign}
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
    ranking: str = ""  # the operation, if it began at one

    @property
    def secant(self) -> jax.Array:
        """Something whose derivative is the secant."""
        rise = jnp.nan_to_num(
            self.high.astype(jnp.float32) - self.low.astype(jnp.float32), posinf=0, neginf=0
        )
        return _held(rise) * self.unit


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
    # If it has no derivative and follows from a hard choice: the operation that chose.
    chooser: str = ""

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
    return frozenset(_dry_run(jaxpr).replaced)


def blind_choices(jaxpr: Any, covered: Collection[Any]) -> frozenset[str]:
    """The names of the hard choices that get no derivative, but for those whose first result is `covered`."""
    return frozenset(_dry_run(jaxpr, covered).blind)


class _Findings(NamedTuple):
    replaced: set[str]
    blind: set[str]


def _dry_run(jaxpr: Any, covered: Collection[Any] = ()) -> _Findings:
    found = []

    def probe(*arguments: Any) -> Any:
        *weights, images, key = arguments

        def total(images: jax.Array) -> jax.Array:
            smoothing, widening = jnp.zeros((2, len(images)), jnp.float32)
            interpreter = _Interpreter(images, smoothing, widening, covered)
            found.append(_Findings(interpreter.replaced, interpreter.blind))
            return jnp.sum(interpreter.outputs(jaxpr, weights, key))

        return jax.grad(total)(images)

    jax.eval_shape(probe, *(jaxprs.plain_type(var.aval) for var in jaxpr.invars))
    return found[0]


class _Interpreter:
    def __init__(
        self, images: jax.Array, smoothing: jax.Array, widening: jax.Array, covered: Collection[Any] = ()
    ) -> None:
        self._images, self._smoothing, self._widening, self._covered = images, smoothing, widening, covered
        self.replaced: set[str] = set()
        self.blind: set[str] = set()

    def outputs(self, jaxpr: Any, weights: Sequence[Any], key: Any) -> Any:
        return self._run(jaxpr, [*map(_Value, weights), _Value(self._images, True), _Value(key)])[0].array

    def _run(self, program: Any, inputs: Sequence[_Value]) -> list[_Value]:
        return jaxprs.interpret(program, inputs, self._step, _Value)

    def _step(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, arrays = equation.primitive.name, [value.array for value in inputs]
        if not any(value.varies for value in inputs):
            return list(map(_Value, jaxprs.apply(equation, arrays)))
        if equation.params.get("name") == _EXEMPT:
            return [_Value(x, _is_float(x), equation, inputs) for x in jaxprs.apply(equation, arrays)]
        if name in jaxprs.CALLS or _is_relu_or_softmax(equation):
            return self._run(jaxprs.inner_programs(equation)[0], inputs)
        if name in ("scan", "cond"):
            self.blind.update(value.chooser for value in inputs if value.chooser)
            results = (self._scan if name == "scan" else self._cond)(equation, inputs)
            anchors = _anchors(inputs)
            return [
                _Value(x, True) if _is_float(x) else _Value(x, True, anchors=anchors, chooser=name)
                for x in results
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
        if name in choices.RANKINGS and inputs[0].has_derivative and not _is_float(results[-1]):
            return [*values[:-1], self._ranked(values[-1])]
        if len(values) == 1 and not opaque and (value := self._with_surrogate(values[0])):
            return [value]
        if opaque or not any(value.has_derivative for value in inputs):
            return list(map(self._bridged, values))
        return [self._with_choice(v) if _is_float(v.array) else self._bridged(v) for v in values]

    def _ranked(self, places: _Value) -> _Value:
        """A ranking's indices. Each one's interval reaches to the option nearest to taking its place."""
        name, params, scores = places.made_by, places.equation.params, places.inputs[0].array
        chosen = dataclasses.replace(places, anchors=_anchors(places.inputs), chooser=self._chooser(places))
        axis = choices.axis_of(places.equation)
        if not _is_float(scores) or scores.shape[axis] < 2:
            return chosen
        neighbours, unit = secants.ranking(
            scores if name in ("sort", "argmin") else -scores, axis, self._widening
        )
        if name == "sort":
            neighbours = jnp.take_along_axis(places.inputs[-1].array, neighbours, axis)
        else:
            count = params.get("k", 1)
            neighbours, unit = (
                lax.slice_in_dim(x, 0, count, axis=axis).reshape(places.array.shape)
                for x in (neighbours, unit)
            )
        return dataclasses.replace(
            chosen, interval=_Interval(places.array, neighbours.astype(places.array.dtype), unit, name)
        )

    def _chooser(self, value: _Value) -> str:
        """The hard choice behind a value that has no derivative. Guards against NaN and infinity are none."""
        name, inputs = value.made_by, value.inputs
        if value.equation.outvars[0] in self._covered:
            return ""
        if any(x.has_derivative for x in inputs) and not _is_float(value.array):
            if name in _COMPARISONS or name in choices.RANKINGS or name == "convert_element_type":
                return name
            if name in ("eq", "ne") and inputs[0] is not inputs[1] and all(x.varies for x in inputs):
                return name
        return next((x.chooser for x in inputs if x.chooser), "")

    def _with_choice(self, value: _Value) -> _Value:
        """A result that has a derivative, with that of any index or condition that it also depends on."""
        if any(x.made_by == "rem" for x in value.inputs):  # this only mends a remainder's sign
            return value
        if (interval := self._carried(value)) is None:
            self.blind.update(x.chooser for x in value.inputs if x.chooser)
            return value
        self.replaced.add(interval.ranking or "selections")
        return dataclasses.replace(value, array=secants.plus_derivative_of(value.array, interval.secant))

    def _with_surrogate(self, value: _Value) -> _Value | None:
        """The result of one equation with its surrogate, or None if it needs none."""
        name, inputs, result = value.made_by, value.inputs, value.array
        varying = [operand for operand in inputs if operand.varies]
        if any(jnp.issubdtype(jax.typeof(x.array).dtype, jnp.complexfloating) for x in (value, *inputs)):
            return None
        if not _is_float(result):
            interval = self._interval(value)
            return interval and dataclasses.replace(
                value, interval=interval, anchors=_anchors(inputs), chooser=self._chooser(value)
            )
        if jnp.ndim(result) > 1 and (choice := self._as_choice(value)):
            mixed = dataclasses.replace(value, array=secants.choice(result, *choice))
            return self._with_choice(mixed) if choice[-1] is self._widening else mixed
        if not any(operand.has_derivative for operand in inputs):
            if (interval := self._interval(value)) is None:
                return None
            # Reading a codebook at its nearest entry is closer to the identity than to any one swap.
            if interval.ranking and name == "gather" and _nearest(_anchors(inputs), jnp.shape(result)):
                return None
            self.replaced.add(interval.ranking or "steps and casts")
            return dataclasses.replace(value, array=secants.with_derivative_of(result, interval.secant))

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

        return None if any(operand.has_derivative for operand in inputs) else self._carried(value)

    def _carried(self, value: _Value) -> _Interval | None:
        """The interval of a value whose inputs have one."""
        name, inputs, shape = value.made_by, value.inputs, jnp.shape(value.array)
        carriers = [operand.interval for operand in inputs if operand.interval]
        if not carriers or len(value.equation.outvars) > 1:
            return None
        unit, ranking = carriers[0].unit, carriers[0].ranking
        if name in _REARRANGING:
            unit = value.equation.primitive.bind(unit, **value.equation.params)
        elif name == "gather" and not inputs[0].interval:  # a look-up, perhaps of a vector for each index
            unit = jnp.expand_dims(unit.mean(-1), value.equation.params["dimension_numbers"].offset_dims)
        if unit.ndim != len(shape) or any(a not in (1, b) for a, b in zip(unit.shape, shape, strict=True)):
            # Where a ranking's indices are merged, as into a mask, so are their units.
            shared = len(list(itertools.takewhile(bool, map(operator.eq, unit.shape, shape))))
            if not (ranking and shared):
                return None
            unit = unit.mean(range(shared, unit.ndim)).reshape(shape[:shared] + (1,) * (len(shape) - shared))
        low, high = (
            jaxprs.apply(value.equation, [x.interval[end] if x.interval else _held(x.array) for x in inputs])[
                0
            ]
            for end in (0, 1)
        )
        return _Interval(low, high, jnp.broadcast_to(unit, shape), ranking)

    def _bridged(self, value: _Value) -> _Value:
        """A value with no derivative gets that of the nearest earlier value of its shape, if there is one."""
        anchors = _anchors(value.inputs)
        alike = _is_float(value.array) and jnp.ndim(value.array) and _nearest(anchors, jnp.shape(value.array))
        if not alike:
            return dataclasses.replace(value, anchors=anchors, chooser=self._chooser(value))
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
        constants, first, stacks = jaxprs.scan_operands(equation, inputs)

        def turn(carry: Any, slices: Any) -> Any:
            sliced = [_Value(array, outer.varies) for array, outer in zip(slices, stacks, strict=True)]
            values = self._run(body, [*constants, *(_Value(a, _is_float(a)) for a in carry), *sliced])
            arrays = [value.array for value in values]
            return arrays[: len(first)], arrays[len(first) :]

        start, slices = ([value.array for value in part] for part in (first, stacks))
        carry, outputs = lax.scan(turn, start, slices, equation.params["length"], equation.params["reverse"])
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
