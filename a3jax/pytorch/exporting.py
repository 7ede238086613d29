"""Exports a network as a graph with no mutation, and decomposes the operators that have no rule."""

import contextlib
import dataclasses
import functools
import io
import logging
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx import Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from a3jax.pytorch.failures import Unconvertible, described
from a3jax.pytorch.hashes import Recent, architecture
from a3jax.pytorch.rules.table import find_rule
from a3jax.pytorch.runner import setting

_aten = torch.ops.aten
_UNINITIALISED = ("aten.empty", "aten.new_empty")
# For each recent architecture, its export or the reason why the export failed.
_recent: Recent["Export | str"] = Recent()


@torch.library.custom_op("a3jax::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)
_stop_gradient.register_autograd(lambda _, slope: torch.zeros_like(slope))


@dataclasses.dataclass(frozen=True, eq=False)
class Export:
    """An exported graph without the network's weights, so that it serves for any values of them."""

    module: torch.fx.GraphModule
    images: Node
    logits: Node
    stored: dict[Node, str]  # the name of each other input
    constants: dict[str, Any]  # the values of those inputs that are not registered weights or buffers

    def run(self, nodes: Iterable[Node], network: torch.nn.Module, images: Any = None) -> dict[Node, Any]:
        """Computes these nodes in PyTorch, with the weights that the network has now."""
        tensors = self.constants | _registered(network)
        values: dict[Node, Any] = {}
        for node in nodes:
            if node.op == "placeholder":
                values[node] = images if node is self.images else tensors[self.stored[node]]
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(self.module)
            elif callable(node.target):
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
                if str(node.target).startswith(_UNINITIALISED):  # or the weights would differ from run to run
                    values[node].zero_()
        return values


def exported(network: torch.nn.Module, images: torch.Tensor, keep_gradient_stops: bool) -> Export:
    """Exports the network, whose snapshot must be installed, since this changes its attributes.

    An architecture that was exported lately is not exported again.
    """
    for layer in network.modules():
        _fix_quantiser(layer)

    def attempt() -> Export | str:
        try:
            return _without_weights(_export(network, images, keep_gradient_stops), network)
        except Exception as error:  # the user's code can raise anything
            return f"torch.export can't trace it ({described(error)})"

    result = _recent.get((images.shape, keep_gradient_stops, architecture(network)), attempt)
    if isinstance(result, str):
        raise Unconvertible(result)
    return result


def _registered(network: torch.nn.Module) -> dict[str, Any]:
    weights = network.named_parameters(remove_duplicate=False)
    return dict([*weights, *network.named_buffers(remove_duplicate=False)])


def _without_weights(program: Any, network: torch.nn.Module) -> Export:
    nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature
    (images,), (logits,) = signature.user_inputs, signature.user_outputs
    stored = {nodes[spec.arg.name]: spec.target for spec in signature.input_specs if spec.target}
    tensors = {**program.state_dict, **program.constants}
    constants = {name: tensors[name] for name in tensors.keys() - _registered(network).keys()}
    return Export(program.graph_module, nodes[images], nodes[logits], stored, constants)


def _export(network: torch.nn.Module, images: torch.Tensor, keep_gradient_stops: bool) -> Any:
    # A distribution checks its arguments by branching on their values.
    with _silenced(), setting(torch.distributions.Distribution, "_validate_args", False):
        program = torch.export.export(network, (images,), strict=False)
        if keep_gradient_stops:
            _mark_gradient_stops(program.graph_module)
        return program.run_decompositions(dict(_decompositions()))


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([_aten.grid_sampler_2d])
    table[_aten.native_dropout.default] = _dropout
    return {target: function for target, function in table.items() if not find_rule(target)}


def _dropout(x: torch.Tensor, share: float, training: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _aten.bernoulli.p(x, 1 - share)
    return x * kept / (1 - share), kept.bool()


def _fix_quantiser(layer: torch.nn.Module) -> None:
    """Turns the two buffers that `FakeQuantize` branches on into numbers, which an export can follow."""
    ancestors: Any = type(layer).__mro__
    bases = {base.__name__: base for base in ancestors if base.__module__.startswith("torch.ao.")}
    if "FakeQuantize" in bases and not layer.observer_enabled.any():
        attributes = vars(layer)
        attributes |= {"observer_enabled": [0], "fake_quant_enabled": layer.fake_quant_enabled.tolist()}
        if type(layer).__name__ == "FusedMovingAvgObsFakeQuantize":
            attributes["forward"] = functools.partial(bases["FakeQuantize"].forward, layer)


def _mark_gradient_stops(module: Any) -> None:
    """Replaces `detach` and `no_grad`, which decomposition would drop, with an operator that it must keep."""
    marker, graph = torch.ops.a3jax.stop_gradient.default, module.graph
    overwritten: set[Any] = set()
    for node in list(reversed(graph.nodes)):
        overwritten |= _overwritten(node)
        # The marker is a copy, which would miss a later write in place.
        if _storages(node) & overwritten:
            continue
        if node.target in (_aten.detach.default, _aten.detach_.default):
            node.target = marker
        elif node.target is operator.getitem and _is_no_grad(node.args[0]):
            with graph.inserting_after(node):
                stopped = graph.call_function(marker, (node,))
            stopped.meta.update(node.meta)
            node.replace_all_uses_with(stopped, lambda user: user.target is not marker)
    module.recompile()


def _storages(nodes: Any) -> set[Any]:
    examples = tree_leaves(map_arg(nodes, lambda node: node.meta.get("val")))
    return {StorageWeakRef(x.untyped_storage()) for x in examples if isinstance(x, torch.Tensor)}


def _overwritten(node: Any) -> set[Any]:
    """The memory that a node writes in place. A block, such as `no_grad`, writes what its body does."""
    if node.op == "get_attr":
        body = operator.attrgetter(node.target)(node.graph.owning_module)
        return set().union(*map(_overwritten, body.graph.nodes)) if hasattr(body, "graph") else set()
    if not hasattr(node.target, "_schema") or node.target is _aten.detach_.default:
        return set()
    parameters = node.target._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    given |= node.kwargs
    return _storages([given.get(parameter.name) for parameter in parameters if parameter.is_write])


def _is_no_grad(node: Any) -> bool:
    return node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """A failing export logs tracebacks and prints its graph, which would bury the refusal."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
