"""Lowers an exported graph to a list of JAX steps and the weights that they read.

Whatever doesn't depend on the images, such as a normalised weight or an attention mask, is computed once
by PyTorch. So only the operators that the images pass through need rules.
"""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from a3jax.pytorch.digests import digest
from a3jax.pytorch.exporting import Export
from a3jax.pytorch.failures import Unconvertible
from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.rules import Rule, find_rule, layers, reductions
from a3jax.pytorch.rules.draws import Draw

# Where and how PyTorch stores a result. Its type is taken from the graph.
_STORAGE_OPTIONS = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_RESHAPES = ("aten.view.", "aten.squeeze.", "aten.unsqueeze.", "aten.alias.", "aten.clone.", "aten.select.")
_PRODUCT = re.compile("linear|mm|matmul|conv")
_PLACES_SHOWN = 3
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class _Name:
    """In a step's arguments, an earlier result or a weight."""

    name: str


class _Step(NamedTuple):
    name: str
    rule: Rule
    arguments: Any
    result: jax.ShapeDtypeStruct | None  # None for several results, which later steps pick from
    description: str


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A network at the batch size that it was exported with. It holds no weights."""

    images: str
    steps: Sequence[_Step]
    weight_orders: dict[str, tuple[int, ...]]
    logits: str
    ending: Callable[[jax.Array], jax.Array]  # a final softmax or sigmoid, which is not among the steps
    matrices: list[str]  # the results after the last product that could be the logits behind a head
    built_in: bytes  # a hash of the indices and masks that the steps hold
    subnormals: list[float]  # the constants that were raised, since XLA would take them for 0

    @property
    def is_random(self) -> bool:
        return any(isinstance(step.rule, Draw) for step in self.steps)

    def replaying(self, draws: dict[str, np.ndarray]) -> "Graph":
        """The graph with these values in place of its random draws."""
        steps = [
            step._replace(rule=Tensor.of, arguments=((draws[step.name],), {})) if step.name in draws else step
            for step in self.steps
        ]
        return dataclasses.replace(self, steps=steps)

    def stages(self) -> list["Graph"]:
        """The graph, cut after each of `matrices`."""
        names = [step.name for step in self.steps]
        ends = sorted({len(names), *(names.index(name) + 1 for name in self.matrices)})
        stages = [dataclasses.replace(self, steps=self.steps[: ends[0]])]
        for start, end in itertools.pairwise(ends):
            stages[-1] = dataclasses.replace(stages[-1], logits=names[start - 1])
            stages.append(dataclasses.replace(self, images=names[start - 1], steps=self.steps[start:end]))
        return stages

    def __call__(self, weights: dict[str, Any], images: Tensor, key: Any, place: Any) -> jax.Array:
        """A random graph needs the batch's key, and the place of these images in the batch."""
        values = {
            name: Tensor(jnp.asarray(weights[name]), order) for name, order in self.weight_orders.items()
        }
        values[self.images] = images
        for number, step in enumerate(self.steps):
            args, kwargs = map_aggregate(
                step.arguments, lambda leaf: values[leaf.name] if isinstance(leaf, _Name) else leaf
            )
            if isinstance(step.rule, Draw) and step.result:
                own_key = jax.random.fold_in(key, number)
                # Noise on the weights is drawn once for the batch, as in PyTorch, which is far cheaper.
                if step.result.shape[:1] == images.shape[:1]:
                    own_key = jax.random.fold_in(own_key, place)
                args = (own_key, step.result.shape, *args)
            try:
                values[step.name] = _fitted(step.rule(*args, **kwargs), step.result)
            except Exception as error:  # an option or a type that the rule doesn't cover
                cause = str(error).strip().partition("\n")[0]
                raise Unconvertible(f"a3jax can't convert {step.description} ({cause})") from error
        return values[self.logits].plain


def _fitted(value: Any, result: jax.ShapeDtypeStruct | None) -> Any:
    if result is None:
        return value
    value = value.reshaped(result.shape)
    return value if value.array.dtype == result.dtype else value.holding(value.array.astype(result.dtype))


def lower(export: Export, network: torch.nn.Module) -> tuple[Graph, dict[str, jax.Array]]:
    """The graph of an export, and the network's weights as they are now, by their names in the module."""
    images, logits = export.images, export.logits
    varying = {images}
    for node in (needed := _ancestors(logits, list(export.module.graph.nodes))):
        if _is_random(node) or varying.intersection(node.all_input_nodes):
            varying.add(node)
    if logits not in varying:
        raise Unconvertible("its exported logits don't depend on the images")
    computed = [node for node in needed if node in varying and node is not images]
    _check_supported(computed)

    constants = export.run([node for node in needed if node not in varying], network)
    weights, orders, built_in, subnormals = {}, {}, [], []

    def normal(value: Any) -> Any:
        is_scalar = isinstance(value, torch.Tensor) and value.is_floating_point() and not value.ndim
        if (is_scalar or isinstance(value, float)) and 0 < abs(float(value)) < _SMALLEST_NORMAL:
            subnormals.append(float(value))
            return 0 * value + math.copysign(_SMALLEST_NORMAL, float(value))
        return value

    def argument(node: Any) -> Any:
        if not isinstance(node, Node):
            return normal(node)
        if node in varying:
            return _Name(_key(node))
        if not isinstance(value := normal(constants[node]), torch.Tensor):
            built_in.append(value)
            return value
        tensor = Tensor.of(value.to(torch.float32 if value.is_floating_point() else None).numpy(force=True))
        # Indices and masks stay out of the weights, where `grad` would reject them.
        if not (value.is_floating_point() or value.is_complex()):
            built_in.append(value)
            return tensor.holding(tensor.array.astype(_dtype(value)))
        name = export.stored.get(node, f"folded.{node.name}").removeprefix("module.")
        user = next(iter(node.users))
        orders[name] = layers.weight_order(
            find_rule(user.target) if node in user.args[1:2] else None, value.ndim
        )
        weights[name] = jnp.array(tensor.laid(orders[name]), _dtype(value))
        return _Name(name)

    logits, ending = _without_ending(logits)
    computed = [node for node in _ancestors(logits, computed) if node in varying]
    steps = [_step(node, map_aggregate((node.args, node.kwargs), argument)) for node in computed]
    return Graph(
        _key(images),
        steps,
        orders,
        _key(logits),
        ending,
        _matrices(computed, varying),
        digest(built_in),
        subnormals,
    ), weights


def recorded_draws(values: dict[Node, Any]) -> dict[str, np.ndarray]:
    """What each draw gave, in a run of an export."""
    return {
        _key(node): value.numpy(force=True).astype(_dtype(value))
        for node, value in values.items()
        if _is_random(node)
    }


def _without_ending(logits: Node) -> tuple[Node, Callable[[jax.Array], jax.Array]]:
    if find_rule(logits.target) is reductions.softmax and logits.args[1] in (1, -1):
        return logits.args[0], jax.nn.softmax
    last, shape = logits, logits.meta["val"].shape
    while str(last.target).startswith(_RESHAPES):
        last = last.args[0]
    if (
        last.target is torch.ops.aten.sigmoid.default
        and last.meta["val"].numel() == shape[0] == shape.numel()
    ):
        return last.args[0], jax.nn.sigmoid
    return logits, lambda outputs: outputs


def _matrices(computed: Sequence[Node], varying: set[Node]) -> list[str]:
    """The last results that have a row for each image, and through which every path to the logits goes."""
    found, needed = [], set(computed[-1:])
    for node in reversed(computed):
        example, rows = node.meta["val"], len(computed[-1].meta["val"])
        if needed == {node} and getattr(example, "ndim", 0) == 2 and len(example) == rows:
            found.append(_key(node))
        if _is_random(node) or _PRODUCT.search(str(node.target)):
            break
        needed = (needed - {node}) | varying.intersection(node.all_input_nodes)
    return found


def _key(node: Node) -> str:
    """A name for a result that no weight can have."""
    return f"%{node.name}"


def _ancestors(last: Node, nodes: Sequence[Node]) -> list[Node]:
    needed = {last}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed]


def _step(node: Node, arguments: Any) -> _Step:
    args, kwargs = arguments
    options = {name: value for name, value in kwargs.items() if name not in _STORAGE_OPTIONS}
    example = node.meta["val"]
    is_tensor = isinstance(example, torch.Tensor)
    result = jax.ShapeDtypeStruct(tuple(example.shape), _dtype(example)) if is_tensor else None
    rule = find_rule(node.target) or operator.getitem
    return _Step(_key(node), rule, (args, options), result, f"{_operator_name(node)} in {_place(node)}")


def _dtype(tensor: torch.Tensor) -> np.dtype:
    name = str(tensor.dtype).removeprefix("torch.")
    return jnp.dtype({"float64": "float32", "int64": "int32", "complex128": "complex64"}.get(name, name))


def _is_random(node: Node) -> bool:
    if rule := find_rule(node.target):
        return isinstance(rule, Draw)
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _check_supported(nodes: Sequence[Node]) -> None:
    places: dict[str, list[str]] = {}
    for node in nodes:
        if (problem := _problem(node)) is not None:
            places.setdefault(f"{_operator_name(node)}{problem}", []).append(_place(node))
    if places:
        problems = [f"{name} {_listed(list(dict.fromkeys(found)))}" for name, found in places.items()]
        raise Unconvertible(f"a3jax can't convert {'; '.join(problems[:_PLACES_SHOWN])}")


def _problem(node: Node) -> str | None:
    def unknown_size(node: Node) -> bool:
        return not all(isinstance(length, int) for length in getattr(node.meta.get("val"), "shape", ()))

    if unknown_size(node) and not any(map(unknown_size, node.all_input_nodes)):
        return ", whose result's size depends on the pixels,"
    return None if find_rule(node.target) or node.target is operator.getitem else ""


def _listed(places: Sequence[str]) -> str:
    more = len(places) - _PLACES_SHOWN
    return f"in {', '.join(places[:_PLACES_SHOWN])}" + (f" and {more} more" if more > 0 else "")


def _operator_name(node: Node) -> str:
    """The operator, and the function that the user called if it was decomposed from another."""
    name = str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target)))
    called = node.meta.get("torch_fn", ("",))[-1].rpartition(".")[2]
    return name if called in ("", name.rpartition(".")[2]) else f"{called} ({name})"


def _place(node: Node) -> str:
    path, kind = [("", "the module"), *node.meta.get("nn_module_stack", {}).values()][-1]
    path, kind = path.partition(".")[2], kind.rpartition(".")[2]
    return f"{path} ({kind})" if path else kind
