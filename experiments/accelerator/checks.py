"""Evaluations whose answers are known. Each check gives rows for a table, or raises `CheckFailed`."""

import contextlib
import functools
import math
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import a3jax
from a3jax import demo
from a3jax.core.errors import out_of_memory
from a3jax.engine import platform, threads
from a3jax.engine.search_model import SearchModel
from experiments.launch import Row
from experiments.linear import QUICK, Linear, apply
from experiments.timing import ours

_PRECISION_TOLERANCE = 1 / 1000  # of the images, rounded up
_FILLER_BYTES = 32 << 20


class CheckFailed(Exception):
    pass


def exact(attacks: Sequence[str] = ("a3-plus", "a3", "autoattack")) -> list[Row]:
    """Each attack finds the robust set that the linear model's closed form gives."""
    linear, rows = Linear.make(), []
    for attack in attacks:
        report, compilations = ours.with_compilations(functools.partial(linear.evaluate, attack=attack))
        _require_exact(linear, report)
        _require_verified(report, linear.model)
        rows.append(_row(f"{attack} equals the closed form", report) | {"Compilations": compilations})
    return rows


def resume() -> list[Row]:
    """A run that gets SIGTERM halfway is finished by the next call, which repeats none of its passes."""
    linear = Linear.make()
    with _search_passes() as whole:
        unstopped = linear.evaluate()

    def preempt(launched: list[int]) -> None:
        if len(launched) == len(whole) // 2:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(3 * threads.TICK)  # or the round would end before the signal is seen

    with tempfile.TemporaryDirectory() as folder:
        with _search_passes(preempt) as before, contextlib.suppress(KeyboardInterrupt):
            linear.evaluate(out_dir=folder)
        _require(a3jax.load_report(folder).partial, "The signal did not stop the run.")
        with _search_passes() as after:
            report = linear.evaluate(out_dir=folder)
        _require_exact(linear, report)
        _require(np.array_equal(report.adversarial, unstopped.adversarial), "Resuming changed the witnesses.")
    passes = f"{len(before)} + {len(after)} passes for {len(whole)}"
    _require(len(before) + len(after) == len(whole), f"The stopped and the resumed run launched {passes}.")
    return [_row(f"Stopped and resumed, in {passes}", report)]


def memory() -> list[Row]:
    """A run whose memory is taken away in mid-round goes on with smaller batches, to the exact answer."""
    device, filler = jax.local_devices()[0], list[jax.Array]()
    # The images are few, since a GPU waits ten seconds before each refusal of memory.
    images, units, how = (60, 64, "an injected") if device.platform == "cpu" else (512, 1 << 18, "a real")
    linear = Linear.make(n=images)
    model = _with_wide_layer(linear, units)

    def take_memory(launched: list[int]) -> None:
        """After the first pass, the large batch no longer fits."""
        if len(launched) == 1 or launched[-1] < roomy.batch_size:
            return
        if device.platform == "cpu":
            raise ValueError("RESOURCE_EXHAUSTED: Out of memory, as injected.")
        if not filler:
            hidden_bytes = 4 * units * roomy.batch_size
            _fill(device, filler, leaving=3 * hidden_bytes // 4)

    with jax.default_device(device):
        roomy = linear.evaluate(model, attack=QUICK, precision="float32")
        with _search_passes(take_memory):
            report = linear.evaluate(model, attack=QUICK, precision="float32")
    for array in filler:
        array.delete()
    _require(report.batch_size < roomy.batch_size, "The run never lacked memory, so nothing was checked.")
    _require_exact(linear, report)
    return [_row(f"Recovered from {how} lack of memory at batch {roomy.batch_size}", report)]


def precision() -> list[Row]:
    """The demo model's robust count is the same in the fastest precision as in float32."""
    device, model, (images, labels) = jax.local_devices()[0], demo.load_model(), demo.load_digits()
    if len(platform.platform_of(device).precisions) == 1:
        return [{"Check": "This device has only float32, so there is no precision to compare"}]
    n, attack = (32, "i-fgsm") if device.platform == "cpu" else (len(images), "a3-plus")
    fast, slow = (
        a3jax.evaluate(
            model, images[:n], labels[:n], "Linf", demo.EPS, attack, precision=name, progress=False
        )
        for name in ("auto", "float32")
    )
    _require(fast.precision != slow.precision, "The search chose float32 by itself, so nothing was checked.")
    _require(
        abs(fast.robust_count - slow.robust_count) <= math.ceil(_PRECISION_TOLERANCE * n),
        f"{fast.robust_count} images are robust in {fast.precision}, and {slow.robust_count} in float32.",
    )
    _require_verified(fast, model)
    check = f"{attack} on the demo model"
    return [_row(check, report) | {"Rejected points": report.rejected_points} for report in (fast, slow)]


@contextlib.contextmanager
def _search_passes(fault: Callable[[list[int]], None] = lambda _: None) -> Iterator[list[int]]:
    """Records the batch size of each pass that the search launches. `fault` sees the list before each."""
    observe, lock, launched = SearchModel.observe, threading.Lock(), list[int]()

    def watched(model: SearchModel, query: Any, labels: Any, *arguments: Any) -> Any:
        with lock:
            if threading.current_thread() is not threading.main_thread():  # it only tries precisions
                launched.append(len(labels))
                fault(launched)
            return observe(model, query, labels, *arguments)

    with mock.patch.object(SearchModel, "observe", watched):
        yield launched


def _fill(device: Any, filler: list[jax.Array], leaving: int) -> None:
    """Takes all of a device's free memory, but for so many bytes."""

    def allocate(size: int) -> jax.Array:
        return jnp.zeros(size // 4, jnp.float32, device=device).block_until_ready()

    # The spared bytes are held while filling, so that they stay in one piece.
    spared = allocate(leaving)
    try:
        while (stats := device.memory_stats())["bytes_limit"] - stats["bytes_in_use"] > 2 * _FILLER_BYTES:
            filler.append(allocate(_FILLER_BYTES))
    except Exception as error:
        if not out_of_memory(error):  # running out only means that scraps are left
            raise
    finally:
        spared.delete()


def _with_wide_layer(linear: Linear, units: int) -> a3jax.Classifier:
    """The same function, computed through a hidden layer that takes memory in proportion to the batch."""
    basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(units, linear.images[0].size)))

    def detour(params: Any, images: jax.Array) -> jax.Array:
        hidden = images.reshape(len(images), -1) @ params["basis"].T
        # This is the identity, in a form that keeps XLA from merging the two products.
        return apply(params, (jax.nn.relu(hidden) - jax.nn.relu(-hidden)) @ params["basis"])

    return a3jax.Classifier(detour, linear.params | {"basis": basis.astype(np.float32)})


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


def _require_exact(linear: Linear, report: a3jax.Report) -> None:
    wrong = np.flatnonzero(report.robust != linear.exact(report.norm, report.eps)).tolist()
    _require(not wrong, f"In {report.precision}, {report.attack} differs from the closed form on {wrong}.")


def _require_verified(report: a3jax.Report, model: a3jax.Classifier) -> None:
    verification = a3jax.verify(report, model)
    _require(verification, f"The report of {report.attack} does not verify: {verification}")


def _row(check: str, report: a3jax.Report) -> Row:
    return {"Check": check, **ours.describe(report), "Seconds": f"{report.seconds:.1f}"}
