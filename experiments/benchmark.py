"""Runs a3jax and its peers in turn, on the same weights and images. docs/speed.md has the results.

Each side uses a GPU if it has one. Keep the machine otherwise idle.
"""

import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from a3jax.core.errors import InputError
from experiments import launch, reference
from experiments.reference import Setting
from experiments.speed import ours, pytorch
from experiments.speed.workers import Worker

Row = dict[str, Any]

FLAGS = flags.FLAGS
_RESNET20 = "cifar10_resnet20_pgd_at:Linf:8/255:500"
_RESNET3B2 = "cifar10_resnet3b2_bn:Linf:4/255:1000"


def _spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, and the range if there is one."""
    span = f" ({min(values):{form}} to {max(values):{form}})" * (len(values) > 1)
    return f"{statistics.median(values):{form}}{span}"


def _ratios(above: Sequence[float], below: Sequence[float]) -> str:
    return _spread([a / b for a, b in zip(above, below, strict=True)])


def steps(setting: Setting, folder: Path) -> Row:
    """Attack steps per second, against PyTorch's bare input gradient."""
    with Worker() as us, Worker() as torch, Worker() as other:
        tuning = torch(pytorch.best_tuning, setting, folder, FLAGS.seconds / 4)
        (_, cold), (rate, warm) = (us(ours.steps, setting, folder, "apgd", 1) for _ in range(2))
        count = max(math.ceil(FLAGS.seconds * rate / setting.n), 2)
        us(ours.steps, setting, folder, "smoothed", 1)
        trials: dict[str, Callable[[], float]] = {
            "torch": lambda: torch(pytorch.gradients_per_second, setting, folder, tuning, FLAGS.seconds),
            "apgd": lambda: us(ours.steps, setting, folder, "apgd", count)[0],
            "smoothed": lambda: us(ours.steps, setting, folder, "smoothed", count)[0],
        }
        if FLAGS.foolbox:
            from experiments.speed.foolbox_pgd import steps_per_second

            few = math.ceil(FLAGS.seconds * other(steps_per_second, setting, folder, 1) / setting.n)
            trials["foolbox"] = lambda: other(steps_per_second, setting, folder, few)
        turns = [{name: trial() for name, trial in trials.items()} for _ in range(FLAGS.repeats)]
        rates = {name: [turn[name] for turn in turns] for name in trials}
        return {
            "PyTorch's best": str(tuning),
            "Its gradients/s": f"{statistics.median(rates['torch']):,.1f}",
            "APGD steps ×": _ratios(rates["apgd"], rates["torch"]),
            "Smoothed steps ×": _ratios(rates["smoothed"], rates["torch"]),
            "Foolbox's PGD ×": _ratios(rates["foolbox"], rates["torch"]) if FLAGS.foolbox else "",
            "Compilation, s": f"{cold - warm:.0f}",
            "Peak MB": us.peak_megabytes(),
            "PyTorch's": torch.peak_megabytes(),
        }


def _answers(setting: Setting, folder: Path, *choices: dict[str, Any]) -> Iterator[Row]:
    """Wall time with compilation. The peer takes so long that it has `--peer_repeats`."""
    with Worker() as torch:
        tuning = torch(pytorch.best_tuning, setting, folder, FLAGS.seconds / 4)
        peer = [torch(pytorch.autoattack, setting, folder, tuning) for _ in range(FLAGS.peer_repeats)]
    peer_seconds = statistics.median(seconds for _, seconds in peer)
    for options in choices:
        results = []
        for _ in range(FLAGS.repeats):
            with Worker() as us:
                results.append(us(ours.run, setting, folder, **options))
                peak = us.peak_megabytes()
        yield {
            "Ours": ", ".join(options.values()),
            "Robust": results[0].robust,
            "Seconds": _spread([result.seconds for result in results], ".0f"),
            "pyautoattack's robust": peer[0][0],
            "Its seconds": f"{_spread([seconds for _, seconds in peer], '.0f')}, at {tuning}",
            "Faster ×": _spread([peer_seconds / result.seconds for result in results], ".1f"),
            "Gradients": results[0].backward,
            "Padding": f"{results[0].padding / results[0].forward:.1%}",
            "Peak MB": peak,
        }


def compilation(setting: Setting, folder: Path) -> Row:
    """What the default attack compiles, and what that costs beside compiling one bare gradient."""
    runs = []
    for _ in range(FLAGS.repeats):
        with Worker() as us:
            runs.append(us(ours.compilation, setting, folder))
    extra, bare, first = ([run[name] for run in runs] for name in ("extra", "bare", "first"))
    return {
        "Compilations": runs[0]["all"],
        "With the model": runs[0]["model"],
        "First run, s": _spread(first, ".1f"),
        "Beyond a second run, s": _spread(extra, ".1f"),
        "In bare gradients": _ratios(extra, bare),
    }


def hosts(setting: Setting, folder: Path) -> Iterator[Row]:
    """Two single-core processes against one, from launch to exit. Each compiles everything."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise InputError("Measuring two processes needs two cores.")
    for attack in ("a3", "a3-plus"):
        (one, alone), (two, shared) = (
            ours.on_single_cores(setting, folder, attack, cores[:count]) for count in (1, 2)
        )
        yield {
            "Attack": attack,
            "Seconds": f"{one:.0f} and {two:.0f}",
            "Faster ×": f"{one / two:.2f}",
            "Robust": f"{alone.robust_count:,} and {shared.robust_count:,}",
            "Least share": f"{2 * min(shared.passes_by_device) / shared.forward_passes:.1%}",
        }


_PLUS = {"attack": "a3-plus"}
MEASURES: dict[str, tuple[Callable[[Setting, Path], Any], list[str]]] = {
    "steps": (
        steps,
        [
            "cifar10_wrn_28_10:Linf:8/255:32",
            "cifar10_resnet18:Linf:8/255:64",
            "cifar10_resnet20_pgd_at:Linf:8/255:256",
            "mnist_trades:Linf:0.3:512",
        ],
    ),
    "autoattack": (lambda *given: _answers(*given, {"attack": "autoattack"}, _PLUS), [_RESNET3B2]),
    "default": (lambda *given: _answers(*given, _PLUS, _PLUS | {"budget": "quick"}), [_RESNET20]),
    "compilation": (compilation, [_RESNET20, _RESNET3B2]),
    "hosts": (hosts, ["cifar10_resnet3b2_bn:Linf:4/255:10000"]),
}


def _rows(name: str) -> Iterator[Row]:
    measure, settings = MEASURES[name]
    for setting in filter(reference.wanted, map(Setting.parse, FLAGS.settings or settings)):
        rows = measure(setting, Path(FLAGS.reference_dir))
        for row in [rows] if isinstance(rows, dict) else rows:
            yield {"Model": setting.model, "n": setting.n} | row


def main(_: list[str]) -> None:
    for name in FLAGS.measure:
        print(f"\n{name}\n")
        reference.tabulate(_rows(name), FLAGS.out and str(Path(FLAGS.out).with_suffix(f".{name}.csv")))


if __name__ == "__main__":
    reference.define_flags()
    flags.DEFINE_multi_enum("measure", list(MEASURES), list(MEASURES), "What to measure. It may be repeated.")
    flags.DEFINE_list("settings", [], "model:norm:eps:n, in the place of each measure's own.")
    flags.DEFINE_integer("repeats", 3, "Turns that each contender takes.", lower_bound=1)
    flags.DEFINE_integer("peer_repeats", 1, "Whole runs of pyautoattack.", lower_bound=1)
    flags.DEFINE_float("seconds", 4.0, "About how long one turn of steps lasts.", lower_bound=0.01)
    flags.DEFINE_boolean("foolbox", bool(importlib.util.find_spec("foolbox")), "Time Foolbox's PGD too.")
    launch.run(main)
