"""The scripts behind the docs' tables, at sizes that take seconds."""

import contextlib
import csv
import re
import runpy
import sys

import jax
import numpy as np
import pytest
from absl import flags

import a3jax
from experiments import accuracy_vs_passes, launch, maskings
from experiments.reference import Setting
from experiments.timing import workers
from tests.linear import QUICK

SETTING = Setting("mnist_wk17a", "Linf", "0.15", 64)


@pytest.fixture
def table_of(monkeypatch, tmp_path, reference_dir):
    """Runs a script in this process, and returns the rows of its CSV file."""
    monkeypatch.setenv("A3JAX_REFERENCE_DIR", str(reference_dir))  # which a script may set
    monkeypatch.setattr(launch, "run", lambda main: (flags.FLAGS(sys.argv), main()))
    monkeypatch.setattr(sys, "argv", [])
    jax.config.update("jax_disable_most_optimizations", True)  # these runs are short
    before = set(flags.FLAGS)

    def run(name, *arguments):
        sys.argv += [name, f"--out={tmp_path}/table.csv", *arguments]
        monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)
        runpy.run_module(f"experiments.{name}", run_name="__main__")
        return list(csv.DictReader((tmp_path / "table.csv").read_text(encoding="utf-8").splitlines()))

    yield run
    flags.FLAGS.remove_flag_values(set(flags.FLAGS) - before)
    flags.FLAGS.unparse_flags()


def test_strength_has_a_count_for_each_seed(table_of):
    (row,) = table_of("strength", "--settings=mnist_wk17a:Linf:0.15:64", "--attack=pgd-20", "--seeds=0,1")
    first, second = (SETTING.evaluate(attack="pgd-20", seed=seed) for seed in (0, 1))
    assert row["Robust"] == f"{first.robust_count}, {second.robust_count}"
    passes = sum(report.forward_passes + report.backward_passes for report in (first, second))
    assert int(row["Median cost"]) == pytest.approx(passes / 4, abs=1)


def test_compare_peers_runs_the_rows_of_one_peer(table_of, reference_dir, tmp_path):
    for part in ("models", "data"):
        (tmp_path / part).symlink_to(reference_dir.resolve() / part)
    lines = ["model,norm,eps,n,attack,clean,robust,forward,backward"]
    lines += [f"mnist_wk17a,Linf,0.15,64,{peer},1,2,30,10" for peer in ("autoattack", "a3")]
    (tmp_path / "peers.csv").write_text("\n".join(lines))
    (row,) = table_of("compare_peers", f"--reference_dir={tmp_path}", "--peer=a3", "--attack=pgd-20")
    assert (row["The original's robust"], row["The original's cost"]) == ("2", "20")
    assert int(row["Robust"]) == SETTING.evaluate(attack="pgd-20").robust_count


def test_accuracy_vs_passes_draws_a_picture(table_of, tmp_path):
    arguments = [
        "--settings=mnist_wk17a:Linf:0.15:64",
        "--attacks=pgd-20",
        f"--picture={tmp_path}/curves.png",
    ]
    (row,) = table_of("accuracy_vs_passes", *arguments)
    assert int(row["Robust"]) == SETTING.evaluate(attack="pgd-20").robust_count
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_curve_falls_by_one_image_at_each_break(linear):
    report = linear.evaluate(attack=QUICK)
    passes, accuracy = accuracy_vs_passes.curve(report)
    robust = linear.exact("Linf", report.eps).sum()
    np.testing.assert_allclose(accuracy * 60 / 100, [*range(53, robust - 1, -1), robust])
    assert passes[0] > 0 and passes[-1] * 60 == pytest.approx(report.forward_passes + report.backward_passes)


def test_each_masking_keeps_the_predictions(reference_dir):
    model, images = maskings.MASKED.load(), maskings.MASKED.data()[0][:4] / np.float32(255)
    logits = jax.jit(lambda x: {name: each(model, x) for name, each in maskings.MASKINGS.items()})(images)
    predictions = {name: values.argmax(1).tolist() for name, values in logits.items()}
    assert predictions == dict.fromkeys(maskings.MASKINGS, predictions["plain"])
    assert len(set(predictions["plain"])) > 1


def test_a_setting_names_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("A3JAX_REFERENCE_DIR", str(tmp_path))
    with pytest.raises(a3jax.InputError, match=r"A3JAX_REFERENCE_DIR .* holds models/mnist_trades"):
        Setting("mnist_trades").load()
    with pytest.raises(a3jax.InputError, match="model:norm:eps:n"):
        Setting.parse("mnist_trades:Linf:0.3")


def test_the_benchmark_times_both_sides_in_turn(table_of, monkeypatch):
    pytest.importorskip("torch")
    in_this_process = lambda function, *arguments: function(*arguments)
    monkeypatch.setattr(workers, "Worker", lambda: contextlib.nullcontext(in_this_process))
    arguments = ["--measure=steps", "--settings=mnist_wk17a:Linf:0.1:4", "--seconds=0.02", "--repeats=2"]
    (row,) = table_of("benchmark", *arguments)
    for kind in ("APGD", "a3-plus"):
        median, low, high = map(float, re.findall(r"[\d.]+", row[f"A step of {kind}"]))
        assert 0 < low <= median <= high
