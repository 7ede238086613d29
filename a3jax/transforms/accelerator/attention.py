"""Finds softmax(q·k)·v in a traced model, however it is spelled, and hands it to cuDNN's fused kernel.

That kernel works in bfloat16 and never stores the scores. Attention with a mask, a bias or dropout is left
as it is, and so is any whose heads the kernel doesn't take.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from a3jax.transforms import jaxprs, precision, surrogates
from a3jax.transforms.tracing import first_line

FUSED = "Attention ran as one fused kernel, whose softmax has no surrogate gradient."

_MULTIPLE = 8  # of the heads' width, and of the tokens after padding
_WIDEST_HEAD = 128
_FEWEST_TOKENS = 16  # with fewer, the scores are too small to matter
_MOST_SEQUENCES = 65_535  # the limit of a CUDA grid
_REGROUPING = {"reshape", "squeeze", "broadcast_in_dim"}

# For each axis of an array, the axes of the scores that are merged in it. Those of length 1 are left out.
_Axes = list[tuple[int, ...]]
_Makers = dict[Any, Any]  # from each variable to the equation that made it


class _Attention(NamedTuple):
    """Axes are numbered as in the scores."""

    scoring: Any  # the product of queries and keys
    scales: list[Any]  # the equations that multiply or divide the scores by a number
    mixing: Any  # the product of the weights and the values
    weights_side: int  # which of its operands the weights are
    weights_axes: _Axes
    batch: list[int]
    query_axis: int
    key_axis: int


def is_fused_on(device: Any) -> bool:
    """cuDNN has the kernel for NVIDIA's GPUs from the A100 on. A CPU acts it out."""
    return device.platform == "cpu" or precision.cuda_capability(device) >= precision.BFLOAT16_CAPABILITY


def fused(program: Any, device: Any, notes: set[str]) -> Any:
    """The program with each attention that it can take in one call. `notes` gets lines for the report."""
    makers = _makers(program)

    def replaced(equation: Any) -> Any:
        found = _attention_ending_in(equation, makers)
        call = found and _as_call(found, device, notes)
        return call or jaxprs.with_inner_programs(equation, lambda inner: fused(inner, device, notes))

    equations = [e if jaxprs.is_users_rule(e) else replaced(e) for e in program.eqns]
    if all(new is old for new, old in zip(equations, program.eqns, strict=True)):
        return program
    return jaxprs.pruned(jaxprs.edited(program, eqns=equations))


def _makers(program: Any) -> _Makers:
    return {var: equation for equation in program.eqns for var in equation.outvars}


def _maker(var: Any, makers: _Makers, *names: str) -> Any | None:
    """The equation that made a variable, if it has one of these primitives."""
    equation = None if isinstance(var, core.Literal) else makers.get(var)
    return equation if equation and equation.primitive.name in names else None


def _attention_ending_in(mixing: Any, makers: _Makers) -> _Attention | None:
    if mixing.primitive.name != "dot_general":
        return None
    for side in (0, 1):
        weights, after = _before_moves(mixing.invars[side], makers)
        if softmax := _softmax_behind(weights, makers):
            scores, before = _before_moves(softmax[0], makers)
            scoring = _maker(scores, makers, "dot_general")
            return scoring and _with_axes(scoring, before, softmax[1], after, mixing, side)
    return None


def _before_moves(var: Any, makers: _Makers) -> tuple[Any, list[Any]]:
    """The variable that was only rearranged, cast or scaled to give this one, and those steps in order."""
    steps: list[Any] = []
    names = *_REGROUPING, "transpose", "convert_element_type", "mul", "div", "add"
    while equation := _maker(var, makers, *names):
        name = equation.primitive.name
        source, *others = sorted(equation.invars, key=lambda operand: -operand.aval.size)
        if source.aval.size != var.aval.size or not jnp.issubdtype(source.aval.dtype, jnp.floating):
            break
        reorders = name == "reshape" and equation.params["dimensions"]
        is_reciprocal = name == "div" and source is not equation.invars[0]
        if reorders or is_reciprocal or any(other.aval.size > 1 for other in others):
            break
        var = source
        steps.insert(0, equation)
    return var, steps


def _softmax_behind(var: Any, makers: _Makers) -> tuple[Any, int] | None:
    """If the variable is a softmax over one axis, its input and that axis."""
    call = _maker(var, makers, "jit", "custom_jvp_call")
    if call and len(call.outvars) == 1 and not jaxprs.is_users_rule(call):
        body = jaxprs.bare(jaxprs.inner_programs(call)[0])
        within = _softmax_behind(body.outvars[0], _makers(body))
        if within and within[0] in body.invars:
            return call.invars[body.invars.index(within[0])], within[1]
    quotient = _maker(var, makers, "div")
    powers = quotient and _maker(quotient.invars[0], makers, "exp")
    if not (quotient and powers):
        return None
    total = quotient.invars[1]
    while regrouping := _maker(total, makers, *_REGROUPING):
        total = regrouping.invars[0]
    summing = _maker(total, makers, "reduce_sum")
    if not summing or summing.invars[0] is not quotient.invars[0] or len(summing.params["axes"]) != 1:
        return None
    (axis,), logits = summing.params["axes"], powers.invars[0]
    kept = tuple(1 if place == axis else n for place, n in enumerate(var.aval.shape))
    if quotient.invars[1].aval.shape != kept:
        return None
    # Whatever is taken from all of a row's logits alike changes nothing.
    shift = _maker(logits, makers, "sub")
    return shift.invars[0] if shift and shift.invars[1].aval.shape == kept else logits, axis


def _with_axes(
    scoring: Any, before: Sequence[Any], axis: int, after: Sequence[Any], mixing: Any, side: int
) -> _Attention | None:
    """Follows the scores' axes through the steps before and after the softmax, and checks their roles."""
    if any(len(step.invars) > 1 for step in after):
        return None
    sizes = scoring.outvars[0].aval.shape
    at_softmax = _moved([(place,) if n > 1 else () for place, n in enumerate(sizes)], before, sizes)
    axes = at_softmax and _moved(at_softmax, after, sizes)
    if not (at_softmax and axes):
        return None
    contracted, batched = (pair[side] for pair in mixing.params["dimension_numbers"])
    batch = [place for dim in batched for place in axes[dim]]
    free = [place for dim, own in enumerate(axes) if dim not in (*contracted, *batched) for place in own]
    if (
        len(free) != 1
        or len(at_softmax[axis]) != 1
        or [axes[dim] for dim in contracted] != [at_softmax[axis]]
    ):
        return None
    scales = [step for step in before if step.primitive.name in ("mul", "div")]
    return _Attention(scoring, scales, mixing, side, axes, batch, free[0], at_softmax[axis][0])


def _moved(axes: _Axes, steps: Sequence[Any], sizes: Sequence[int]) -> _Axes | None:
    """None if one of the scores' axes is split."""
    for step in steps:
        if step.primitive.name == "transpose":
            axes = [axes[dim] for dim in step.params["permutation"]]
            continue
        waiting, axes = [place for own in axes for place in own], []
        for length in step.outvars[0].aval.shape:
            merged: list[int] = []
            while math.prod(sizes[place] for place in merged) < length:
                merged.append(waiting.pop(0))
            if math.prod(sizes[place] for place in merged) != length:
                return None
            axes.append(tuple(merged))
    return axes


def _as_call(found: _Attention, device: Any, notes: set[str]) -> Any | None:
    """An equation to take the place of the last product, if the kernel takes these operands."""
    scoring, mixing = found.scoring, found.mixing
    (summed, paired), sizes = scoring.params["dimension_numbers"], scoring.outvars[0].aval.shape
    # Each operand's axis for each of the scores' axes that it has.
    places = [dict(enumerate(dims)) for dims in paired]
    operand_axes = ((side, dim) for side in (0, 1) for dim in range(scoring.invars[side].aval.ndim))
    own_axes = [(side, dim) for side, dim in operand_axes if dim not in (*summed[side], *paired[side])]
    for place, (side, dim) in enumerate(own_axes, len(paired[0])):
        places[side][place] = dim
    key_side = int(found.key_axis in places[1])
    if not found.batch or max(found.batch) >= len(paired[0]) or len(summed[0]) != 1:
        return None
    if found.query_axis in places[key_side] or found.key_axis in places[1 - key_side]:
        return None

    values_side = 1 - found.weights_side
    queries, keys, values = scoring.invars[1 - key_side], scoring.invars[key_side], mixing.invars[values_side]
    width, tokens = (
        queries.aval.shape[summed[1 - key_side][0]],
        (sizes[found.query_axis], sizes[found.key_axis]),
    )
    heads = sizes[found.batch[-1]] if len(found.batch) > 1 else 1
    sequences = math.prod(sizes[place] for place in found.batch) // heads
    fits = width % _MULTIPLE == 0 and width <= _WIDEST_HEAD and values.aval.size == keys.aval.size
    if not fits or min(tokens) < _FEWEST_TOKENS or sequences > _MOST_SEQUENCES:
        return None
    if refusal := _refusal(device, sequences, tokens, heads, width):
        notes.add(f"Attention was not fused, so the search was slower ({refusal}).")
        return None

    def by_head(array: jax.Array, leading: Sequence[int]) -> jax.Array:
        """As (sequences, tokens, heads, width), given its batch axes and then that of its tokens."""
        return (
            jnp.moveaxis(array, leading, range(len(leading)))
            .reshape(sequences, heads, -1, width)
            .swapaxes(1, 2)
        )

    def attention(query: jax.Array, key: jax.Array, value: jax.Array, *numbers: jax.Array) -> jax.Array:
        for step, number in zip(found.scales, numbers, strict=True):
            query = query * number.reshape(()) if step.primitive.name == "mul" else query / number.reshape(())
        contracted, batched = (pair[values_side] for pair in mixing.params["dimension_numbers"])
        mixed = _attend(
            device,
            by_head(query, [places[1 - key_side][place] for place in (*found.batch, found.query_axis)]),
            by_head(key, [places[key_side][place] for place in (*found.batch, found.key_axis)]),
            by_head(value, [*batched, *contracted]),
        ).swapaxes(1, 2)
        result = mixing.outvars[0].aval
        return (
            (mixed.swapaxes(2, 3) if found.weights_side else mixed).reshape(result.shape).astype(result.dtype)
        )

    notes.add(FUSED)
    numbers = [min(step.invars, key=lambda operand: operand.aval.size) for step in found.scales]
    return jaxprs.as_call(
        mixing.replace(invars=[queries, keys, values, *numbers]), surrogates.exempt(attention)
    )


def _attend(device: Any, *operands: jax.Array) -> jax.Array:
    """Queries, keys and values are shaped (sequences, tokens, heads, width)."""
    on_cpu = device.platform == "cpu"
    rounded: Callable[[Any], Any] = precision.rounded if on_cpu else lambda array: array
    implementation: Literal["xla", "cudnn"] = "xla" if on_cpu else "cudnn"
    sequences, queries, keys = len(operands[0]), operands[0].shape[1], operands[1].shape[1]
    query, key, value = (
        lax.pad(
            rounded(array).astype(jnp.bfloat16),
            jnp.bfloat16(0),
            [(0, 0, 0), (0, -array.shape[1] % _MULTIPLE, 0), (0, 0, 0), (0, 0, 0)],
        )
        for array in operands
    )
    is_padded = queries % _MULTIPLE or keys % _MULTIPLE
    mixed = jax.nn.dot_product_attention(
        query,
        key,
        value,
        scale=1.0,
        query_seq_lengths=jnp.full(sequences, queries, np.int32) if is_padded else None,
        key_value_seq_lengths=jnp.full(sequences, keys, np.int32) if is_padded else None,
        implementation=implementation,
    )
    return rounded(mixed[:, :queries].astype(np.float32))


@functools.lru_cache(maxsize=64)
def _refusal(device: Any, sequences: int, tokens: tuple[int, int], heads: int, width: int) -> str | None:
    """Why the kernel and its gradient don't compile for these sizes, if they don't."""
    if device.platform == "cpu":
        return None
    sharding = jax.sharding.SingleDeviceSharding(device)
    queries, keys = (
        jax.ShapeDtypeStruct((sequences, n, heads, width), np.float32, sharding=sharding) for n in tokens
    )
    gradient = jax.grad(lambda operands: _attend(device, *operands).sum())
    try:
        jax.jit(gradient).lower((queries, keys, keys)).compile()
    except Exception as error:  # JAX, XLA and cuDNN each refuse in their own way
        return first_line(error)
    return None
