"""Checks a3jax on this machine's GPU or TPU, and times it beside PyTorch.

On a CPU it runs at small sizes, with an accelerator's batch sizes and rounding acted out. With --estimate it
needs no accelerator: it compiles four networks' gradients for an H100, and estimates their speed there.
"""

import importlib.util
import sys
from collections.abc import Sequence

import jax
import numpy as np
from absl import flags

from a3jax.output import tables
from experiments import launch
from experiments.accelerator import absent_gpu, estimates
from experiments.accelerator.measures import Row
from experiments.accelerator.runner import Runner
from experiments.accelerator.sizes import FULL, SMALL, Sizes

FLAGS = flags.FLAGS
_HERE = "experiments.accelerator"
# Guesses at the seconds that each part takes on a GPU, most of which go to compiling.
_CHECKS = {"exact": 35, "resume": 10, "memory": 40, "precision": 35}
_TIMINGS = {"wrn": 50, "resnet": 75, "vit": 55, "autoattack": 50}
_TORCH_TIMINGS = {"wrn": 10, "resnet": 10, "vit": 10, "autoattack": 60}
_STARTS = {"JAX": 20, "PyTorch": 15}
# pyautoattack takes about as long for each image as so many of our gradients, if it has half our speed.
_AUTOATTACK_GRADIENTS = 10_000


def _in_torch(part: str) -> str:
    return f"{part} in PyTorch"


def _shares(parts: Sequence[str]) -> dict[str, float]:
    shares: dict[str, float] = {part: (_CHECKS | _TIMINGS)[part] for part in parts}
    shares |= {_in_torch(part): _TORCH_TIMINGS[part] for part in parts if part in _TORCH_TIMINGS}
    return shares | (_STARTS if set(parts) & set(_TIMINGS) else {"JAX": _STARTS["JAX"]})


def _autoattack_images(sizes: Sizes, gradients_per_second: float) -> int:
    """As many as the slower side should manage in half of its time."""
    fewest, most = sizes.autoattack_images
    fitting = gradients_per_second * _TORCH_TIMINGS["autoattack"] / 2 / _AUTOATTACK_GRADIENTS
    return int(np.clip(fitting // fewest * fewest, fewest, most))


def _print_table(title: str, rows: list[Row]) -> None:
    if rows:
        print(f"\n{title}\n\n{tables.markdown(rows)}", flush=True)


def _torch_is_ready(runner: Runner, platform: str) -> bool:
    ready, description = runner.run("PyTorch", f"{_HERE}.hardware:of_torch", platform) or (False, "")
    if description:
        print(f"\n{description}{'' if ready else ', so its side is skipped'}.", flush=True)
    if ready and "autoattack" in FLAGS.parts and not importlib.util.find_spec("pyautoattack"):
        print("pyautoattack is not installed, so its side is skipped.")
        runner.skip(_in_torch("autoattack"))
    return ready


def _time_both_sides(runner: Runner, sizes: Sizes, platform: str) -> None:
    jobs: dict[str, tuple[str, tuple[object, ...]]] = {}
    results: dict[str, Row] = {}

    def time_on(side: str, part: str, name: str) -> None:
        function, arguments = jobs[part]
        row = runner.run(name, f"{_HERE}.{side}:{function}", sizes, *arguments)
        results[part] = results.get(part, {}) | (row or {})

    for part, network in sizes.networks.items():
        jobs[part] = "gradients", (network,)
        time_on("our_timings", part, part)
    images = _autoattack_images(sizes, results["wrn"].get("Gradients/s", 0))
    jobs["autoattack"] = "autoattack", (sizes.networks["wrn"], images)
    time_on("our_timings", "autoattack", "autoattack")

    runner.end_process()  # JAX holds most of a GPU's memory for as long as it lives
    if _torch_is_ready(runner, platform):
        for part in jobs:
            time_on("torch_timings", part, _in_torch(part))

    _print_table(
        "The default attack's steps, against PyTorch's bare input gradients",
        [
            {"Network": str(network)} | _with_ratio(results[part], "Gradients/s", "PyTorch's")
            for part, network in sizes.networks.items()
            if results[part]
        ],
    )
    if results["autoattack"]:
        cut = f", with {sizes.autoattack_steps} steps for each attack" * bool(sizes.autoattack_steps)
        _print_table(
            f"autoattack on {sizes.networks['wrn']}{cut}, from start to end with compilation",
            [_with_ratio(results["autoattack"], "pyautoattack's", "Seconds")],
        )


def _with_ratio(row: Row, above: str, below: str) -> Row:
    return row | {"Faster ×": f"{row[above] / row[below]:.2f}"} if row.get(above) and row.get(below) else row


def main(_: list[str]) -> None:
    if FLAGS.estimate:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_compilation_cache", False)  # or no compilation would be timed
        print(tables.markdown(list(estimates.rows(FLAGS.cards, FLAGS.torch))))
        return
    runner = Runner(60 * FLAGS.minutes, _shares(FLAGS.parts))
    try:
        if hardware := runner.run("JAX", f"{_HERE}.hardware:of_jax"):
            platform, description = hardware
            sizes = SMALL if platform == "cpu" else FULL
            acted = " It found no accelerator, so one is acted out at small sizes, and the times mean little."
            print(f"{description}.{acted * (platform == 'cpu')}", flush=True)
            checked = [runner.run(part, f"{_HERE}.checks:{part}", sizes) for part in _CHECKS]
            _print_table("Checks that passed", [row for rows in checked for row in rows or ()])
            _time_both_sides(runner, sizes, platform)
    finally:
        runner.end_process()
    _print_table("Failed", [{"Part": part, "Why": why} for part, why in runner.failures.items()])
    sys.exit(bool(runner.failures))


if __name__ == "__main__":
    parts = [*_CHECKS, *_TIMINGS]
    flags.DEFINE_list("parts", parts, "The checks and timings to run.")
    flags.register_validator("parts", set(parts).issuperset, f"Choose from {', '.join(parts)}.")
    flags.DEFINE_float("minutes", 7.75, "The most time for all the parts together.", lower_bound=0)
    flags.DEFINE_bool("estimate", False, "Only estimate an H100's speed. It needs JAX's CUDA plugin.")
    flags.DEFINE_bool(
        "torch", False, "With --estimate, take PyTorch's and timm's networks in place of the zoo's."
    )
    flags.DEFINE_list("cards", [], "With --estimate, other GPUs to compile for.")
    flags.register_validator(
        "cards", set(absent_gpu.CARDS).issuperset, f"Choose from {', '.join(absent_gpu.CARDS)}."
    )
    launch.run(main)
