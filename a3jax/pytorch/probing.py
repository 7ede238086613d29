"""Tries a model on three noise images, to learn how it has to be run and what an export would leave out."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from a3jax.core.errors import InputError, out_of_memory
from a3jax.pytorch.failures import described
from a3jax.pytorch.inputs import InputLayout
from a3jax.pytorch.runner import Runner
from a3jax.pytorch.snapshot import Placement, Snapshot
from a3jax.pytorch.watchers import LastLayer

# Logits that should be equal may differ by this share of their size.
ROUNDING = 1e-5
# A draw that picks a branch can come out the same a few times running.
SEEDS_TRIED = 30
# A quantiser that takes its range from the batch moves the logits by less than this share of their size.
_SLIGHT_BATCH_EFFECT = 0.05


def runner_for(model: Any, inputs: InputLayout, stochastic: bool = False) -> Runner:
    """Finds a way to call the model, and whether it is random, keeps state or depends on its batch."""
    runner, logits = _first_working_way(model, inputs)
    noise = inputs.noise()
    if gap(runner.logits(noise), logits) > ROUNDING:
        raise InputError(
            "The module gives different logits for the same images and seed, so no witness could be "
            "checked. It keeps state, or has a random generator, inside an object that a3jax can't open, "
            "such as an iterator. Keep that state in a number or a tensor."
        )
    effect = 0 if runner.one_at_a_time else _batch_effect(runner, noise, logits)
    try:
        runner.logits(noise[:1])
    except Exception:  # as after a bare squeeze(), which drops the batch axis too
        runner.needs_two_images = True
    if effect > ROUNDING and _is_accidental(runner, noise, effect):
        runner.one_at_a_time = True
        _note_draws(runner, noise)
    runner.mixes_images = effect > ROUNDING and not runner.one_at_a_time
    runner.is_random |= stochastic
    runner.export_records_draws |= stochastic and not runner.draws
    runner.is_probed = True
    return runner


def gap(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between logits, as a share of their size.

    A logit's size is at least the typical one of its row, which a class masked with -1e9 doesn't inflate.
    """
    not_finite = [np.where(np.isfinite(logits), 0, logits) for logits in (found, expected)]
    if not np.array_equal(not_finite[0], not_finite[1], equal_nan=True):
        return np.inf
    found, expected = (np.where(np.isfinite(logits), logits, 0) for logits in (found, expected))
    typical = np.maximum(np.abs(expected.max(1)), np.median(np.abs(expected), 1))
    sizes = np.maximum(np.abs(expected), typical[:, None]).clip(1e-30)
    return float(np.max(np.abs(found - expected) / sizes))


def _ways(model: Any, inputs: InputLayout) -> Iterator[Runner]:
    """Runners for each way to call the model, in order of preference."""
    for placement in Placement:
        snapshot = Snapshot(model, placement)
        own_types = snapshot.weight_types - {torch.float32} if placement is Placement.AS_GIVEN else ()
        input_types = [torch.float32, *sorted(own_types, key=str)]
        for way in itertools.product((False, True), input_types, (False, True)):
            yield Runner(snapshot, inputs, *way)


def _first_working_way(model: Any, inputs: InputLayout) -> tuple[Runner, np.ndarray]:
    """The first runner under which the model works, and its logits for the noise images."""
    failures: list[tuple[torch.device, Exception]] = []
    for runner in _ways(model, inputs):
        device, noise = runner.snapshot.device, inputs.noise()
        if failures and device != failures[0][0]:
            runner.device_failure = f"on {failures[0][0]}, with {described(failures[0][1])}"
        try:
            _try_out(runner, noise[: 1 if runner.one_at_a_time else 2])
            return runner, _note_draws(runner, noise)
        except Exception as error:  # the user's code can raise anything
            if out_of_memory(error):
                raise InputError(
                    f"The module runs out of memory on {device} with a few images ({described(error)}). If "
                    "JAX shares that device, set the environment variable "
                    "XLA_PYTHON_CLIENT_PREALLOCATE=false."
                ) from error
            failures.append((device, error))
    _, first = failures[0]
    if isinstance(first, InputError):
        raise first
    raise InputError(
        f"The module fails on float32 images shaped {inputs.module_shape}, with {described(first)}\n"
        + _remedy(model, inputs, described(first))
    ) from first


def _try_out(runner: Runner, images: np.ndarray) -> None:
    """Calls the model twice, and notes on the runner what it returns and whether it changes its state."""
    snapshot, seen = runner.snapshot, runner.seen

    def call() -> np.ndarray:
        autograd = torch.set_grad_enabled(runner.needs_autograd)
        with autograd, snapshot.generators.seeded(0), seen, LastLayer() as last:
            outputs = snapshot.carry_on(torch.from_numpy(images).to(snapshot.device, runner.input_type))
        runner.classes, runner.output_layout = outputs.shape[1], snapshot.output_layout
        runner.ending = last.ending(outputs, max(ROUNDING, 2 * seen.coarse_rounding))
        return outputs.numpy(force=True)

    snapshot.start_again(copies_each_time=False)
    with runner.running(0):
        remembers = gap(call(), call()) > ROUNDING
        snapshot.note_reassigned()
    runner.usually_reassigned = set(snapshot.ever_reassigned)
    runner.changes_state = remembers or snapshot.discard_writes(thorough=True)
    if remembers:
        snapshot.start_again(copies_each_time=True)


def _note_draws(runner: Runner, noise: np.ndarray) -> np.ndarray:
    """Finds out whether the model is random, and returns its logits at seed 0."""

    def watched(seed: int) -> tuple[np.ndarray, Any, Any]:
        with runner.running(seed):
            states = runner.snapshot.generators.states
            before = states()
            return runner(torch.from_numpy(noise)).numpy(force=True), before, states()

    logits, before, after = watched(0)
    runner.draws = before != after
    others = (runner.logits(noise, seed) for seed in range(1, SEEDS_TRIED))
    runner.is_random = runner.draws and any(gap(other, logits) for other in others)
    # A module that seeds the generator by itself leaves it in the same state, whatever it found.
    runner.export_records_draws = runner.draws and before[1] == after[1] and watched(1)[2][0] != after[0]
    return logits


def _batch_effect(runner: Runner, noise: np.ndarray, logits: np.ndarray) -> float:
    """How far other images in the batch move the first image's logits, as a share of their size."""
    first = noise[:1]
    neighbours = [first, 0.02 * first, 1 - 0.02 * first]
    found = [runner.logits(np.concatenate([first, other, other]))[:1] for other in neighbours]
    if runner.draws and not runner.is_random:  # noise from a fixed seed goes by the place in the batch
        found.append(runner.logits(noise[::-1].copy())[-1:])
    return max(gap(row, logits[:1]) for row in found)


def _is_accidental(runner: Runner, noise: np.ndarray, effect: float) -> bool:
    """Whether the batch matters by accident, as to a quantiser's range, a branch or the order of draws.

    A module that is built on its batch's statistics means nothing on one image. It keeps its batch,
    and `evaluate` refuses it.
    """
    if runner.seen.normalises or runner.needs_two_images:
        return False
    alone = [runner.logits(image[None]) for image in noise]
    if all(np.array_equal(logits, alone[0]) for logits in alone):
        return False
    quantises = any(type(layer).__module__.startswith("torch.ao.") for layer in runner.snapshot.reach.modules)
    explained = quantises or runner.changes_state or runner.seen.reads_values or runner.draws
    return explained or effect < _SLIGHT_BATCH_EFFECT


def _remedy(model: Any, inputs: InputLayout, failure: str) -> str:
    """Advice for a model that fails however it is called, found by trying other shapes of input."""

    def takes(*shape: int) -> bool:
        with contextlib.suppress(Exception):
            snapshot = Snapshot(model)
            with snapshot.generators.seeded(0):
                snapshot(torch.zeros(2, *shape, dtype=torch.float32, device=snapshot.device))
            return True
        return False

    shape = inputs.shape
    if "required" in failure and "argument" in failure:
        return (
            "It needs a second argument, and a3jax passes only the images. Give the others in a wrapper, "
            "such as `lambda x: model(x, False)`."
        )
    if not inputs.channels_first:
        return f"Check that input_shape={shape} is one image's (H, W, C), and that any batch size works."
    if len(shape) > 1 and takes(shape[-1], *shape[:-1]):
        order = ", ".join(map(str, (0, len(shape), *range(1, len(shape)))))
        return (
            "The images have channels last, and it takes channels first. Pass "
            f"`torch.as_tensor(images).permute({order})`."
        )
    if takes(1, *shape):
        return "The images have no channel axis, and it needs one. Pass `images[:, None]`."
    return "It must take a batch of any size, with channels first, as its only argument."
