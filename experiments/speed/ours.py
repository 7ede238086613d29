"""Our side of the benchmark. Everything goes through `a3jax.evaluate`, with no setting changed."""

import contextlib
import functools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import a3jax
from a3jax import attacks, kernels, models
from a3jax.core.classifier import as_classifier
from a3jax.core.images import as_pixels
from experiments.reference import Setting

# So small that no image falls, and every step has them all.
_HARMLESS = 1e-7
STEPS: dict[str, Callable[[int], attacks.Attack]] = {
    "apgd": attacks.apgd_ce,
    "smoothed": lambda steps: attacks.Restarts("smoothed", kernels.SmoothedPgd(steps)),
}


class Result(NamedTuple):
    robust: int
    seconds: float
    forward: int
    backward: int
    padding: int


@functools.cache
def load(setting: Setting, folder: Path) -> a3jax.Classifier:
    if setting.model in models.ARCHITECTURES:
        return as_classifier(models.load_checkpoint(setting.model, setting.checkpoint(folder)))
    from experiments.speed import networks

    return a3jax.from_torch(networks.load(setting, folder), setting.data(folder)[0].shape[1:])


def run(setting: Setting, folder: Path, data: Any = None, **options: Any) -> Result:
    model, (images, labels) = load(setting, folder), data or setting.data(folder)
    report = a3jax.evaluate(model, images, labels, setting.norm, setting.radius, progress=False, **options)
    counts = report.forward_passes, report.backward_passes, report.padding_passes
    return Result(report.robust_count, report.seconds, *counts)


@functools.cache
def _agreeable_data(setting: Setting, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    images = as_pixels(setting.data(folder)[0])
    return images, np.asarray(jax.jit(load(setting, folder))(images)).argmax(1)


def steps(setting: Setting, folder: Path, kind: str, count: int) -> tuple[float, float]:
    """The attack's gradients per second, and the seconds of the whole call."""
    model, data = load(setting, folder), _agreeable_data(setting, folder)
    report = a3jax.evaluate(model, *data, eps=_HARMLESS, attack=STEPS[kind](count), progress=False)
    return gradients_per_second(report), report.seconds


def gradients_per_second(report: a3jax.Report) -> float:
    """Those of its first attack, without the clean pass and the checks."""
    return report.shares[0].backward_passes / report.shares[0].seconds


def compilation(setting: Setting, folder: Path) -> dict[str, float]:
    """What a process's first run of the default attack compiles, and its seconds beyond a second run's."""
    model, (images, _), names = load(setting, folder), setting.data(folder), []
    jax.jit(jax.lax.neg)(1.0)  # starts the backend
    started = time.perf_counter()
    gradient = jax.grad(lambda x, params: model.apply(params, x)[:, 0].sum())
    jax.jit(gradient).lower(as_pixels(images[:8]), model.params).compile()
    bare = time.perf_counter() - started

    def listen(event: str, duration_secs: float, **about: Any) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(about["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    first, second = (run(setting, folder).seconds for _ in range(2))
    with_model = sum(name in ("jit(search)", "jit(verdict)") for name in names)
    return {"all": len(names), "model": with_model, "extra": first - second, "bare": bare, "first": first}


def on_single_cores(
    setting: Setting, folder: Path, attack: str, cores: list[int]
) -> tuple[float, a3jax.Report]:
    """The wall time of `a3jax evaluate` as one process on each of these cores, joined over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = [f"--coordinator_address=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={len(cores)}"]
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        flags = {"model": setting.model, "checkpoint": setting.checkpoint(folder), "out": out}
        flags |= {"data": setting.data_file(folder), "n": setting.n, "norm": setting.norm, "eps": setting.eps}
        command = [sys.executable, "-m", "a3jax", "evaluate", "--noprogress", f"--attack={attack}"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        started, processes = time.perf_counter(), []
        for place, core in enumerate(cores):
            pinned = f"env JAX_PLATFORMS=cpu JAX_ENABLE_COMPILATION_CACHE=0 taskset -c {core}".split()
            joined = [*pod, f"--process_id={place}"] * (len(cores) > 1)
            process = subprocess.Popen([*pinned, *command, *joined], stdout=subprocess.DEVNULL)
            processes.append(stack.enter_context(process))
        if any(process.wait() for process in processes):
            raise RuntimeError("A process of the benchmark failed.")
        return time.perf_counter() - started, a3jax.load_report(out)
