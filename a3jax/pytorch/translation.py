"""Translates a module into JAX's own operators: export it, check the export and lower its graph.

The export is checked in PyTorch, which compiles nothing. An evaluation compares the translation itself with
the module, on the user's images.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from a3jax.core.classifier import Classifier
from a3jax.pytorch.callback import calling_back
from a3jax.pytorch.exporting import Export, exported
from a3jax.pytorch.failures import Unconvertible
from a3jax.pytorch.graph import lower
from a3jax.pytorch.hashes import Recent
from a3jax.pytorch.layout import Tensor
from a3jax.pytorch.original import TorchOriginal
from a3jax.pytorch.probing import gap
from a3jax.pytorch.reach import is_torchscript
from a3jax.pytorch.runner import Runner, gradient_of
from a3jax.pytorch.snapshot import Placement, Snapshot
from a3jax.pytorch.watchers import Watcher, custom_functions

_LOGIT_TOLERANCE = 1e-3  # of a logit's size; rounding gives about 1e-6
_GRADIENT_TOLERANCE = 0.02  # in norm, since a ReLU near zero can flip
_DERIVATIVE_TOLERANCE = 1e-3  # for the image that agrees best, in which few ReLUs have flipped
_SUBNORMAL_NOTE = (
    "JAX takes numbers as small as the module's {:.0e} for 0, so its translation uses 1e-38 there. Verdicts "
    "come from the module."
)
# Reusing a jitted function lets JAX reuse its traces and compiled code.
_functions: Recent[Callable[..., jax.Array]] = Recent()


def translated(model: Any, runner: Runner) -> Classifier:
    """The module as a JAX classifier. Raises `Unconvertible` unless its export does what it does."""
    _refuse_untranslatable(runner)
    on_cpu, inputs = runner.on(Snapshot(model, Placement.ON_CPU)), runner.inputs
    on_cpu.input_type = torch.float32
    group = 2 if runner.needs_two_images else 1  # the export's batch size
    images = inputs.noise()[: group if runner.is_random else None]
    logits, batch = on_cpu.logits(images), Tensor.of(images).laid(inputs.order)
    export, values = _checked_export(on_cpu, images, logits, group)
    with on_cpu.running(0) as network:
        graph, weights = lower(export, network, inputs, runner.returns_vector)
    if graph.is_random and not runner.export_records_draws:
        raise Unconvertible("it seeds PyTorch's generator by itself")

    function = _functions.get((export, graph.constants_hash, inputs), graph.jitted)
    # Tracing shows whether the rules cover the options that the graph uses.
    jax.eval_shape(function, weights, batch, *[jax.random.key(0)] if graph.is_random else [])
    if graph.is_random:
        # JAX's draws differ from PyTorch's, so no evaluation could compare the two. This uses PyTorch's.
        _check_in_jax(dataclasses.replace(graph, replayed=values).jitted(), weights, batch, logits)
        runner.is_random = True  # its draws may reach the logits only on some inputs

    @functools.cache
    def checked() -> Callable[..., jax.Array]:
        """The function to call outside an evaluation, where nothing else compares it with the module."""
        try:
            if not runner.is_random:
                _check_in_jax(function, weights, batch, logits)
        except Unconvertible as obstacle:
            message = f"The model runs in PyTorch, and ignores its params, because {obstacle}."
            warnings.warn(message, stacklevel=2)
            return calling_back(runner)
        return function

    apply = TorchOriginal(lambda *given: checked()(*given), function, jax.tree.leaves(weights), runner, True)
    notes = [_SUBNORMAL_NOTE.format(graph.subnormals[0])] if graph.subnormals else []
    return Classifier(apply, weights, runner.is_random, tuple(notes))


def _refuse_untranslatable(runner: Runner) -> None:
    snapshot = runner.snapshot
    if any(map(is_torchscript, snapshot.leaves)):
        raise Unconvertible("it holds TorchScript, which torch.export can't read")
    if any("quantized.dynamic" in type(layer).__module__ for layer in snapshot.reach.modules):
        raise Unconvertible("it is dynamically quantised, which only PyTorch's own kernels compute")
    if runner.seen.autocasts:
        raise Unconvertible("it uses torch.autocast, whose rounding only PyTorch reproduces")
    if runner.is_random and not runner.export_records_draws:
        raise Unconvertible("its random numbers don't all come from PyTorch's global generator")
    if runner.mixes_images:
        raise Unconvertible("an image's logits change with the other images in its batch")
    if snapshot.has_unseen_layers:
        raise Unconvertible("it calls a layer with buffers that a3jax can't find among its attributes")


def _checked_export(runner: Runner, images: np.ndarray, logits: np.ndarray, group: int) -> tuple[Export, Any]:
    """Exports for `group` images and checks the result. Also returns the nodes' values in the last run."""
    for leaf in runner.snapshot.leaves:  # only the path from the images is to have a gradient
        if isinstance(leaf, torch.Tensor):
            leaf.requires_grad_(False)
    runner.snapshot.start_again(runner.changes_state)
    slopes = torch.from_numpy(np.random.default_rng(0).standard_normal(logits.shape, np.float32))
    edits, gradient = _edited_gradient(runner, images, slopes)
    with runner.running(0) as network:
        export = exported(network, torch.from_numpy(images[:group]), keep_gradient_stops=bool(edits))

    # An export that was kept is checked too, in case the module has changed where a3jax can't see.
    points, parts = torch.from_numpy(images).requires_grad_(bool(edits)), []
    with runner.running(0) as network:
        for some in torch.cat([points, points[: -len(points) % group]]).split(group):
            values = export.run(export.module.graph.nodes, network, some)
            parts.append(values[export.logits])
        found = torch.cat(parts)[: len(points)]
        _check_logits(found.numpy(force=True), logits, "once exported,")
        if edits:
            _check_gradient(gradient_of(found, points, slopes), gradient, edits)
    return export, values


def _edited_gradient(runner: Runner, images: np.ndarray, slopes: torch.Tensor) -> tuple[set[str], Any]:
    """The ways in which the module alters its gradient, as by `detach()`, and the gradient that results."""
    points = torch.from_numpy(images).requires_grad_()
    try:
        with runner.running(0):
            with Watcher() as watcher:
                logits = runner(points)
            if edits := custom_functions(logits) or watcher.edits:
                gradient_of(logits, points, slopes)
    except Exception:  # the user's code can raise anything
        return set(), None
    # There may be none to be faithful to, as when the whole backbone is under no_grad.
    return (set() if points.grad is None else edits), points.grad


def _check_in_jax(function: Callable[..., Any], weights: Any, batch: np.ndarray, logits: np.ndarray) -> None:
    with jax.core.eval_context(), jax.default_matmul_precision("highest"):
        _check_logits(np.asarray(function(weights, batch)).reshape(logits.shape), logits, "in JAX")


def _check_logits(found: np.ndarray, expected: np.ndarray, where: str) -> None:
    if (difference := gap(found, expected)) > _LOGIT_TOLERANCE:
        raise Unconvertible(f"{where} its logits differed from PyTorch's by {difference:.2g} of their size")


def _check_gradient(found: torch.Tensor, expected: torch.Tensor, edits: set[str]) -> None:
    errors, lengths = (x.nan_to_num(0, 0, 0).flatten(1).norm(dim=1) for x in (found - expected, expected))
    is_close = errors.norm() <= _GRADIENT_TOLERANCE * lengths.norm()
    if any("Function" in edit for edit in edits):
        is_close &= torch.any(errors <= _DERIVATIVE_TOLERANCE * lengths)
    if not is_close:
        raise Unconvertible(f"it sets its own gradient with {', '.join(sorted(edits))}")
