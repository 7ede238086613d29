"""Finds softmax(q·k)·v in a traced model, however it is spelled, and hands it to cuDNN's fused kernel.

That kernel works in bfloat16 and never stores the scores. Attention with a mask, a bias or dropout is left
as it is, and so is any whose heads the kernel doesn't take.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from a3jax.core.errors import first_line
from a3jax.transforms import graph, jaxprs
from a3jax.transforms.gradients import surrogates
from a3jax.transforms.graph import Value
from a3jax.transforms.speed import precision

FUSED = "Attention ran as one fused kernel, whose softmax has no surrogate gradient."

_MULTIPLE = 8  # of the heads' width, and of the tokens after padding
_WIDEST_HEAD = 128
_FEWEST_TOKENS = 16  # with fewer, the scores are too small to matter
_MOST_SEQUENCES = 65_535  # the limit of a CUDA grid
_MOVES = graph.RESHAPES | {"transpose", "convert_element_type"}

# For each axis of an array, the axes of the scores that are merged in it. Those of length 1 are left out.
_Axes = list[tuple[int, ...]]


class _Attention(NamedTuple):
    operands: list[Value]  # the queries, the keys and the values
    axes: list[list[int]]  # for each of those, its batch axes and then that of its tokens
    scales: list[Value]  # the steps that multiply or divide the scores by a number
    is_transposed: bool  # whether the result has its tokens last


def is_fused_on(device: Any) -> bool:
    """Whether the device has the kernel, as NVIDIA's GPUs do from the A100 on. A CPU emulates it."""
    return device.platform == "cpu" or precision.cuda_capability(device) >= precision.BFLOAT16_CAPABILITY


def fused(program: Any, device: Any, notes: set[str]) -> Any:
    """Replaces each attention that the kernel takes with one call, and adds the report's lines to `notes`."""

    def with_fused_bodies(equation: Any) -> Any:
        return jaxprs.with_inner_programs(equation, lambda inner: fused(inner, device, notes))

    equations = [e if jaxprs.is_users_rule(e) else with_fused_bodies(e) for e in program.eqns]
    program = jaxprs.edited(program, eqns=equations)
    opened, calls = jaxprs.inlined(program, _may_be_softmax), {}
    for value in graph.read(opened).values:
        found = value.made_by == "dot_general" and (_attention(value, 0) or _attention(value, 1))
        if found and (call := _as_call(found, value.equation, device, notes)):
            calls[value.equation] = call
    if not calls:
        return program
    return jaxprs.pruned(jaxprs.edited(opened, eqns=[calls.get(e, e) for e in opened.eqns]))


def _may_be_softmax(equation: Any) -> bool:
    """Whether a call may hold a softmax. JAX's own is a call, with a derivative rule from version 0.12."""
    if equation.primitive.name not in ("jit", "custom_jvp_call") or jaxprs.is_users_rule(equation):
        return False
    body = jaxprs.body(equation)
    has_softmax = {"exp", "reduce_sum", "div"} <= {inner.primitive.name for inner in jaxprs.equations(body)}
    return has_softmax and not body.constvars and equation.params.get("name") != surrogates.EXEMPT


def _attention(mixing: Value, side: int) -> _Attention | None:
    """Matches an attention whose last product is `mixing`, with the softmax as operand number `side`."""
    weights, after = _before_moves(mixing.inputs[side])
    if not (softmax := _softmax_behind(weights)) or any(step.made_by not in _MOVES for step in after):
        return None
    scores, before = _before_moves(softmax[0])
    sizes = scores.aval.shape
    at_softmax = _moved([(axis,) if length > 1 else () for axis, length in enumerate(sizes)], before, sizes)
    at_mixing = at_softmax and _moved(at_softmax, after, sizes)
    if scores.made_by != "dot_general" or not (at_softmax and at_mixing):
        return None

    # The last product shows which of the scores' axes are the batch, the keys and the queries.
    summed, paired = mixing.equation.params["dimension_numbers"]
    batch, key_axes, query_axes = (
        [axis for own in group for axis in at_mixing[own]]
        for group in (paired[side], summed[side], _free_axes(mixing, side))
    )
    sums_softmax = len(summed[side]) == len(key_axes) == 1 and tuple(key_axes) == at_softmax[softmax[1]]
    if not (batch and sums_softmax and len(query_axes) == 1):
        return None
    sources = [_source_axes(scores, own) for own in (0, 1)]
    keys, shared = int(key_axes[0] in sources[1]), sources[0].keys() & sources[1].keys()
    has_roles = shared.issuperset(batch) and key_axes[0] not in shared and query_axes[0] not in sources[keys]
    if not has_roles or len(scores.equation.params["dimension_numbers"][0][0]) != 1:
        return None
    return _Attention(
        operands=[scores.inputs[1 - keys], scores.inputs[keys], mixing.inputs[1 - side]],
        axes=[
            [sources[1 - keys][axis] for axis in batch + query_axes],
            [sources[keys][axis] for axis in batch + key_axes],
            [*paired[1 - side], *summed[1 - side]],
        ],
        scales=[step for step in before if step.made_by in ("mul", "div")],
        is_transposed=bool(side),
    )


def _free_axes(product: Value, side: int) -> list[int]:
    """The axes of a product's operand that are neither summed nor paired with the other operand's."""
    summed, paired = product.equation.params["dimension_numbers"]
    return sorted(set(range(product.inputs[side].aval.ndim)) - {*summed[side], *paired[side]})


def _source_axes(product: Value, side: int) -> dict[int, int]:
    """Maps each axis of a product that comes from one operand to that operand's own axis."""
    paired = product.equation.params["dimension_numbers"][1][side]
    first_free = len(paired) + (len(_free_axes(product, 0)) if side else 0)
    return dict(enumerate(paired)) | dict(enumerate(_free_axes(product, side), first_free))


def _before_moves(value: Value) -> tuple[Value, list[Value]]:
    """Walks back through reshapes, casts, shifts and scalings. Returns the source, and the steps in order."""
    steps: list[Value] = []
    while value.made_by in (*_MOVES, "mul", "div", "add"):
        source, *others = sorted(value.inputs, key=lambda operand: -operand.aval.size)
        keeps_entries = source.is_float and source.aval.size == value.aval.size
        reorders = value.made_by == "reshape" and value.equation.params["dimensions"]
        is_reciprocal = value.made_by == "div" and source is not value.inputs[0]
        if not keeps_entries or reorders or is_reciprocal or any(other.aval.size > 1 for other in others):
            break
        steps.insert(0, value)
        value = source
    return value, steps


def _softmax_behind(value: Value) -> tuple[Value, int] | None:
    """If the value is a softmax over one axis, its input and that axis."""
    if not (softmax := graph.softmax_behind(value)) or len(softmax[1]) != 1:
        return None
    logits, (axis,) = softmax
    kept = tuple(1 if own == axis else length for own, length in enumerate(value.aval.shape))
    # Whatever is taken from all of a row's logits alike changes nothing.
    is_shifted = logits.made_by == "sub" and logits.inputs[1].aval.shape == kept
    return (logits.inputs[0] if is_shifted else logits, axis) if value.inputs[1].aval.shape == kept else None


def _moved(axes: _Axes, steps: Sequence[Value], sizes: Sequence[int]) -> _Axes | None:
    """Follows the scores' axes through these steps. Returns None if a step splits one of them."""
    for step in steps:
        if step.made_by == "transpose":
            axes = [axes[dim] for dim in step.equation.params["permutation"]]
            continue
        waiting, axes = [place for own in axes for place in own], []
        for length in step.aval.shape:
            merged: list[int] = []
            while math.prod(sizes[place] for place in merged) < length:
                merged.append(waiting.pop(0))
            if math.prod(sizes[place] for place in merged) != length:
                return None
            axes.append(tuple(merged))
    return axes


def _as_call(found: _Attention, mixing: Any, device: Any, notes: set[str]) -> Any | None:
    """An equation to take the place of the last product, if the kernel takes these operands."""
    queries, keys, values = (operand.aval for operand in found.operands)
    *batch, count = (keys.shape[axis] for axis in found.axes[1])
    tokens = queries.shape[found.axes[0][-1]], count
    heads = batch[-1] if len(batch) > 1 else 1
    sequences, width = math.prod(batch) // heads, keys.size // math.prod(batch) // count
    fits = width % _MULTIPLE == 0 and width <= _WIDEST_HEAD and values.size == keys.size
    if not fits or min(tokens) < _FEWEST_TOKENS or sequences > _MOST_SEQUENCES:
        return None
    if failure := _why_unfused(device, sequences, tokens, heads, width):
        notes.add(f"Attention was not fused, so the search was slower ({failure}).")
        return None

    def by_head(array: jax.Array, leading: Sequence[int]) -> jax.Array:
        ordered = jnp.moveaxis(array, leading, range(len(leading)))
        return ordered.reshape(sequences, heads, -1, width).swapaxes(1, 2)

    def attention(query: jax.Array, key: jax.Array, value: jax.Array, *numbers: jax.Array) -> jax.Array:
        for step, number in zip(found.scales, numbers, strict=True):
            query = query * number.reshape(()) if step.made_by == "mul" else query / number.reshape(())
        mixed = _attend(device, *map(by_head, (query, key, value), found.axes)).swapaxes(1, 2)
        if found.is_transposed:
            mixed = mixed.swapaxes(2, 3)
        result = mixing.outvars[0].aval
        return mixed.reshape(result.shape).astype(result.dtype)

    notes.add(FUSED)
    numbers = [min(step.inputs, key=lambda operand: operand.aval.size) for step in found.scales]
    inputs = [operand.array for operand in (*found.operands, *numbers)]
    return jaxprs.as_call(mixing.replace(invars=inputs), jaxprs.named(surrogates.EXEMPT, attention))


def _attend(device: Any, *operands: jax.Array) -> jax.Array:
    """Queries, keys and values are shaped (sequences, tokens, heads, width)."""
    on_cpu = device.platform == "cpu"
    rounded: Callable[[Any], Any] = precision.rounded if on_cpu else lambda array: array
    sequences, queries, keys = len(operands[0]), operands[0].shape[1], operands[1].shape[1]

    def padded(array: jax.Array) -> jax.Array:
        edges = [(0, 0, 0), (0, -array.shape[1] % _MULTIPLE, 0), (0, 0, 0), (0, 0, 0)]
        return lax.pad(rounded(array).astype(jnp.bfloat16), jnp.bfloat16(0), edges)

    is_padded = queries % _MULTIPLE or keys % _MULTIPLE
    mixed = jax.nn.dot_product_attention(
        *map(padded, operands),
        scale=1.0,
        query_seq_lengths=jnp.full(sequences, queries, np.int32) if is_padded else None,
        key_value_seq_lengths=jnp.full(sequences, keys, np.int32) if is_padded else None,
        implementation="xla" if on_cpu else "cudnn",
    )
    return rounded(mixed[:, :queries].astype(np.float32))


@functools.lru_cache(maxsize=64)
def _why_unfused(device: Any, sequences: int, tokens: tuple[int, int], heads: int, width: int) -> str | None:
    """Why the kernel and its gradient don't compile for these sizes, if they don't."""
    if device.platform == "cpu":
        return None
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = ((sequences, count, heads, width) for count in tokens)
    queries, keys = (jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in shapes)
    gradient = jax.grad(lambda operands: _attend(device, *operands).sum())
    try:
        jax.jit(gradient).lower((queries, keys, keys)).compile()
    except Exception as error:  # JAX, XLA and cuDNN each refuse in their own way
        return first_line(error)
    return None
