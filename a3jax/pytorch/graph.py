"""Runs an exported graph in JAX, with a rule for each operator.

Whatever doesn't depend on the images, such as a normalised weight or an attention mask, is computed once
by PyTorch. So only the operators that the images pass through need rules.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from a3jax.core.errors import listed
from a3jax.pytorch.exporting import Export
from a3jax.pytorch.failures import Unconvertible
from a3jax.pytorch.hashes import digest
from a3jax.pytorch.inputs import InputLayout
from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules.draws import Draw
from a3jax.pytorch.rules.layers import weight_order
from a3jax.pytorch.rules.table import find_rule

# Where and how PyTorch stores a result. Its type is taken from the graph.
_STORAGE_OPTIONS = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_RESHAPES = ("aten.view.", "aten.squeeze.", "aten.unsqueeze.", "aten.alias.", "aten.clone.", "aten.select.")
_PRODUCT = re.compile("linear|mm|matmul|conv")
_MOST_SHOWN = 3
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True, eq=False)
class ExportedGraph:
    """A network at the batch size that it was exported with. It holds no weights."""

    nodes: list[Node]  # from the images to the logits
    ending: Callable[[jax.Array], jax.Array]  # a final softmax or sigmoid, which is not among the nodes
    arguments: dict[Node, Any]  # each node's arguments, with indices, masks and numbers filled in
    constants_hash: bytes  # a hash of those indices, masks and numbers
    subnormals: list[float]  # tiny constants that had to be enlarged, since XLA would take them for 0
    weight_layouts: dict[Node, tuple[str, tuple[int, ...]]]  # each weight's name and order of axes
    inputs: InputLayout
    returns_vector: bool
    replayed: dict[Node, Any] | None = None  # values from PyTorch, to take in place of the random draws

    @property
    def is_random(self) -> bool:
        return any(map(_is_random, self.nodes))

    def jitted(self) -> Callable[..., jax.Array]:
        return jax.jit(self._apply)  # saved runs hold a hash of the program, this name included

    def _apply(self, weights: Any, images: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Maps the graph over the batch, so sizes that the export fixed hold for every batch size."""
        batch = self.inputs.read(images)
        group = len(self.nodes[0].meta["val"])  # the export's batch size
        count, images = len(images), batch.array
        if count % group:
            images = jnp.concatenate([images, images[:1]])
        groups = images.reshape(len(images) // group, group, *self.inputs.shape)
        places = None if key is None else jnp.arange(len(groups))
        body, *heads = (functools.partial(self._run, stage, weights) for stage in _stages(self.nodes))
        logits = jax.vmap(lambda some, place: body(batch.holding(some), key, place))(groups, places)
        for head in heads:  # `heads.find` recognises logits only as a matrix with a row for each image
            rows = logits.reshape(len(images), logits.shape[2]).reshape(logits.shape)
            logits = jax.vmap(lambda some, head=head: head(Tensor.of(some), None, None))(rows)
        logits = logits.reshape(len(images), math.prod(logits.shape[1:]) // group)[:count]
        # The ending comes last of all, where `evaluate` looks for a softmax or a sigmoid to search behind.
        return self.ending(logits[:, 0] if self.returns_vector else logits)

    def _run(self, nodes: list[Node], weights: Any, first: Tensor, key: Any, place: Any) -> jax.Array:
        """Runs the nodes from the value of the first, and returns the last one's value.

        Random draws need the batch's `key`, and the `place` of these images in the batch.
        """
        values = {node: Tensor(weights[name], order) for node, (name, order) in self.weight_layouts.items()}
        values[nodes[0]] = first
        for number, node in enumerate(nodes[1:]):
            rule: Any = find_rule(node.target)
            args, kwargs = map_arg(self.arguments[node], values.__getitem__)
            options = {name: value for name, value in kwargs.items() if name not in _STORAGE_OPTIONS}
            example = node.meta["val"]
            if isinstance(rule, Draw) and self.replayed:
                values[node] = _as_constant(self.replayed[node])
                continue
            if isinstance(rule, Draw):
                own_key = jax.random.fold_in(key, number)
                # Noise on the weights is drawn once for the batch, as in PyTorch, which is far cheaper.
                if example.shape[:1] == first.shape[:1]:
                    own_key = jax.random.fold_in(own_key, place)
                args = (own_key, tuple(example.shape), *args)
            try:
                values[node] = _fitted(rule(*args, **options), example)
            except Exception as error:  # an option or a type that the rule doesn't cover
                cause = str(error).strip().partition("\n")[0]
                raise Unconvertible(
                    f"a3jax can't convert {_operator_name(node)} in {_layer_name(node)} ({cause})"
                ) from error
        return values[nodes[-1]].plain


def _fitted(value: Any, example: Any) -> Any:
    """Reshapes and casts a rule's result to match PyTorch's. Lists are left until a node picks from them."""
    if not isinstance(example, torch.Tensor):
        return value
    value, dtype = value.reshaped(tuple(example.shape)), _dtype(example)
    return value if value.array.dtype == dtype else value.holding(value.array.astype(dtype))


def lower(
    export: Export, network: torch.nn.Module, inputs: InputLayout, returns_vector: bool
) -> tuple[ExportedGraph, dict[str, jax.Array]]:
    """Prepares an export to run in JAX. Also returns the current weights, by their names in the module."""
    logits, ending = _without_ending(export.logits)
    needed, varying = _ancestors(logits), {export.images}
    for node in needed:
        if _is_random(node) or varying.intersection(node.all_input_nodes):
            varying.add(node)
    if logits not in varying:
        raise Unconvertible("its exported logits don't depend on the images")
    computed = [node for node in needed if node in varying and node is not export.images]
    _check_supported(computed)

    values = export.run([node for node in needed if node not in varying], network)
    weights, layouts, constants, subnormals = {}, {}, [], []

    def argument(given: Any) -> Any:
        """Keeps a result or a weight as a node, and replaces any other argument with its value."""
        if isinstance(given, Node) and given in varying:
            return given
        value = values[given] if isinstance(given, Node) else given
        is_tensor = isinstance(value, torch.Tensor)
        is_number = value.is_floating_point() and not value.ndim if is_tensor else isinstance(value, float)
        if is_number and 0 < abs(float(value)) < _SMALLEST_NORMAL:
            subnormals.append(float(value))
            value = 0 * value + math.copysign(_SMALLEST_NORMAL, float(value))
        # Indices and masks stay out of the weights, where `grad` would reject them.
        if not (is_tensor and (value.is_floating_point() or value.is_complex())):
            constants.append(value)
            return _as_constant(value) if is_tensor else value
        name = export.stored.get(given, f"folded.{given.name}").removeprefix("module.")
        user = next(iter(given.users))
        order = weight_order(find_rule(user.target) if given in user.args[1:2] else None, value.ndim)
        weights[name], layouts[given] = jnp.array(_as_constant(value).laid(order)), (name, order)
        return given

    arguments = {node: map_aggregate((node.args, node.kwargs), argument) for node in computed}
    nodes, hashed = [export.images, *computed], digest(constants)
    graph = ExportedGraph(nodes, ending, arguments, hashed, subnormals, layouts, inputs, returns_vector)
    return graph, weights


def _without_ending(logits: Node) -> tuple[Node, Callable[[jax.Array], jax.Array]]:
    """Splits off a final softmax or sigmoid. Returns the node before it, and the same function in JAX."""
    aten, last, shape = torch.ops.aten, logits, logits.meta["val"].shape
    if logits.target is aten._softmax.default and logits.args[1] in (1, -1):
        return logits.args[0], jax.nn.softmax
    while str(last.target).startswith(_RESHAPES):
        last = last.args[0]
    if last.target is aten.sigmoid.default and last.meta["val"].numel() == shape[0] == shape.numel():
        return last.args[0], jax.nn.sigmoid
    return logits, lambda outputs: outputs


def _stages(nodes: list[Node]) -> list[list[Node]]:
    """Splits the nodes at each late result that could be the logits behind a head, such as a tanh.

    Such a result comes after the last layer with weights and has a row for each image, and every path to the
    outputs goes through it. It ends one stage and starts the next.
    """
    ends, needed, varying, rows = {len(nodes) - 1}, {nodes[-1]}, set(nodes), len(nodes[-1].meta["val"])
    for number in reversed(range(1, len(nodes))):
        node, example = nodes[number], nodes[number].meta["val"]
        if needed == {node} and getattr(example, "ndim", 0) == 2 and len(example) == rows:
            ends.add(number)
        if _is_random(node) or _PRODUCT.search(str(node.target)):
            break
        needed = (needed - {node}) | varying.intersection(node.all_input_nodes)
    return [nodes[start : end + 1] for start, end in itertools.pairwise([0, *sorted(ends)])]


def _ancestors(last: Node) -> list[Node]:
    needed = {last}
    for node in reversed(last.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in last.graph.nodes if node in needed]


def _as_constant(tensor: torch.Tensor) -> Tensor:
    plain = tensor.float() if tensor.is_floating_point() else tensor  # NumPy has no bfloat16
    return Tensor.of(plain.numpy(force=True).astype(_dtype(tensor), copy=False))


def _dtype(tensor: torch.Tensor) -> np.dtype:
    name = str(tensor.dtype).removeprefix("torch.")
    return jnp.dtype({"float64": "float32", "int64": "int32", "complex128": "complex64"}.get(name, name))


def _is_random(node: Node) -> bool:
    if rule := find_rule(node.target):
        return isinstance(rule, Draw)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _check_supported(nodes: Sequence[Node]) -> None:
    def has_unknown_size(node: Node) -> bool:
        return not all(isinstance(length, int) for length in getattr(node.meta.get("val"), "shape", ()))

    layers_with: dict[str, list[str]] = {}
    for node in nodes:
        sets_size = has_unknown_size(node) and not any(map(has_unknown_size, node.all_input_nodes))
        if sets_size or not find_rule(node.target):
            remark = ", whose result's size depends on the pixels," if sets_size else ""
            layers = layers_with.setdefault(_operator_name(node) + remark, [])
            if _layer_name(node) not in layers:
                layers.append(_layer_name(node))
    if problems := [f"{name} in {listed(layers, _MOST_SHOWN)}" for name, layers in layers_with.items()]:
        raise Unconvertible(f"a3jax can't convert {'; '.join(problems[:_MOST_SHOWN])}")


def _operator_name(node: Node) -> str:
    """The operator, and the function that the user called if it was decomposed from another."""
    name = str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target)))
    called = node.meta.get("torch_fn", ("",))[-1].rpartition(".")[2]
    return name if called in ("", name.rpartition(".")[2]) else f"{called} ({name})"


def _layer_name(node: Node) -> str:
    path, kind = [("", "the module"), *node.meta.get("nn_module_stack", {}).values()][-1]
    path, kind = path.partition(".")[2], kind.rpartition(".")[2]
    return f"{path} ({kind})" if path else kind
