"""Takes the work that depends on the weights alone out of a program, to be done once.

The weights don't change during an evaluation, so flipped and transformed kernels, and batch norm's
factors, need not be computed at every step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from a3jax.transforms import jaxprs, unstable

# Like `jaxprs.Rule`, and also told which of the equation's inputs are frozen.
Rule = Callable[[Any, tuple[bool, ...]], Callable[..., Any] | None]

# After differentiation, a derivative rule is a plain call.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_ONCE = "_once"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How an array follows from the weights. Equal recipes give equal arrays, in whichever program."""

    step: Any  # a weight's number, a constant's bytes, or a primitive with its parameters
    inputs: tuple["Recipe", ...] = ()
    aval: Any = None
    source: Any = dataclasses.field(default=None, compare=False)  # the constant or the equation


def once(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Marks `function(weights, *settings)` as worth doing beforehand, even if its result is larger."""

    def _once(weights: jax.Array, settings: tuple[Any, ...]) -> jax.Array:
        return function(weights, *settings)

    jitted = jax.jit(_once, static_argnums=1)
    return lambda weights, *settings: jitted(weights, settings)


def split(
    function: Callable[..., Any], rule: Rule, weights: Sequence[Any], *others: Any
) -> tuple[Callable[..., Any], list[Recipe]]:
    """`function(weights, *others)` with `rule` applied, as a function of the recipes' arrays and `others`."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(list(weights), *others)
    variables = program.jaxpr.invars
    splitter = _Splitter(rule)
    recipes = [Recipe(place, aval=var.aval) for place, var in enumerate(variables[: len(weights)])]
    outputs = [splitter.live(x) for x in splitter.walk(program, [*recipes, *variables[len(weights) :]])]
    inputs = [*splitter.constants, *splitter.arguments.values(), *variables[len(weights) :]]
    rest = unstable.new_jaxpr(inputs, outputs, splitter.equations, program.effects)
    constants = list(splitter.constants.values())

    def call(prepared: Sequence[jax.Array], *others: Any) -> Any:
        results = unstable.evaluate(rest, *constants, *prepared, *jax.tree.leaves(others))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call, list(splitter.arguments)


def identity(recipe: Recipe, weights: Sequence[jax.Array]) -> Any:
    """A key under which to keep the recipe's array, for other programs that have the same weights."""
    if isinstance(recipe.step, int):
        return id(weights[recipe.step])
    return recipe.step, recipe.aval, *(identity(part, weights) for part in recipe.inputs)


def compute(recipe: Recipe, weights: Sequence[jax.Array]) -> Any:
    if isinstance(recipe.step, int):
        return weights[recipe.step]
    if not recipe.inputs:
        return recipe.source
    return jaxprs.apply(recipe.source, [compute(part, weights) for part in recipe.inputs])[0]


def with_nothing_frozen(rule: Rule) -> jaxprs.Rule:
    return lambda equation: rule(equation, (False,) * len(equation.invars))


class _Splitter:
    """Flattens calls. A value is a `Recipe` while it is frozen, and else a variable or a literal."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self.equations: list[Any] = []
        self.arguments: dict[Recipe, Any] = {}
        self.constants: dict[Any, Any] = {}

    def live(self, value: Any) -> Any:
        if isinstance(value, Recipe):
            return self.arguments.setdefault(value, core.Var(value.aval))
        return value

    def walk(self, program: Any, inputs: Sequence[Any], replace: bool = True) -> list[Any]:
        bare = getattr(program, "jaxpr", program)
        values = dict(zip(bare.invars, inputs, strict=True))
        for var, constant in zip(bare.constvars, getattr(program, "consts", ()), strict=True):
            values[var] = core.Var(var.aval)
            self.constants[values[var]] = constant

        def read(var: Any) -> Any:
            return var if isinstance(var, core.Literal) else values[var]

        for equation in bare.eqns:
            results = self._results(equation, list(map(read, equation.invars)), replace)
            values |= zip(equation.outvars, results, strict=True)
        return list(map(read, bare.outvars))

    def _results(self, equation: Any, inputs: list[Any], replace: bool) -> list[Any]:
        if _is_frozen(equation, inputs):
            step = equation.primitive, tuple(sorted(equation.params.items()))
            return [Recipe(step, tuple(map(_as_recipe, inputs)), equation.outvars[0].aval, equation)]
        if equation.primitive.name in _CALLS:
            return self.walk(jaxprs.inner_programs(equation)[0], inputs, replace)
        if replace:
            replacement = self._rule(equation, tuple(isinstance(value, Recipe) for value in inputs))
            if call := replacement and jaxprs.as_call(equation, replacement):
                return self._results(call, inputs, replace=False)
            equation = jaxprs.rewrite_within(equation, with_nothing_frozen(self._rule))
        outputs = [core.Var(var.aval) for var in equation.outvars]
        self.equations.append(equation.replace(invars=list(map(self.live, inputs)), outvars=outputs))
        return outputs


def _is_frozen(equation: Any, inputs: list[Any]) -> bool:
    recipes = [value for value in inputs if not isinstance(value, core.Literal)]
    if not recipes or not all(isinstance(value, Recipe) for value in recipes):
        return False
    if len(equation.outvars) != 1 or equation.effects or "callback" in equation.params:
        return False
    if equation.primitive.name == "optimization_barrier":
        return False
    if jaxprs.inner_programs(equation):
        return equation.params.get("name") == _ONCE
    # A broadcast is cheaper to redo than to read.
    return equation.outvars[0].aval.size <= sum(recipe.aval.size for recipe in recipes)


def _as_recipe(value: Any) -> Recipe:
    if isinstance(value, Recipe):
        return value
    return Recipe(np.asarray(value.val).tobytes(), aval=value.aval, source=value.val)
