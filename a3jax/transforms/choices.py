"""Finds the hard choices that a model makes once for each image: rankings, thresholds and roundings."""

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.transforms import jaxprs

MOST_SITES = 12
RANKINGS = {"argmax", "argmin", "top_k", "sort"}
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "lt_to": -1, "le_to": -1, "eq": 0, "ne": 0}
# Where the inputs that round to a level begin, measured from that level.
ROUNDINGS = {"floor": 0.0, "ceil": -1.0, "round": -0.5, "convert_element_type": 0.0}

_MOST_RANKS, _LEVELS_TRIED, _MOST_THRESHOLDS, _LONGEST_LOOP = 10, 4, 32, 8
_COPIES = {"stop_gradient", "reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "copy"}


class Site(NamedTuple):
    """One choice. In a ranking, the `kept` options at one end are chosen: the highest if `sign` is 1."""

    equation: Any
    ranks: Sequence[int]  # those whose fate is worth reversing, the likeliest first
    kept: int = 1
    sign: int = 1


def opened(jaxpr: Any) -> Any:
    """With its calls opened, and its loops too if they choose, so that a choice is made for a whole batch."""
    size = jaxpr.invars[-2].aval.shape[0]

    def step(equation: Any, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name in jaxprs.CALLS:
            return jaxprs.interpret(jaxprs.inner_programs(equation)[0], inputs, step)
        if name != "scan" or not any(
            _may_choose(e, size) for e in jaxprs.equations(equation.params["jaxpr"])
        ):
            return jaxprs.apply(equation, inputs)
        body, length = equation.params["jaxpr"], equation.params["length"]
        constants, carry, stacks = jaxprs.scan_operands(equation, inputs)
        if not carry and stacks and length == size:  # a map over the images
            each = jax.vmap(lambda *rows: jaxprs.interpret(body, [*constants, *rows], _taking_every_branch))
            return jaxprs.interpret(jax.make_jaxpr(each)(*stacks), stacks, step)
        if not carry or not 0 < length <= _LONGEST_LOOP:
            return jaxprs.apply(equation, inputs)
        turns: list[Any] = [None] * length
        for turn in reversed(range(length)) if equation.params["reverse"] else range(length):
            results = jaxprs.interpret(body, [*constants, *carry, *(stack[turn] for stack in stacks)], step)
            carry, turns[turn] = results[: len(carry)], results[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*turns, strict=True))]

    return _with_choosers_attached(jaxprs.pruned(jaxprs.reinterpreted(jaxpr, step)))


def _with_choosers_attached(jaxpr: Any) -> Any:
    """Without the `stop_gradient`s whose results only serve to choose. The true gradient never meets them."""
    differentiated, equations = {var for var in jaxpr.outvars if isinstance(var, core.Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not differentiated.isdisjoint(equation.outvars):
            differentiated.update(
                var for var in equation.invars if isinstance(var, core.Var) and _is_float(var)
            )
        elif equation.primitive.name == "stop_gradient":
            equation = equation.replace(primitive=jax.lax.copy_p)
        equations.append(equation)
    return jaxprs.edited(jaxpr, eqns=equations[::-1])


def _taking_every_branch(equation: Any, inputs: list[Any]) -> list[Any]:
    """`vmap` would do so too, but with a copy of the branches' weights for each image."""
    name, programs = equation.primitive.name, jaxprs.inner_programs(equation)
    if name in jaxprs.CALLS:
        return jaxprs.interpret(programs[0], inputs, _taking_every_branch)
    if name != "cond":
        return jaxprs.apply(equation, inputs)
    branches = [jaxprs.interpret(program, inputs[1:], _taking_every_branch) for program in programs]
    return [jax.lax.select_n(inputs[0], *results) for results in zip(*branches, strict=True)]


def _may_choose(equation: Any, size: int) -> bool:
    name = equation.primitive.name
    if name in COMPARISONS:
        return _is_float(equation.invars[0]) and equation.outvars[0].aval.size in (1, size)
    return name in RANKINGS or name == "cond"


def find(jaxpr: Any) -> list[Site]:
    """The first sites of an opened program."""
    return list(itertools.islice(_Graph(jaxpr).sites(), MOST_SITES))


def axis_of(ranking: Any) -> int:
    params = ranking.params
    return int(params["axes"][0] if "axes" in params else params.get("dimension", params.get("axis", -1)))


class _Graph:
    def __init__(self, jaxpr: Any) -> None:
        self._equations, (self._size, *_) = jaxpr.eqns, jaxpr.invars[-2].aval.shape
        self._classes = jaxpr.outvars[0].aval.shape[1]
        self._varying = {jaxpr.invars[-2]}
        self._makers: dict[Any, Any] = {}
        self._readers: dict[Any, list[Any]] = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            self._makers |= dict.fromkeys(equation.outvars, equation)
            for var in filter(self._varies, equation.invars):
                self._readers[var].append(equation)
                self._varying.update(equation.outvars)

    def sites(self) -> Iterator[Site]:
        for equation in self._equations:
            name = equation.primitive.name
            if not any(self._varies(var) and _is_float(var) for var in equation.invars):
                continue
            if name in RANKINGS:
                yield from self._ranking_sites(equation)
            elif name in COMPARISONS and self._is_threshold(equation):
                yield Site(equation, range(min(equation.outvars[0].aval.size // self._size, _MOST_RANKS)))
            elif name in ROUNDINGS and self._rounds_one_number(equation):
                yield Site(equation, range(_LEVELS_TRIED))

    def _varies(self, var: Any) -> bool:
        return isinstance(var, core.Var) and var in self._varying

    def _ranking_sites(self, equation: Any) -> Iterator[Site]:
        scores, places = equation.invars[0], equation.outvars[-1]
        options = scores.aval.shape[axis_of(equation)]
        is_sort = equation.primitive.name == "sort"
        if (
            not _is_float(scores)
            or scores.aval.size != self._size * options
            or (is_sort and scores is equation.invars[-1])
        ):
            return
        if self._only_picks(places, self._original(scores)):  # a maximum or a sort, which is continuous
            return
        for kept, sign in self._boundaries(equation, options):
            if 0 < kept < options:
                # With one winner, it loses whenever another option is chosen.
                yield Site(equation, range(int(kept == 1), min(options, _MOST_RANKS)), kept, sign)

    def _boundaries(self, ranking: Any, options: int) -> list[tuple[int, int]]:
        """How many options are kept, and at which end. For a sort, the slice that follows it tells."""
        name, axis = ranking.primitive.name, axis_of(ranking)
        if name != "sort":
            return [(ranking.params.get("k", 1), -1 if name == "argmin" else 1)]
        readers, first = self._readers[ranking.outvars[-1]], -1
        while len(readers) == 1 and readers[0].primitive.name in ("rev", "convert_element_type"):
            first = -first if axis in readers[0].params.get("dimensions", ()) else first
            readers = self._readers[readers[0].outvars[0]]
        if not all(reader.primitive.name == "slice" for reader in readers):
            return [(kept, sign) for kept in (1, 2, 3) for sign in (-1, 1)]
        cuts = {reader.params[end][axis] for reader in readers for end in ("start_indices", "limit_indices")}
        return [(cut, first) if 2 * cut <= options else (options - cut, -first) for cut in sorted(cuts)]

    def _only_picks(self, places: Any, scores: Any) -> bool:
        """Whether these indices serve for nothing but to read the scores that gave them."""
        for reader in self._readers[places]:
            if reader.primitive.name == "gather" and self._original(reader.invars[0]) is scores:
                continue
            if any(_is_float(var) or not self._only_picks(var, scores) for var in reader.outvars):
                return False
        return True

    def _original(self, var: Any) -> Any:
        while self._varies(var) and var in self._makers and self._makers[var].primitive.name in _COPIES:
            var = self._makers[var].invars[0]
        return var

    def _is_threshold(self, equation: Any) -> bool:
        (left, right), result = equation.invars, equation.outvars[0]
        if self._size not in itertools.accumulate(result.aval.shape, operator.mul):
            return False
        if result.aval.size > self._size * max(self._classes, _MOST_THRESHOLDS) or left is right:
            return False
        if self._varies(left) and self._varies(right):
            return True
        if any(isinstance(var, core.Literal) and not np.isfinite(var.val).all() for var in (left, right)):
            return False
        # A ReLU may be spelled with a comparison, and then passes on what it compared.
        tested = left if self._varies(left) else right
        readers = [*self._readers[result]]
        casts = [reader for reader in readers if reader.primitive.name == "convert_element_type"]
        readers += [reader for cast in casts for reader in self._readers[cast.outvars[0]]]
        is_activation = any(var is tested for reader in readers for var in reader.invars)
        return bool(COMPARISONS[equation.primitive.name]) and not is_activation

    def _rounds_one_number(self, equation: Any) -> bool:
        (value,), (result,) = equation.invars, equation.outvars
        if equation.primitive.name == "convert_element_type":
            maker = self._makers.get(self._original(value))
            is_whole = maker and maker.primitive.name in ("floor", "ceil", "round")
            if is_whole or not jnp.issubdtype(result.aval.dtype, jnp.integer):
                return False
        return bool(result.aval.size == self._size)


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.floating)
