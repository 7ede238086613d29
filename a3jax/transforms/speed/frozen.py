"""Takes the work that depends on the weights alone out of a program, to be done once.

The weights don't change during an evaluation, so flipped and transformed kernels, and batch norm's
factors, need not be computed at every step. Such a value is *frozen*, and its `Recipe` computes it.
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
_CALLS = {"jit", "closed_call", *jaxprs.DERIVATIVE_RULES}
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
    marked = jaxprs.named(_ONCE, lambda weights, settings: function(weights, *settings))
    jitted = jax.jit(marked, static_argnums=1)
    return lambda weights, *settings: jitted(weights, settings)


def split(
    function: Callable[..., Any], rule: Rule, weights: Sequence[Any], *others: Any
) -> tuple[Callable[..., Any], list[Recipe]]:
    """Applies `rule` to `function(weights, *others)`, and splits off the work on the weights.

    Returns the rest, as `call(prepared, *others)`, and the recipes of the arrays that `prepared` must hold.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(list(weights), *others)
    program, recipes = _with_recipes(traced, len(weights))

    def for_live_work(equation: Any) -> Callable[..., Any] | None:
        is_frozen = tuple(isinstance(var, core.Var) and var in recipes for var in equation.invars)
        return rule(equation, is_frozen) if recipes.keys().isdisjoint(equation.outvars) else None

    # The faster forms bring work of their own on the weights.
    program, recipes = _with_recipes(jaxprs.rewrite(program, for_live_work), len(weights))
    live = [equation for equation in program.eqns if recipes.keys().isdisjoint(equation.outvars)]
    atoms = [*(var for equation in live for var in equation.invars), *program.outvars]
    read = {var: recipes[var] for var in jaxprs.variables(atoms) if var in recipes}
    rest = jaxprs.edited(program, invars=[*read, *program.invars[len(weights) :]], eqns=live)
    places = {recipe: place for place, recipe in enumerate(dict.fromkeys(read.values()))}

    def call(prepared: Sequence[jax.Array], *others: Any) -> Any:
        arrays = [prepared[places[recipe]] for recipe in read.values()]
        results = unstable.evaluate(rest, *arrays, *jax.tree.leaves(others))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call, list(places)


def identity(recipe: Recipe, weights: Sequence[jax.Array]) -> Any:
    """A key for caching the recipe's array, so that other programs with the same weights can share it."""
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


def _with_recipes(program: Any, weights: int) -> tuple[Any, dict[Any, Recipe]]:
    """The program with its calls opened, and the recipe of each variable that is frozen."""
    program = jaxprs.inlined(program, lambda e: e.primitive.name in _CALLS and e.params.get("name") != _ONCE)
    recipes = {var: Recipe(place, aval=var.aval) for place, var in enumerate(program.invars[:weights])}

    def recipe_of(var: Any) -> Recipe:
        if isinstance(var, core.Literal):
            return Recipe(np.asarray(var.val).tobytes(), aval=var.aval, source=var.val)
        return recipes[var]

    for equation in program.eqns:
        inputs = jaxprs.variables(equation.invars)
        if inputs and all(var in recipes for var in inputs) and _is_worth_freezing(equation):
            step, (result,) = (equation.primitive, tuple(sorted(equation.params.items()))), equation.outvars
            recipes[result] = Recipe(step, tuple(map(recipe_of, equation.invars)), result.aval, equation)
    return program, recipes


def _is_worth_freezing(equation: Any) -> bool:
    if len(equation.outvars) != 1 or equation.effects or "callback" in equation.params:
        return False
    if jaxprs.inner_programs(equation) or equation.primitive.name == "optimization_barrier":
        return equation.params.get("name") == _ONCE
    # A broadcast is cheaper to redo than to read.
    return equation.outvars[0].aval.size <= sum(var.aval.size for var in jaxprs.variables(equation.invars))
