"""Translates a module into JAX's own operators: export it, check the export and lower its graph.

The export is checked in PyTorch, which compiles nothing. An evaluation compares the translation itself with
the module, on the user's images.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from a3jax.pytorch.borrowing import Loan
from a3jax.pytorch.exporting import Export, exported
from a3jax.pytorch.failures import Unconvertible
from a3jax.pytorch.graph import Graph, lower, recorded_draws
from a3jax.pytorch.inputs import Inputs
from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.probe import Watcher, custom_functions, gap, noise_images, pulled_back
from a3jax.pytorch.reach import is_torchscript
from a3jax.pytorch.runner import ON_CPU, Runner

_LOGIT_TOLERANCE = 1e-3  # of a logit's size; rounding gives about 1e-6
_GRADIENT_TOLERANCE = 0.02  # in norm, since a ReLU near zero can flip
_DERIVATIVE_TOLERANCE = 1e-3  # for the image that agrees best, in which few ReLUs have flipped
# Each export's latest function, whose traces and compiled code JAX then finds again.
_functions: weakref.WeakKeyDictionary[Export, tuple[Any, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Translation:
    """`function(weights, images, key)`, and some images with the logits that the module gives them."""

    function: Callable[..., jax.Array]
    weights: dict[str, jax.Array]
    graph: Graph
    images: np.ndarray
    logits: np.ndarray

    def check(self) -> None:
        """Raises `Unconvertible` unless it gives those logits. This compiles a program."""
        with jax.core.eval_context(), jax.default_matmul_precision("highest"):
            found = np.asarray(self.function(self.weights, self.images)).reshape(self.logits.shape)
        _check_logits(found, self.logits, "in JAX")


def translated(model: Any, runner: Runner, inputs: Inputs) -> Translation:
    """Raises `Unconvertible` unless an export does what the module does."""
    _refuse_untranslatable(runner)
    twin, group = runner.on(Loan(model, **ON_CPU)), 1 + runner.pads
    twin.input_type = torch.float32
    images = noise_images(inputs.module_shape)[: group if runner.is_random else None]
    logits = twin.logits(images)
    for leaf in twin.loan.leaves:
        if isinstance(leaf, torch.Tensor):
            leaf.requires_grad_(False)
    edits, gradient = _edited_gradient(twin, images)

    with twin.running(0) as network:
        export = exported(network, torch.from_numpy(images[:group]), bool(edits))
    found, found_gradient, draws = _run(export, twin, images, group, bool(edits))
    # An export that was kept is checked too, in case the module has changed where a3jax can't see.
    _check_logits(found, logits, "once exported,")
    _check_gradient(found_gradient, gradient, edits)
    with twin.running(0) as network:
        graph, weights = lower(export, network)
    if graph.is_random and not runner.export_records_draws:
        raise Unconvertible("it seeds PyTorch's generator by itself")

    def bound(graph: Graph) -> Callable[..., jax.Array]:
        return jax.jit(functools.partial(_apply, graph, inputs, group, runner.returns_vector))

    if _functions.get(export, (None,))[0] != (graph.built_in, inputs):
        _functions[export] = (graph.built_in, inputs), bound(graph)
    translation = Translation(_functions[export][1], weights, graph, inputs.from_module(images), logits)
    # Tracing shows whether the rules cover the options that the graph uses.
    jax.eval_shape(translation.function, weights, translation.images, *[jax.random.key(0)] * graph.is_random)
    if graph.is_random:
        # JAX's draws differ from PyTorch's, so no evaluation could compare the two. This uses PyTorch's.
        dataclasses.replace(translation, function=bound(graph.replaying(draws))).check()
    return translation


def _refuse_untranslatable(runner: Runner) -> None:
    with runner.loan.lent() as network:
        kinds = {type(layer).__module__ for layer in network.modules()}
    obstacles = {
        "it holds TorchScript, which torch.export can't read": any(map(is_torchscript, runner.loan.leaves)),
        "it is dynamically quantised, which only PyTorch's own kernels compute": any(
            "quantized.dynamic" in kind for kind in kinds
        ),
        "it uses torch.autocast, whose rounding only PyTorch reproduces": runner.seen.autocasts,
        "its random numbers don't all come from PyTorch's global generator": runner.is_random
        and not runner.export_records_draws,
        "an image's logits change with the other images in its batch": runner.mixes_images,
        "it calls a layer with buffers that a3jax can't find among its attributes": runner.loan.has_strangers,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise Unconvertible(obstacle)


def _apply(
    graph: Graph,
    inputs: Inputs,
    group: int,
    returns_vector: bool,
    weights: Any,
    images: jax.Array,
    key: jax.Array | None = None,
) -> jax.Array:
    """Maps the graph over the batch, so sizes that the export fixed hold for every batch size."""
    batch = inputs.read(images)
    count, images = len(images), batch.array
    if count % group:
        images = jnp.concatenate([images, images[:1]])
    groups = images.reshape(len(images) // group, group, *inputs.shape)
    places = None if key is None else jnp.arange(len(groups))
    body, *heads = graph.stages()
    logits = jax.vmap(lambda some, place: body(weights, batch.holding(some), key, place))(groups, places)
    for head in heads:  # `evaluate` can search behind a head only from a matrix with a row for each image
        rows = logits.reshape(len(images), logits.shape[2]).reshape(logits.shape)
        logits = jax.vmap(lambda some, head=head: head(weights, Tensor.of(some), None, None))(rows)
    logits = logits.reshape(len(images), math.prod(logits.shape[1:]) // group)[:count]
    # The ending comes last of all, where `evaluate` looks for a softmax or a sigmoid to search behind.
    return graph.ending(logits[:, 0] if returns_vector else logits)


def _edited_gradient(runner: Runner, images: np.ndarray) -> tuple[set[str], Any]:
    """How the module edits its gradient, which then doesn't follow from its values, and that gradient."""
    points = torch.from_numpy(images).requires_grad_()
    try:
        with runner.running(0):
            with Watcher() as watcher:
                logits = runner(points)
            edits = custom_functions(logits) or watcher.edits
            gradient = pulled_back(logits, points, _slopes(logits)) if edits else None
    except Exception:
        gradient = None
    # There may be none to be faithful to, as when the whole backbone is under no_grad.
    return (set(), None) if gradient is None else (edits, gradient.numpy())


def _run(
    export: Export, runner: Runner, images: np.ndarray, group: int, with_gradient: bool
) -> tuple[np.ndarray, Any, dict[str, np.ndarray]]:
    """The export's logits, their gradient if it is wanted, and its last draws."""
    points = torch.from_numpy(images).requires_grad_(with_gradient)
    with runner.running(0) as network:
        parts = []
        for some in torch.cat([points, points[: -len(points) % group]]).split(group):
            values = export.run(export.module.graph.nodes, network, some)
            parts.append(values[export.logits])
        logits = torch.cat(parts)[: len(points)]
        return logits.numpy(force=True), pulled_back(logits, points, _slopes(logits)), recorded_draws(values)


def _slopes(logits: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(logits.shape, np.float32))


def _check_logits(found: np.ndarray, expected: np.ndarray, where: str) -> None:
    if (difference := gap(found, expected)) > _LOGIT_TOLERANCE:
        raise Unconvertible(f"{where} its logits differed from PyTorch's by {difference:.2g} of their size")


def _check_gradient(found: torch.Tensor | None, expected: Any, edits: set[str]) -> None:
    if not edits:
        return
    errors, lengths = _lengths(expected if found is None else found.numpy() - expected), _lengths(expected)
    is_close = np.linalg.norm(errors) <= _GRADIENT_TOLERANCE * np.linalg.norm(lengths)
    if any("Function" in edit for edit in edits):
        is_close &= np.any(errors <= _DERIVATIVE_TOLERANCE * lengths)
    if not is_close:
        raise Unconvertible(f"it sets its own gradient with {', '.join(sorted(edits))}")


def _lengths(gradients: Any) -> np.ndarray:
    return np.linalg.norm(np.nan_to_num(gradients, posinf=0, neginf=0).reshape(len(gradients), -1), axis=1)
