"""Surrogate gradients for any model, by reinterpreting its jaxpr.

Every value stays exactly as the model computes it, and only derivatives change. Each image has two widths:

- `smoothing` is for ReLUs in any spelling, whose derivative becomes a ramp.
- `widening` is for all that can hide a gradient. Steps, rounding, casts, saturating and rippling functions
  get their secant (see `secants.py`), and a softmax gets a higher temperature. An index from an argmax, a
  top-k or a sort gets the derivative of a soft choice between it and its nearest rival. What has no
  derivative at all, such as a callback or a `while_loop`, counts as the identity if it keeps the shape.

With both at 0 the gradient is the model's own, with the user's own derivative rules.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from a3jax.transforms import graph, jaxprs
from a3jax.transforms.gradients import choices, secants

RELU = "ReLU"
EXEMPT = "without_surrogates"  # a jitted call of this name keeps its true derivative

_COMPARISONS = {name: sign for name, sign in choices.COMPARISONS.items() if sign}
# The functions that get their secant, each with its least δ. For rounding, the interval spans a whole step.
_UNARY = dict.fromkeys(("sign", "tanh", "logistic", "erf", "erfc", "atan", "sin", "cos", "rem"), 0.0)
_UNARY |= {"reduce_precision": 0.0, "custom_jvp_call": 0.0, "round": 0.5, "floor": 0.5, "ceil": 0.5}
_REARRANGING = graph.REARRANGEMENTS | {"slice"}
# These make a hard choice if they give integers or booleans. The last is `searchsorted`, from JAX 0.12.
_CHOOSERS = {*choices.COMPARISONS, *choices.RANKINGS, "convert_element_type", "call_hi_primitive"}
_BRIDGE_LENGTH = 8  # how many equations `_nearest` looks back
_PLUMBING = {"jit", "broadcast_in_dim", "convert_element_type"}


class _Interval(NamedTuple):
    """What an integer or a boolean becomes at the two ends of a secant's interval."""

    low: jax.Array
    high: jax.Array
    unit: jax.Array  # see `secants.per_unit`
    ranking: str = ""  # the name of the ranking that the value comes from, if any

    @property
    def secant(self) -> jax.Array:
        """An array whose derivative is the secant. Its value means nothing."""
        rise = self.high.astype(jnp.float32) - self.low.astype(jnp.float32)
        return _held(jnp.nan_to_num(rise, posinf=0, neginf=0)) * self.unit


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Value(graph.Value):
    """An array in the interpreter, with what is needed to give a derivative to discrete values."""

    interval: _Interval | None = None
    # For a value that depends on the images but has no derivative: the nearest earlier ones that have one.
    anchors: tuple["_Value", ...] = ()
    # If it has no derivative and follows from a hard choice: the operation that chose.
    chooser: str = ""

    @property
    def has_derivative(self) -> bool:
        return self.varies and not self.anchors

    def but(self, **changes: Any) -> "_Value":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class _Findings:
    routed: Collection[Any] = ()  # the equations that get a route (see `routes.py`), and so need no surrogate
    replaced: set[str] = dataclasses.field(default_factory=set)
    blind: set[str] = dataclasses.field(default_factory=set)  # see `blind_choices`


def run(
    jaxpr: Any, weights: Sequence[Any], images: jax.Array, key: Any, smoothing: Any, widening: Any
) -> Any:
    """Runs a model's jaxpr with surrogate gradients. Both widths have an entry for each image."""
    return _Interpreter(images, smoothing, widening, _Findings()).outputs(jaxpr, weights, key)


def replaced(jaxpr: Any) -> frozenset[str]:
    """The names of the operations that get a surrogate. Raises if the model then has no gradient."""
    return frozenset(_dry_run(jaxpr).replaced)


def blind_choices(jaxpr: Any, routed: Collection[Any]) -> frozenset[str]:
    """The names of the hard choices that get no derivative, leaving out the equations that are `routed`."""
    return frozenset(_dry_run(jaxpr, routed).blind)


def _dry_run(jaxpr: Any, routed: Collection[Any] = ()) -> _Findings:
    findings = _Findings(routed)

    def total(images: jax.Array, weights: Sequence[Any], key: Any) -> jax.Array:
        widths = jnp.zeros((2, len(images)), jnp.float32)
        return _Interpreter(images, widths[0], widths[1], findings).outputs(jaxpr, weights, key).sum()

    *weights, images, key = jaxprs.input_types(jaxpr)
    jax.eval_shape(jax.grad(total), images, weights, key)
    return findings


class _Interpreter:
    def __init__(
        self, images: jax.Array, smoothing: jax.Array, widening: jax.Array, found: _Findings
    ) -> None:
        self._images, self._smoothing, self._widening, self._found = images, smoothing, widening, found

    def outputs(self, jaxpr: Any, weights: Sequence[Any], key: Any) -> Any:
        return self._run(jaxpr, [*map(_Value, weights), _Value(self._images, True), _Value(key)])[0]

    def _run(self, program: Any, inputs: Sequence[_Value]) -> list[Any]:
        outputs = jaxprs.interpret(program, inputs, self._step, _opens, lambda _, array: _Value(array))
        return [value.array for value in outputs]

    def _step(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        name, arrays = equation.primitive.name, [value.array for value in inputs]
        if not any(value.varies for value in inputs):
            return list(map(_Value, jaxprs.apply(equation, arrays)))
        if equation.params.get("name") == EXEMPT:
            return [_Value(x, _is_inexact(x), equation, inputs) for x in jaxprs.apply(equation, arrays)]
        if name in ("scan", "cond"):
            self._found.blind.update(value.chooser for value in inputs if value.chooser)
            control = self._scan if name == "scan" else self._cond
            values = [_Value(result, True) for result in control(equation, inputs)]
            return [x if x.is_inexact else x.but(anchors=_anchors(inputs), chooser=name) for x in values]
        if jaxprs.is_users_rule(equation):
            return self._users_rule(equation, inputs)

        # A softmax stops the gradient of its maximum, which would cancel anyway.
        is_stopped = name == "stop_gradient" and not _is_maximum(inputs[0])
        opaque = is_stopped or name == "while" or ("callback" in equation.params and bool(equation.outvars))
        results = jaxprs.apply(equation, list(map(_held, arrays)) if opaque else arrays)
        values = [_Value(result, True, equation, inputs) for result in results]
        if name in choices.RANKINGS and inputs[0].has_derivative and not _is_inexact(results[-1]):
            return [*values[:-1], self._ranked(values[-1])]
        if len(values) == 1 and not opaque and (value := self._with_surrogate(values[0])):
            return [value]
        if opaque or not any(value.has_derivative for value in inputs):
            return list(map(self._bridged, values))
        return [self._with_choice(v) if v.is_inexact else self._bridged(v) for v in values]

    def _ranked(self, places: _Value) -> _Value:
        """Gives each index from a ranking an interval, which ends at the option nearest to replacing it."""
        name, params, scores = places.made_by, places.equation.params, places.inputs[0].array
        chosen, axis = self._without_derivative(places), choices.axis_of(places.equation)
        if not _is_inexact(scores) or scores.shape[axis] < 2:
            return chosen
        rising = scores if name in ("sort", "argmin") else -scores
        neighbours, unit = secants.ranking(rising, axis, self._widening)
        if name == "sort":
            neighbours = jnp.take_along_axis(places.inputs[-1].array, neighbours, axis)
        else:
            kept = (lax.slice_in_dim(x, 0, params.get("k", 1), axis=axis) for x in (neighbours, unit))
            neighbours, unit = (x.reshape(places.aval.shape) for x in kept)
        return chosen.but(interval=_Interval(places.array, neighbours.astype(places.aval.dtype), unit, name))

    def _without_derivative(self, value: _Value) -> _Value:
        return value.but(anchors=_anchors(value.inputs), chooser=self._chooser(value))

    def _chooser(self, value: _Value) -> str:
        """Names the hard choice behind a value with no derivative. Tests for NaN or infinity don't count."""
        name, inputs = value.made_by, value.inputs
        if value.equation in self._found.routed:
            return ""
        discretises = any(x.has_derivative for x in inputs) and not value.is_inexact
        is_guard = name in ("eq", "ne") and (inputs[0] is inputs[1] or not all(x.varies for x in inputs))
        if name in _CHOOSERS and discretises and not is_guard:
            return name
        return next((x.chooser for x in inputs if x.chooser), "")

    def _with_choice(self, value: _Value) -> _Value:
        """Adds to a result's own derivative the secant of any index or condition that it depends on."""
        if any(x.made_by == "rem" for x in value.inputs):  # this only mends a remainder's sign
            return value
        if (interval := self._carried(value)) is None:
            self._found.blind.update(x.chooser for x in value.inputs if x.chooser)
            return value
        self._found.replaced.add(interval.ranking or "selections")
        return value.but(array=secants.with_derivative_of(value.array, value.array + interval.secant))

    def _with_surrogate(self, value: _Value) -> _Value | None:
        """The result of one equation with its surrogate, or None if it needs none."""
        name, inputs, result = value.made_by, value.inputs, value.array
        varying = [operand for operand in inputs if operand.varies]
        if any(jnp.issubdtype(x.aval.dtype, jnp.complexfloating) for x in (value, *inputs)):
            return None
        if name in ("abs", "sign") and _is_sum_of_powers(inputs[0]):
            return None
        if not value.is_inexact:
            interval = self._interval(value)
            return interval and self._without_derivative(value).but(interval=interval)
        if jnp.ndim(result) > 1 and (choice := self._as_choice(value)):
            mixed = value.but(array=secants.choice(result, *choice))
            return self._with_choice(mixed) if choice[-1] is self._widening else mixed
        if not any(operand.has_derivative for operand in inputs):
            if (interval := self._interval(value)) is None:
                return None
            # Reading a codebook at its nearest entry is closer to the identity than to any one swap.
            if interval.ranking and name == "gather" and _nearest(_anchors(inputs), jnp.shape(result)):
                return None
            self._found.replaced.add(interval.ranking or "steps and casts")
            return value.but(array=secants.with_derivative_of(result, interval.secant))

        elementwise = len(varying) == 1 and varying[0].aval.shape == jnp.shape(result)
        if elementwise and name in _UNARY:
            self._found.replaced.add("smooth activations" if name == "custom_jvp_call" else name)

            def function(array: Any) -> Any:
                return jaxprs.apply(value.equation, [array if x.varies else x.array for x in inputs])[0]

            return value.but(array=secants.unary(function, varying[0].array, self._widening, _UNARY[name]))
        if softmax := graph.softmax_behind(value):
            self._found.replaced.add("softmax")
            return value.but(array=secants.softmax(result, softmax[0].array, softmax[1], self._widening))
        return None

    def _as_choice(self, value: _Value) -> tuple[Any, Any, Any, Any] | None:
        """Reads an operation as `where(a > 0, above, below)`. Returns (a, above, below, width), or None."""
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
                self._found.replaced.add("selections")
                return *choice, self._widening
        elif name == "mul":
            for gate, operand in (inputs, inputs[::-1]):
                if (tested := _comparison_behind(gate)) and operand in tested.inputs:
                    choice = _excess(tested), operand.array, 0
        if choice is None:
            return None
        self._found.replaced.add(RELU)
        return *choice, self._smoothing

    def _interval(self, value: _Value) -> _Interval | None:
        """Starts an interval where a float becomes discrete, and carries it through what follows."""
        name, inputs = value.made_by, value.inputs
        if name in _COMPARISONS and _comparison_behind(value):
            excess = jnp.broadcast_to(_excess(value), value.aval.shape)
            delta = secants.reach(excess, self._widening)
            return _Interval(excess - delta > 0, excess + delta > 0, secants.per_unit(excess, delta))
        if name == "convert_element_type" and inputs[0].has_derivative and not value.is_inexact:
            array = inputs[0].array
            delta = secants.at_least(secants.reach(array, self._widening), 0.5)
            # Within the range that the layer has anyway, since a cast or a table may misbehave beyond it.
            ends = (jnp.clip(array + side, array.min(), array.max()) for side in (-delta, delta))
            low, high = (jaxprs.apply(value.equation, [_held(end.astype(array.dtype))])[0] for end in ends)
            return _Interval(low, high, secants.per_unit(array, delta))
        return None if any(operand.has_derivative for operand in inputs) else self._carried(value)

    def _carried(self, value: _Value) -> _Interval | None:
        """Passes the inputs' intervals through an equation, by running it at their low and high ends."""
        name, inputs, shape = value.made_by, value.inputs, value.aval.shape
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
        ends = ([x.interval[end] if x.interval else _held(x.array) for x in inputs] for end in (0, 1))
        low, high = (jaxprs.apply(value.equation, end)[0] for end in ends)
        return _Interval(low, high, jnp.broadcast_to(unit, shape), ranking)

    def _bridged(self, value: _Value) -> _Value:
        """Gives a value with no derivative that of the nearest earlier value of its shape, as BPDA does."""
        shape = value.aval.shape
        if not (value.is_inexact and shape and (alike := _nearest(_anchors(value.inputs), shape))):
            return self._without_derivative(value)
        self._found.replaced.add(value.made_by)
        return value.but(array=secants.if_widened(alike.array, _held(value.array), self._widening))

    def _users_rule(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        """Keeps a user's derivative rule, but with widening differentiates the function behind it instead."""
        results = jaxprs.apply(equation, [value.array for value in inputs])
        if any("callback" in inner.params for inner in jaxprs.with_nested(equation)):  # it would run twice
            return [_Value(result, True) for result in results]
        self._found.replaced.add("your own derivative rules")
        return [
            _Value(secants.if_widened(behind, own, self._widening) if _is_inexact(own) else own, True)
            for own, behind in zip(results, self._run(jaxprs.body(equation), inputs), strict=True)
        ]

    def _scan(self, equation: Any, inputs: list[_Value]) -> list[Any]:
        constants, first, stacks = jaxprs.scan_operands(equation, inputs)

        def turn(carry: Any, slices: Any) -> Any:
            sliced = [_Value(array, outer.varies) for array, outer in zip(slices, stacks, strict=True)]
            carried = [_Value(array, _is_inexact(array)) for array in carry]
            arrays = self._run(jaxprs.body(equation), [*constants, *carried, *sliced])
            return arrays[: len(first)], arrays[len(first) :]

        start, slices = ([value.array for value in part] for part in (first, stacks))
        carry, outputs = lax.scan(turn, start, slices, equation.params["length"], equation.params["reverse"])
        return [*carry, *outputs]

    def _cond(self, equation: Any, inputs: list[_Value]) -> list[Any]:
        branches = jaxprs.inner_programs(equation)
        return lax.switch(inputs[0].array, [functools.partial(self._run, b, inputs[1:]) for b in branches])


def _anchors(inputs: Sequence[_Value]) -> tuple[_Value, ...]:
    """The nearest values with a derivative, at or before these inputs. One of each shape is kept."""
    found = [anchor for value in inputs if value.varies for anchor in value.anchors or (value,)]
    return tuple({anchor.aval.shape: anchor for anchor in reversed(found)}.values())


def _nearest(anchors: Sequence[_Value], shape: tuple[int, ...]) -> _Value | None:
    """The first value of this shape among the anchors or shortly before them, such as a codebook's input."""
    for _ in range(_BRIDGE_LENGTH):
        if alike := [anchor for anchor in anchors if anchor.aval.shape == shape]:
            return alike[0]
        anchors = list(dict.fromkeys(x for anchor in anchors for x in anchor.inputs if x.has_derivative))
    return None


def _comparison_behind(value: _Value) -> _Value | None:
    """The comparison of differentiable floats that made this value, perhaps through a cast, or None."""
    tested = value.origin(["convert_element_type"])
    return tested if tested.made_by in _COMPARISONS and any(x.has_derivative for x in tested.inputs) else None


def _is_maximum(value: _Value) -> bool:
    """Whether this is the maximum that a softmax or `logsumexp` subtracts, perhaps guarded against inf."""
    value = value.origin(_REARRANGING)
    if value.made_by == "select_n" and value.inputs[0].made_by == "is_finite":
        return _is_maximum(value.inputs[-1])
    return "reduce_max" in (value.made_by, *(x.made_by for x in value.inputs if value.made_by == "max"))


def _is_sum_of_powers(value: _Value) -> bool:
    """Whether this is a sum of exponentials, some perhaps masked.

    `logsumexp` takes the `abs` and `sign` of one. The sum is positive, so they need no surrogate.
    """
    total = value.origin(graph.MOVES)
    if total.made_by != "reduce_sum":
        return False
    (terms,) = total.inputs
    unmasked = terms.inputs[1:] if terms.made_by == "select_n" else [terms]
    return {x.made_by for x in unmasked if x.varies} == {"exp"}


def _excess(comparison: _Value) -> Any:
    """The difference between a comparison's sides, with the sign that is positive where it holds."""
    return _COMPARISONS[comparison.made_by] * (comparison.inputs[0].array - comparison.inputs[1].array)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


def _held(array: Any) -> Any:
    return lax.stop_gradient(array) if _is_inexact(array) else array


def _opens(equation: Any) -> bool:
    """Whether to interpret an equation's body: that of a call, or of JAX's own ReLU or softmax.

    Those two have derivative rules only for the kink or for speed, so nothing is lost by ignoring the rules.
    """
    if equation.primitive.name != "custom_jvp_call" or jaxprs.is_users_rule(equation):
        return jaxprs.is_call(equation) and equation.params.get("name") != EXEMPT
    inside = {inner.primitive.name for inner in jaxprs.equations(jaxprs.body(equation))} - _PLUMBING
    return inside <= {"max", "min"} or "reduce_sum" in inside
