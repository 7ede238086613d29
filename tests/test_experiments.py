"""Each experiment binary, at a size that takes seconds."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments import reference, strength
from tests.linear import QUICK

SETTING = reference.Setting("mnist_madry_tiny", "Linf", "0.3", 64)


def run_binary(name, *arguments):
    command = [sys.executable, "-m", f"experiments.{name}", *arguments]
    return subprocess.run(
        command, cwd=Path(__file__).parents[1], check=True, capture_output=True, text=True
    ).stdout


def test_compare_peers(reference_dir, tmp_path):
    for part in ("models", "data"):
        (tmp_path / part).symlink_to(reference_dir.resolve() / part)
    header = "model,norm,eps,n,attack,clean,robust,forward,backward"
    (tmp_path / "peers.csv").write_text(f"{header}\nmnist_madry_tiny,Linf,0.3,64,a3,1,2,3,4\n")
    run_binary("compare_peers", f"--reference_dir={tmp_path}", "--attack=pgd", f"--out={tmp_path}/table.csv")
    (row,) = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (row["a3 robust"], int(row["robust"])) == (
        "2",
        SETTING.evaluate(reference_dir, attack="pgd").robust_count,
    )


def test_strength_gives_the_certified_count(reference_dir):
    certified = json.loads((reference_dir / "truth/mnist_wk17a_first500.json").read_text())[
        "certified_robust"
    ]
    row = strength.measure(reference.Setting("mnist_wk17a", "Linf", "0.1", 128), reference_dir, [0])
    count = sum(image < 128 for image in certified)
    assert (row["Robust"], row["Cut short"]) == (str(count), 0)


def test_accuracy_vs_passes(linear, tmp_path):
    from experiments import accuracy_vs_passes

    picture, names = tmp_path / "curves.png", ["pgd", *accuracy_vs_passes.ABLATIONS]
    rows = list(accuracy_vs_passes.run({"linear": linear.evaluate}, names, [0], str(picture), None))
    assert [row["attack"] for row in rows] == names
    assert picture.read_bytes().startswith(b"\x89PNG")

    report = linear.evaluate(attack=QUICK)
    passes, accuracy = accuracy_vs_passes.steps(report)
    assert (np.diff(passes) >= 0).all()
    assert accuracy[[0, -1]] == pytest.approx([100 * 53 / 60, 100 * report.robust_accuracy])


def test_the_benchmark_times_both_sides(reference_dir, tmp_path):
    pytest.importorskip("pyautoattack", reason="needs the oracle extra")
    flags = ["--measure=steps", "--settings=mnist_madry_tiny:Linf:0.3:4", "--seconds=0.02", "--repeats=2"]
    run_binary("benchmark", *flags, "--nofoolbox", f"--out={tmp_path}/speed.csv")
    (row,) = csv.DictReader((tmp_path / "speed.steps.csv").read_text(encoding="utf-8").splitlines())
    median, low, high = map(float, re.findall(r"[\d.]+", row["APGD steps ×"]))
    assert 0 < low <= median <= high
