"""Checks a3jax on this machine's GPU or TPU, and times it beside PyTorch.

On a CPU it runs at small sizes, with an accelerator's batch sizes and rounding acted out. With --estimate it
needs no accelerator: it compiles four networks' gradients for an H100, and estimates their speed there.
"""

import dataclasses
import importlib.util
import sys
from typing import Any

import numpy as np
from absl import flags

from a3jax import attacks
from a3jax.output import tables
from experiments import launch
from experiments.accelerator import absent_gpu, estimates
from experiments.accelerator.runner import Runner
from experiments.launch import Row
from experiments.timing.untrained import Untrained

FLAGS = flags.FLAGS
# Guesses at the seconds that each part takes on a GPU, most of which go to compiling.
_CHECKS = {"exact": 35, "resume": 10, "memory": 40, "precision": 35}
_TIMINGS = {"wrn": 50, "resnet": 75, "vit": 55, "autoattack": 50}
_TORCH_TIMINGS = {"wrn": 10, "resnet": 10, "vit": 10, "autoattack": 60}
_TORCH_BATCHES = {"wrn": 256, "resnet": 128, "vit": 128}
_NETWORKS = {
    "wrn": Untrained("wrn-28-10", n=1024),
    "resnet": Untrained("resnet50", n=512),
    "vit": Untrained("vit-s", n=512),
}
_CUT_DOWN = {part: Untrained(f"{network.model}, cut down", n=2) for part, network in _NETWORKS.items()}
# pyautoattack takes about as long for each image as so many of our gradients, if it has half our speed.
_AUTOATTACK_GRADIENTS = 10_000


def _shares() -> dict[str, float]:
    """The expected seconds of each part to run. The parts "JAX" and "PyTorch" start those processes."""
    shares: dict[str, float] = {"JAX": 20} | {part: (_CHECKS | _TIMINGS)[part] for part in FLAGS.parts}
    for part in sorted(_TIMINGS.keys() & FLAGS.parts):
        package = "pyautoattack" if part == "autoattack" else "torch"
        if importlib.util.find_spec(package):
            shares |= {"PyTorch": 15, f"{part} in PyTorch": _TORCH_TIMINGS[part]}
        else:
            print(f"{package} is not installed, so PyTorch's side of {part} is skipped.")
    return shares


def time_both_sides(runner: Runner, platform: str) -> None:
    small = platform == "cpu"
    networks = _CUT_DOWN if small else _NETWORKS
    seconds, least_steps = (0.02, 2) if small else (3.0, 32)
    steps = {
        part: runner.run(part, "timing.ours:steps", network, "a3-plus", seconds, least_steps)
        for part, network in networks.items()
    }
    images, cut_to = (2, 3) if small else (_autoattack_images(steps["wrn"].get("Gradients/s", 0)), None)
    attacked = dataclasses.replace(networks["wrn"], n=images)
    answer = runner.run("autoattack", "timing.ours:answer", attacked, autoattack(cut_to))

    runner.end_process()  # JAX holds most of a GPU's memory for as long as it lives
    torch = runner.run("PyTorch", "timing.pytorch:hardware")
    if torch.get("platform") == platform:
        print(f"\n{torch['description']}, at its defaults.", flush=True)
        for part, network in networks.items():
            arguments = network, seconds, min(_TORCH_BATCHES[part], network.n)
            steps[part] |= runner.run(f"{part} in PyTorch", "timing.pytorch:gradients", *arguments)
        answer |= runner.run("autoattack in PyTorch", "timing.pytorch:autoattack", attacked, cut_to, images)
    elif torch:
        print(f"\n{torch['description']} would not use the {platform.upper()}, so its side is skipped.")

    if min(answer.get("Robust", images), answer.get("Its robust", images)) < images:
        runner.failures["autoattack"] = "Some images fell, so the two sides did not do the same work."
    rows = [{"Network": networks[part].model} | row for part, row in steps.items() if row]
    _print_table(
        "The default attack's steps, against PyTorch's bare input gradients",
        [_with_ratio(row, "Gradients/s", "PyTorch's gradients/s") for row in rows],
    )
    _print_table(
        f"autoattack on {attacked.model}, from start to end with compilation",
        [_with_ratio(answer, "pyautoattack's seconds", "Seconds")],
    )


def autoattack(steps: int | None) -> Any:
    """Standard AutoAttack or, given `steps`, its four attacks cut to that many steps each."""
    makers = attacks.apgd_ce, attacks.apgd_targeted, attacks.fab_targeted, attacks.square
    return [make(steps) for make in makers] if steps else "autoattack"


def _autoattack_images(gradients_per_second: float) -> int:
    """How many images pyautoattack should manage in half of its time, as a multiple of eight."""
    fitting = gradients_per_second * _TORCH_TIMINGS["autoattack"] / 2 / _AUTOATTACK_GRADIENTS
    return int(np.clip(fitting // 8 * 8, 8, 256))


def _with_ratio(row: Row, above: str, below: str) -> Row:
    return row | {"Faster ×": f"{row[above] / row[below]:.2f}"} if row.get(above) and row.get(below) else row


def _print_table(title: str, rows: list[Row]) -> None:
    if any(rows):
        print(f"\n{title}\n\n{tables.markdown(rows)}", flush=True)


def main() -> None:
    if FLAGS.estimate:
        print(tables.markdown(estimates.rows(FLAGS.cards, FLAGS.torch)))
        return
    runner = Runner(60 * FLAGS.minutes, _shares())
    try:
        if hardware := runner.run("JAX", "timing.ours:hardware"):
            print(f"{hardware['description']}.", flush=True)
            runner.acting = hardware["platform"] == "cpu"
            if runner.acting:
                print("An accelerator is acted out at small sizes, so the times mean little.")
            checked = [runner.run(part, f"accelerator.checks:{part}") for part in _CHECKS]
            _print_table("Checks that passed", [row for rows in checked for row in rows])
            time_both_sides(runner, hardware["platform"])
    finally:
        runner.end_process()
    _print_table("Failed", [{"Part": part, "Why": why} for part, why in runner.failures.items()])
    sys.exit(bool(runner.failures))


if __name__ == "__main__":
    parts, cards = [*_CHECKS, *_TIMINGS], list(absent_gpu.CARDS)
    flags.DEFINE_list("parts", parts, "The checks and timings to run.")
    flags.register_validator("parts", set(parts).issuperset, f"Choose from {', '.join(parts)}.")
    flags.DEFINE_float("minutes", 7.75, "The most time for all the parts together.", lower_bound=0)
    flags.DEFINE_bool("estimate", False, "Only estimate an H100's speed. It needs JAX's CUDA plugin.")
    flags.DEFINE_bool("torch", False, "With --estimate, take PyTorch's networks in place of the zoo's.")
    flags.DEFINE_list("cards", [], "With --estimate, other GPUs to compile for.")
    flags.register_validator("cards", set(cards).issuperset, f"Choose from {', '.join(cards)}.")
    launch.run(main)
