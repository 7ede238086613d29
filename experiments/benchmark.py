"""Makes the CPU's tables of docs/speed.md. a3jax and PyTorch take turns, on the same weights and images.

Each side uses a GPU if it has one. Keep the machine otherwise idle.
"""

import dataclasses
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from absl import flags

import a3jax
from experiments import launch
from experiments.launch import Row
from experiments.reference import Setting
from experiments.timing import ours, pytorch
from experiments.timing.untrained import Untrained
from experiments.timing.workers import Worker, peak_megabytes

FLAGS = flags.FLAGS
# So small a radius that no image falls, and every step has them all.
_HARMLESS = "1e-7"


def steps(setting: Setting) -> Row:
    """Attack steps per second, as a multiple of PyTorch's bare input gradients."""
    if not isinstance(setting, Untrained):
        setting = dataclasses.replace(setting, eps=_HARMLESS)
    torch_rates: list[float] = []
    turns: dict[str, list[Row]] = {"APGD": [], "a3-plus": []}
    with Worker() as us, Worker() as torch:
        tuning = torch(pytorch.best_tuning, setting, FLAGS.seconds / 4)
        for _ in range(FLAGS.repeats):
            torch_rates += torch(pytorch.gradients, setting, FLAGS.seconds, *tuning).values()
            for kind, rows in turns.items():
                rows.append(us(ours.steps, setting, kind, FLAGS.seconds))
        memory = {"Our peak MB": us(peak_megabytes), "PyTorch's": torch(peak_megabytes)}
    row: Row = {"PyTorch's batch": tuning[0], "Its gradients/s": round(statistics.median(torch_rates), 1)}
    for kind, rows in turns.items():
        ratios = [each["Gradients/s"] / rate for each, rate in zip(rows, torch_rates, strict=True)]
        row[f"A step of {kind}"] = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return row | {"Seconds to compile": turns["APGD"][0]["Seconds to compile"]} | memory


def default(setting: Setting) -> Row:
    """The default attack from a cold start and once more, against pyautoattack."""
    with Worker() as us:
        first, second = (us(ours.answer, setting, "a3-plus") for _ in range(2))
    fewer = dataclasses.replace(setting, n=min(setting.n, FLAGS.peer_images))
    with Worker() as torch:
        tuning = torch(pytorch.best_tuning, fewer, FLAGS.seconds / 4)
        peer = torch(pytorch.autoattack, fewer, None, *tuning)
    ratio = peer["pyautoattack's seconds"] * setting.n / fewer.n / first["Seconds"]
    return first | {"Second call": second["Seconds"], **peer, "Its n": fewer.n, "Faster ×": f"{ratio:.1f}"}


def hosts(setting: Setting) -> Row:
    """`a3` in two single-core processes against one, from launch to exit. Each compiles everything."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise a3jax.InputError("Measuring two processes needs two cores.")
    (one, alone), (two, shared) = (_on_cores(setting, cores[:count]) for count in (1, 2))
    return {
        "Seconds": f"{one:.0f} and {two:.0f}",
        "Faster ×": f"{one / two:.2f}",
        "Robust": f"{alone.robust_count:,} and {shared.robust_count:,}",
    }


def _on_cores(setting: Setting, cores: Sequence[int]) -> tuple[float, a3jax.Report]:
    """The seconds of `a3jax evaluate` as one process on each of these cores, joined over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        pod = [f"--coordinator_address=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={len(cores)}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "a3jax", "evaluate", "--noprogress", "--attack=a3", f"--out={out}"]
        command += [f"--model={setting.model}", f"--checkpoint={setting.checkpoint}", f"--n={setting.n}"]
        command += [f"--data={setting.data_file}", f"--norm={setting.norm}", f"--eps={setting.eps}"]
        started, processes = time.perf_counter(), []
        for place, core in enumerate(cores):
            joining = [*pod, f"--process_id={place}"] if len(cores) > 1 else []
            pinned = ["taskset", "-c", str(core), *command, *joining]
            processes.append(subprocess.Popen(pinned, env=environment, stdout=subprocess.DEVNULL))
        statuses = [process.wait() for process in processes]
        if any(statuses):
            raise RuntimeError("A process of the benchmark failed.")
        return time.perf_counter() - started, a3jax.load_report(out)


MEASURES = {
    steps: [
        Untrained("wrn-28-10", n=32, from_torch=True),
        Untrained("cifar-resnet18", n=64, from_torch=True),
        Setting("cifar10_resnet20_pgd_at", n=256),
        Setting("mnist_trades", n=512),
    ],
    default: [Setting("cifar10_resnet20_pgd_at", "Linf", "8/255", 500)],
    hosts: [Setting("cifar10_resnet3b2_bn", "Linf", "4/255", 10_000)],
}


def rows() -> Iterator[Row]:
    for measure, usual in MEASURES.items():
        if measure.__name__ in FLAGS.measure:
            for setting in [Setting.parse(text) for text in FLAGS.settings] or usual:
                yield {"Model": setting.model, "n": setting.n} | measure(setting)


if __name__ == "__main__":
    names = [measure.__name__ for measure in MEASURES]
    flags.DEFINE_multi_enum("measure", names, names, "What to measure. It may be repeated.")
    flags.DEFINE_list("settings", [], "Each is model:norm:eps:n, in the place of a measure's own.")
    flags.DEFINE_integer("repeats", 3, "The turns of steps that each side takes.", lower_bound=1)
    flags.DEFINE_float("seconds", 4.0, "About how long one turn of steps lasts.", lower_bound=0.01)
    flags.DEFINE_integer("peer_images", 500, "pyautoattack's time is scaled up from so many.", lower_bound=1)
    launch.tabulate(rows)
