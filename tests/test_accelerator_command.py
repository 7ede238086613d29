"""`python -m experiments.accelerator`, with an accelerator acted out on the CPU."""

import importlib.util
import inspect
import multiprocessing
import os
import pickle
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import a3jax
from a3jax.engine import platform
from experiments.accelerator import __main__ as command
from experiments.accelerator import absent_gpu, checks, estimates
from experiments.accelerator.runner import Runner
from experiments.linear import Linear
from experiments.timing.untrained import Untrained


def test_exact_answers(accelerator):
    # The rest of AutoAttack finds nothing more here, in thousands of launches.
    rows = checks.exact(["a3-plus", "a3", "apgd-t"])
    assert [row["Precision"] for row in rows] == ["bfloat16", "bfloat16", "tf32"]


def test_resume(accelerator, linear):
    (row,) = checks.resume()
    assert row["Robust"] == linear.exact("Linf", linear.half_eps("Linf")).sum()


def test_precision(accelerator):
    assert [row["Precision"] for row in checks.precision()] == ["bfloat16", "float32"]


def test_a_wrong_answer_fails_a_check(accelerator, monkeypatch):
    monkeypatch.setattr(Linear, "exact", lambda linear, norm, eps: linear.worst_margins(norm, eps / 2) < 0)
    monkeypatch.setattr(Linear, "half_eps", lambda linear, norm: 0.05)
    with pytest.raises(checks.CheckFailed, match="differs from the closed form"):
        checks.exact()


def test_the_command_checks_and_times_both_sides():
    # The allowances are far away, so that a busy machine can't fail this.
    arguments = ["--minutes=120", "--parts=memory,wrn"]
    run = subprocess.run(
        [sys.executable, "-m", "experiments.accelerator", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr

    def cells(start):
        (line,) = (line for line in run.stdout.splitlines() if line.startswith(f"| {start}"))
        return [cell.strip() for cell in line.strip("|").split("|")]

    assert cells("Recovered from an injected lack of memory")
    row = dict(zip(cells("Network"), cells("wrn"), strict=True))
    assert row["Precision"] == "bfloat16"
    assert min(float(row["Gradients/s"]), int(row["Compilations"])) > 0
    assert ("Faster ×" in row) == bool(importlib.util.find_spec("torch"))


def test_both_autoattacks_leave_a_timed_network_standing():
    pytest.importorskip("pyautoattack", reason="needs the oracle extra")
    from experiments.timing import ours, pytorch

    network = Untrained("wrn-28-10, cut down", n=2)
    assert ours.answer(network, command.autoattack(steps=3)[0])["Robust"] == 2
    assert pytorch.autoattack(network, steps=3, batch_size=2)["Its robust"] == 2


@pytest.mark.parametrize(("its_robust", "fails"), [(56, False), (55, True)])
def test_a_gpu_gets_the_full_sizes(its_robust, fails, capsys):
    """The parts only answer here, since they would take hours."""
    pytest.importorskip("torch")
    runner, asked = Runner(0, {}), {}
    answers = {
        "timing.ours:steps": {"Gradients/s": 20_000.0},
        "timing.ours:answer": {"Seconds": 10.0, "Robust": 56},
        "timing.pytorch:hardware": {"platform": "gpu", "description": "PyTorch"},
        "timing.pytorch:gradients": {"PyTorch's gradients/s": 8_000.0},
        "timing.pytorch:autoattack": {"pyautoattack's seconds": 35.0, "Its robust": its_robust},
    }

    def run(part, function, *arguments):
        signature = inspect.signature(pkgutil.resolve_name(f"experiments.{function}"))
        asked[part] = signature.bind(*pickle.loads(pickle.dumps(arguments))).arguments
        return dict(answers[function])

    runner.run = run
    command.time_both_sides(runner, "gpu")
    assert asked["autoattack"] == {"setting": Untrained("wrn-28-10", n=56), "attack": "autoattack"}
    assert asked["autoattack in PyTorch"] == {
        "setting": asked["autoattack"]["setting"],
        "steps": None,
        "batch_size": 56,
    }
    assert asked["vit in PyTorch"] == {"setting": Untrained("vit-s", n=512), "seconds": 3, "batch_size": 128}
    assert re.findall(r"(\d\.\d\d) +\|$", capsys.readouterr().out, re.M) == ["2.50", "2.50", "2.50", "3.50"]
    assert bool(runner.failures) is fails


def test_a_part_that_overruns_is_ended():
    runner = Runner(seconds=0, shares={"JAX": 1})
    assert runner.run("JAX", "timing.ours:hardware") == {}
    assert "did not end within 0 s" in runner.failures["JAX"]
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("name", ["wrn-28-10", "resnet50", "vit-s"])
def test_both_sides_time_networks_of_one_size(name):
    torch = pytest.importorskip("torch")
    for network in (Untrained(name), Untrained(f"{name}, cut down")):
        with torch.device("meta"):
            theirs = sum(weight.numel() for weight in network.module().parameters())
        assert sum(weight.size for weight in jax.tree.leaves(nnx.state(network.load(), nnx.Param))) == theirs


@pytest.mark.parametrize("name", ["resnet50", "vit-s"])
def test_a_timed_network_is_far_from_any_mistake(name):
    network = Untrained(f"{name}, cut down", n=2)
    logits = nnx.jit(lambda model, x: model(x))(network.load(), network.data()[0] / np.float32(255))
    assert (logits[:, 0] - logits[:, 1:].max(axis=1) > 20).all()


def test_the_planned_search_is_that_of_an_evaluation():
    network = Untrained("wrn-28-10, cut down", n=2048)
    with platform.acting_as(platform.ACCELERATOR):
        search = estimates.planned_search(network.load(), network, jax.devices()[0])
    assert search.precision == "bfloat16"
    executable = search.executable(search.sizes.large, gradient=True)
    assert "f32[256,32,32,3]" in executable.on(search.traced.devices).as_text()


def test_an_estimate_is_the_longer_of_arithmetic_and_traffic_for_each_kernel():
    hlo = """
ENTRY %main (a: bf16[8192,4096], b: bf16[4096,4096]) -> f32[8192,4096] {
  %a = bf16[8192,4096]{1,0} parameter(0)
  %b = bf16[4096,4096]{1,0} parameter(1)
  %gemm = (bf16[8192,4096]{1,0}, s8[4194304]{0}) custom-call(%a, %b), custom_call_target="__cublas$gemm", \
backend_config={"lhs_contracting_dimensions":["1"]}
  %product = bf16[8192,4096]{1,0} get-tuple-element(%gemm), index=0
  ROOT %loop_fusion.1 = f32[8192,4096]{1,0} fusion(%product), kind=kLoop
}"""
    entries, launch = 8192 * 4096, 0.002
    expected = {
        "matrix products": 2 * entries * 4096 / 630e9 + launch,
        "loop_fusion": 6 * entries / 2.7e9 + launch,
    }
    assert dict(absent_gpu.milliseconds(hlo)) == pytest.approx(expected)


def test_an_estimate_says_that_it_needs_the_cuda_plugin(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    with pytest.raises(a3jax.InputError, match="CUDA plugin"):
        absent_gpu.device("H100")
