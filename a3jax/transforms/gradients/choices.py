"""Finds the hard choices that a model makes once for each image: rankings, thresholds and roundings.

Each is called a *site*. `routes.py` forces them to go another way.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.transforms import graph, jaxprs
from a3jax.transforms.graph import Value

MOST_SITES = 12
RANKINGS = {"argmax", "argmin", "top_k", "sort"}
COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "lt_to": -1, "le_to": -1, "eq": 0, "ne": 0}
# Where the inputs that round to a level begin, measured from that level.
ROUNDINGS = {"floor": 0.0, "ceil": -1.0, "round": -0.5, "convert_element_type": 0.0}

_MOST_RANKS, _LEVELS_TRIED, _MOST_THRESHOLDS, _LONGEST_LOOP = 10, 4, 32, 8
_COPIES = graph.REARRANGEMENTS | {"stop_gradient"}


class Site(NamedTuple):
    """One hard choice. A ranking keeps `kept` options: the highest if `sign` is 1, and else the lowest."""

    equation: Any
    ranks: Sequence[int]  # the ranks of the options that are worth forcing in or out, the likeliest first
    kept: int = 1
    sign: int = 1


def opened(jaxpr: Any) -> Any:
    """Inlines calls, and scans that make choices, so that each choice is one equation for the batch."""
    size = jaxpr.invars[-2].aval.shape[0]

    def step(equation: Any, inputs: list[Any]) -> list[Any]:
        is_scan = equation.primitive.name == "scan"
        if is_scan and any(_may_choose(inner, size) for inner in jaxprs.with_nested(equation)):
            body, length = jaxprs.body(equation), equation.params["length"]
            constants, carry, stacks = jaxprs.scan_operands(equation, inputs)
            if not carry and stacks and length == size:  # a map over the images
                each = jax.vmap(functools.partial(_every_branch_of, body, constants))
                return jaxprs.interpret(jax.make_jaxpr(each)(*stacks), stacks, step)
            if carry and 0 < length <= _LONGEST_LOOP:
                return jaxprs.unrolled(equation, inputs, lambda turn: jaxprs.interpret(body, turn, step))
        return jaxprs.apply(equation, inputs)

    return _with_choosers_attached(jaxprs.pruned(jaxprs.retraced(jaxpr, step)))


def _may_choose(equation: Any, size: int) -> bool:
    name = equation.primitive.name
    if name in COMPARISONS:
        return Value(equation.invars[0]).is_float and equation.outvars[0].aval.size in (1, size)
    return name in RANKINGS or name == "cond"


def _every_branch_of(program: Any, shared: Sequence[Any], *own: Any) -> list[Any]:
    """Runs a program with each `cond` as a selection among the results of all its branches.

    `vmap` would do that too, but with a copy of the branches' weights for each image.
    """

    def step(equation: Any, inputs: list[Any]) -> list[Any]:
        if equation.primitive.name != "cond":
            return jaxprs.apply(equation, inputs)
        branches = [_every_branch_of(branch, inputs[1:]) for branch in jaxprs.inner_programs(equation)]
        return [jax.lax.select_n(inputs[0], *results) for results in zip(*branches, strict=True)]

    return jaxprs.interpret(program, [*shared, *own], step)


def _with_choosers_attached(jaxpr: Any) -> Any:
    """Drops each `stop_gradient` whose result only serves to choose. The true gradient never meets those."""
    differentiated, equations = set(jaxprs.variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not differentiated.isdisjoint(equation.outvars):
            differentiated.update(var for var in jaxprs.variables(equation.invars) if Value(var).is_float)
        elif equation.primitive.name == "stop_gradient":
            equation = equation.replace(primitive=jax.lax.copy_p)
        equations.append(equation)
    return jaxprs.edited(jaxpr, eqns=equations[::-1])


def find(jaxpr: Any) -> list[Site]:
    """The first `MOST_SITES` hard choices in a program that `opened` has prepared."""
    values, (logits,) = graph.read(jaxpr)
    size, classes = logits.aval.shape
    sites: list[Site] = []
    for value in values:
        name, equation = value.made_by, value.equation
        if not any(x.varies and x.is_float for x in value.inputs):
            continue
        if name in RANKINGS and value.array is equation.outvars[-1]:
            sites += _ranking_sites(value, size)
        elif name in COMPARISONS and _is_threshold(value, size, classes):
            sites.append(Site(equation, range(min(value.aval.size // size, _MOST_RANKS))))
        elif name in ROUNDINGS and value.aval.size == size and _rounds(value):
            sites.append(Site(equation, range(_LEVELS_TRIED)))
    return sites[:MOST_SITES]


def axis_of(ranking: Any) -> int:
    params = ranking.params
    return int(params["axes"][0] if "axes" in params else params.get("dimension", params.get("axis", -1)))


def _ranking_sites(places: Value, size: int) -> Iterator[Site]:
    scores = places.inputs[0]
    options = scores.aval.shape[axis_of(places.equation)]
    if not scores.is_float or scores.aval.size != size * options:
        return
    # A sort or a maximum of the scores themselves is continuous.
    sorts_scores = places.made_by == "sort" and scores is places.inputs[-1]
    if sorts_scores or _only_picks(places, scores.origin(_COPIES)):
        return
    for kept, sign in _boundaries(places, options):
        if 0 < kept < options:
            # With one winner, it loses whenever another option is chosen.
            yield Site(places.equation, range(int(kept == 1), min(options, _MOST_RANKS)), kept, sign)


def _boundaries(places: Value, options: int) -> list[tuple[int, int]]:
    """The (kept, sign) of each of a ranking's sites. For a sort, they are read from the slices after it."""
    if places.made_by != "sort":
        return [(places.equation.params.get("k", 1), -1 if places.made_by == "argmin" else 1)]
    axis, readers, first = axis_of(places.equation), places.readers, -1
    while len(readers) == 1 and readers[0].made_by in ("rev", "convert_element_type"):
        first = -first if axis in readers[0].equation.params.get("dimensions", ()) else first
        readers = readers[0].readers
    if not all(reader.made_by == "slice" for reader in readers):
        return [(kept, sign) for kept in (1, 2, 3) for sign in (-1, 1)]
    cuts = {each.equation.params[end][axis] for each in readers for end in ("start_indices", "limit_indices")}
    return [(cut, first) if 2 * cut <= options else (options - cut, -first) for cut in sorted(cuts)]


def _only_picks(places: Value, scores: Value) -> bool:
    """Whether these indices serve for nothing but to read the scores that gave them."""
    others = (x for x in places.readers if x.made_by != "gather" or x.inputs[0].origin(_COPIES) is not scores)
    return all(not reader.is_float and _only_picks(reader, scores) for reader in others)


def _is_threshold(result: Value, size: int, classes: int) -> bool:
    """Whether a comparison makes a few decisions for each image, and is not an activation or a guard."""
    left, right = result.inputs
    if size not in itertools.accumulate(result.aval.shape, operator.mul):
        return False
    if result.aval.size > size * max(classes, _MOST_THRESHOLDS) or left is right:
        return False
    if left.varies and right.varies:
        return True
    tested, limit = (left, right) if left.varies else (right, left)
    if not COMPARISONS[result.made_by] or not np.isfinite(limit.constant or 0):
        return False
    # A ReLU may be spelled with a comparison, and then passes on what it compared.
    gates = [result, *(reader for reader in result.readers if reader.made_by == "convert_element_type")]
    return not any(tested in reader.inputs for gate in gates for reader in gate.readers)


def _rounds(value: Value) -> bool:
    """Whether one of `ROUNDINGS` really rounds. A cast does if it makes integers of what isn't yet whole."""
    is_whole = value.inputs[0].origin(_COPIES).made_by in ("floor", "ceil", "round")
    to_integers = jnp.issubdtype(value.aval.dtype, jnp.integer)
    return value.made_by != "convert_element_type" or (to_integers and not is_whole)
