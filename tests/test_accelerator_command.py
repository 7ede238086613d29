"""`python -m experiments.accelerator`, with an accelerator acted out on the CPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from a3jax.core.errors import InputError
from experiments.accelerator import absent_gpu


def test_every_check_passes_and_both_sides_are_timed():
    # The allowances are far away, so that a busy machine can't fail this.
    command = [sys.executable, "-m", "experiments.accelerator", "--minutes=120"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr

    def cells(start):
        (line,) = (line for line in run.stdout.splitlines() if line.startswith(f"| {start}"))
        return [cell.strip() for cell in line.strip("|").split("|")]

    assert "bfloat16" in cells("a3 equals the closed form")
    assert "tf32" in cells("autoattack equals the closed form")
    assert cells("Stopped and resumed")[1] == cells("Recovered from an injected lack of memory")[1]
    assert run.stdout.count("on the demo model") == 2
    for network in ("wrn", "resnet", "vit"):
        row = dict(zip(cells("Network"), cells(network), strict=True))
        assert row["Precision"] == "bfloat16"
        assert min(int(row["Gradients/s"]), int(row["Compilations"])) > 0
        assert ("Faster ×" in row) == bool(importlib.util.find_spec("torch"))
    assert ("pyautoattack's" in cells("Seconds")) == bool(importlib.util.find_spec("pyautoattack"))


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
    with pytest.raises(InputError, match="CUDA plugin"):
        absent_gpu.device("H100")
