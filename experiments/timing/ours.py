"""Times a3jax, through `a3jax.evaluate` with no setting changed. Like PyTorch, it gets one device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

import a3jax
from a3jax import attacks, kernels
from experiments.launch import Row
from experiments.reference import Setting

# One try of so many steps, with each attack's main kernel.
_STEPS: dict[str, Callable[[int], attacks.Attack]] = {
    "APGD": attacks.apgd_ce,
    "a3-plus": lambda steps: attacks.Restarts("smoothed", kernels.SmoothedPgd(steps)),
}


def hardware() -> Row:
    """Describes JAX's devices. Asking claims the accelerator, so only a worker may call this."""
    devices = jax.local_devices()
    description = f"JAX {jax.__version__} on {len(devices)} × {devices[0].device_kind}"
    return {"platform": devices[0].platform, "description": description}


def with_compilations(evaluate: Callable[[], a3jax.Report]) -> tuple[a3jax.Report, int]:
    """The report, and how many programs XLA compiled for it."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        return evaluate(), sum(event.endswith("backend_compile_duration") for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def describe(report: a3jax.Report) -> Row:
    return {
        "Robust": report.robust_count,
        "Precision": report.precision,
        "Batch": report.batch_size,
        "Useful rows": f"{1 - report.padding_passes / report.forward_passes:.0%}",
    }


def answer(setting: Setting, attack: Any) -> Row:
    """Times one evaluation from start to end. A worker's first call includes compilation."""
    report, compilations = with_compilations(lambda: _evaluate(setting, attack))
    return {"Seconds": round(report.seconds, 2), **describe(report), "Compilations": compilations}


def steps(setting: Setting, kind: str, seconds: float, least_steps: int = 2) -> Row:
    """Measures an attack's gradients per second, overheads included, in a run of about `seconds`."""
    rate, first_call = _warm_up(setting, kind)
    report = _evaluate(setting, _STEPS[kind](max(math.ceil(seconds * rate / setting.n), least_steps)))
    if report.robust_count < report.clean_count:
        raise RuntimeError("Some images fell, so the two sides would not do the same work.")
    return {"Gradients/s": round(_gradients_per_second(report), 1), **describe(report), **first_call}


@functools.cache
def _warm_up(setting: Setting, kind: str) -> tuple[float, Row]:
    """Compiles the attack. Returns its rough gradients per second, and what compiling cost."""
    cold, compilations = with_compilations(lambda: _evaluate(setting, _STEPS[kind](2)))
    warm = _evaluate(setting, _STEPS[kind](2))
    extra = round(cold.seconds - warm.seconds, 1)
    return _gradients_per_second(warm), {"Compilations": compilations, "Seconds to compile": extra}


def _gradients_per_second(report: a3jax.Report) -> float:
    """The rate of the run's first attack, without the clean pass and the checks."""
    return report.shares[0].backward_passes / report.shares[0].seconds


@functools.cache
def _inputs(setting: Setting) -> tuple[Any, Any, Any]:
    return setting.load(), *setting.data()


def _evaluate(setting: Setting, attack: Any) -> a3jax.Report:
    with jax.default_device(jax.local_devices()[0]):
        return a3jax.evaluate(*_inputs(setting), setting.norm, setting.radius, attack, progress=False)
