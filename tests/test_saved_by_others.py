"""What an earlier release saved, and runs that move to another version of JAX or another plan of attack."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import a3jax
from a3jax import attacks
from a3jax.convert import read_checkpoint
from a3jax.engine import archive
from a3jax.engine.journal import Journal
from a3jax.evaluation.reports.fingerprint import Fingerprint
from a3jax.transforms import tracing
from tests.linear import QUICK, Linear, apply
from tests.test_resume import assert_same_run, contents, crash_at_step, on_call

FIXTURES = Path(__file__).parent / "fixtures"


def saved_witnesses(folder):
    """By image, from the files themselves."""
    found = {}
    for path in sorted(folder.glob("progress/*.npz")):
        for part in archive.unnest(archive.unpack(path.read_bytes())):
            if "witnesses" in part:
                ids = part["worse"] if "worse" in part else part["ids"][part["has_witness"]]
                found |= zip(ids.tolist(), part["witnesses"], strict=True)
    return found


def as_format_1(patch, folder, same_hash):
    """Format 1 has only a hash of the model, which holds for the one version of JAX that wrote it."""
    with np.load(folder / "progress/step-000000.npz") as first:
        header = archive.to_json(first["header"])
    assert header["format_version"] == 1
    digest, real = header["settings"]["model_fingerprint"], Fingerprint.of
    if not same_hash or jax.__version__ != "0.10.2":
        patch.setattr(Fingerprint, "of", lambda *given: real(*given)._replace(digest=digest * same_hash))


def test_a_converted_checkpoint_in_format_1_opens(linear):
    np.testing.assert_equal(read_checkpoint(FIXTURES / "checkpoints/converted_v1.safetensors"), linear.params)


def test_progress_in_format_1_is_replayed(linear, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "progress_v1", tmp_path, dirs_exist_ok=True)
    as_format_1(monkeypatch, tmp_path, same_hash=True)
    steps = on_call(monkeypatch, Journal, "_write_step", -1, None)
    report = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    linear.assert_exact(report)
    assert a3jax.verify(report, linear.model).problems == []
    assert len(steps) == 2 + QUICK.restarts - len(list(FIXTURES.glob("progress_v1/progress/step-*")))


@pytest.mark.parametrize("same_hash", [True, False], ids=["same-jax", "other-jax"])
def test_a_stopped_default_attack_in_format_1_finishes_with_every_witness(
    linear, tmp_path, monkeypatch, same_hash
):
    shutil.copytree(FIXTURES / "stopped_v1", tmp_path, dirs_exist_ok=True)
    witnesses = saved_witnesses(tmp_path)
    assert (len(witnesses), a3jax.load_report(tmp_path).partial) == (26, True)
    as_format_1(monkeypatch, tmp_path, same_hash)
    crash_at_step(linear, tmp_path, 4)
    report = linear.evaluate(out_dir=tmp_path)
    linear.assert_exact(report)
    np.testing.assert_array_equal(report.adversarial[list(witnesses)], list(witnesses.values()))
    assert a3jax.verify(tmp_path, linear.model)
    assert set(contents(tmp_path)) == {"report.json", "arrays.npz", "adversarial.npy"}


def test_progress_in_format_1_is_refused_for_other_weights(linear, tmp_path):
    shutil.copytree(FIXTURES / "stopped_v1", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(a3jax.InputError, match="the model or its weights"):
        linear.evaluate(Linear.make(1).model, out_dir=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("radii", [1, 2])
def test_witnesses_outlive_a_plan_that_could_not_find_them_again(linear, tmp_path, monkeypatch, radii):
    eps = [linear.half_eps("Linf") * factor for factor in (1, 1.5)[:radii]]
    crash_at_step(linear, tmp_path, 9 * radii + 1, attack=QUICK, eps=eps)
    witnesses, rounds = saved_witnesses(tmp_path), attacks.Restarts.rounds

    def feeble(attack, ledger):
        (first, *_) = rounds(attack, ledger)
        yield dataclasses.replace(
            first, tries=(attacks.Tries(first.ids[:1], (a3jax.kernels.RandomCorner(),)),)
        )

    monkeypatch.setattr(attacks.Restarts, "rounds", feeble)
    report = linear.evaluate(attack=QUICK, eps=eps, out_dir=tmp_path)
    np.testing.assert_array_equal(report.adversarial[list(witnesses)], list(witnesses.values()))
    assert [point.robust_count for point in report.curve] == [linear.exact("Linf", r).sum() for r in eps]
    assert f"{len(witnesses)} witnesses were saved under another plan" in str(report)
    assert sum(share.broken for share in report.shares) == len(witnesses)
    assert a3jax.verify(report, linear.model)


def with_another_jax(patch):
    signature = tracing._signature
    patch.setattr(tracing, "_signature", lambda traced: signature(traced) + " lowered otherwise")
    patch.setattr(jax, "__version__", "99.0")


def test_a_run_resumes_under_another_version_of_jax(linear, tmp_path, monkeypatch):
    unbroken = linear.evaluate(attack=QUICK)
    crash_at_step(linear, tmp_path, 5, attack=QUICK)
    with_another_jax(monkeypatch)
    negated = a3jax.Classifier(lambda params, x: -apply(params, x), linear.params)

    @jax.custom_jvp
    def reversed_slope(x):
        return x

    reversed_slope.defjvp(lambda x, dx: (x[0], -dx[0]))
    other_rule = a3jax.Classifier(lambda params, x: apply(params, reversed_slope(x)), linear.params)
    for other in (Linear.make(1).model, negated, other_rule):
        with pytest.raises(a3jax.InputError, match="the model or its weights"):
            linear.evaluate(other, attack=QUICK, out_dir=tmp_path)
    resumed = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    assert resumed.model_fingerprint != unbroken.model_fingerprint
    assert_same_run(resumed, unbroken)
    assert a3jax.verify(unbroken, linear.model).same_fingerprint


def test_models_that_differ_only_inside_a_callback_are_told_apart(linear, tmp_path):
    def model(gain):
        return lambda x: linear.logits(jax.pure_callback(lambda x: np.asarray(x) * np.float32(gain), x, x))

    options = {"attack": attacks.square(5), "out_dir": tmp_path, "batch_size": 4}
    first = linear.evaluate(model(1), **options)
    assert linear.evaluate(model(1), **options).seconds == first.seconds
    with pytest.raises(a3jax.InputError, match="the model or its weights"):
        linear.evaluate(model(0.99), **options)
    # Sweeps name their folders by it.
    assert (
        linear.evaluate(model(0.99), **options | {"out_dir": None}).model_fingerprint
        != first.model_fingerprint
    )


def test_a_finished_run_in_format_1_is_returned(linear, tmp_path):
    first = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    summary = json.loads((tmp_path / "report.json").read_text())
    old = json.loads((FIXTURES / "report_v1/report.json").read_text())
    summary = {name: summary[name] for name in old} | {"format_version": 1, "versions": old["versions"]}
    (tmp_path / "report.json").write_text(json.dumps(summary))
    again = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    assert (again.seconds, again.rejected_points, again.precision) == (first.seconds, None, "float32")
