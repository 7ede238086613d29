"""Reports: their contents, their folder, and verification."""

import dataclasses
import json
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
from scipy import stats

import a3jax
from a3jax import attacks
from a3jax.engine.model import TracedModel
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.reports.printing import format_eps
from tests.linear import QUICK, Linear, apply

pytestmark = pytest.mark.usefixtures("wide_batches")


@pytest.fixture(scope="module")
def saved(wide_batches, linear, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "run"
    return linear.evaluate(attack=QUICK, out_dir=folder), folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1], tmp_path / "copy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def test_per_image_results(linear):
    report = linear.evaluate(attack=[attacks.pgd(1, 1), QUICK])
    clean = linear.logits(linear.images).argmax(1)
    broken = (clean == linear.labels) & ~linear.exact("Linf", report.eps)
    np.testing.assert_array_equal(report.clean_predictions, clean)
    np.testing.assert_array_equal(report.adversarial_predictions, linear.logits(report.adversarial).argmax(1))
    np.testing.assert_array_equal(report.status == "misclassified", clean != linear.labels)
    np.testing.assert_array_equal(report.status == "broken", broken)
    assert set(report.broken_by[broken]) == {"pgd", "mt-pgd"}
    assert set(report.broken_by[~broken]) == {""}
    first, second = (report.broken_at_backward[report.broken_by == name] for name in ("pgd", "mt-pgd"))
    assert 0 < first.max() < second.min() <= second.max() <= report.backward_passes
    assert (report.broken_at_forward[~broken] == -1).all()


def test_records_and_a_callback_give_what_the_report_does(linear, capsys):
    updates = []
    report = linear.evaluate(attack=QUICK, progress=updates.append)
    assert capsys.readouterr().err == ""
    accuracies = [update.robust_accuracy for update in updates]
    assert len(updates) >= QUICK.restarts
    assert accuracies[-1] == min(accuracies) == linear.exact("Linf", report.eps).mean()
    assert (updates[-1].eps, updates[-1].backward_passes) == (report.eps, report.backward_passes)
    records = json.loads(json.dumps(report.records()))
    assert [record["robust"] for record in records] == linear.exact("Linf", report.eps).tolist()
    assert (records[9]["image"], records[9]["label"], records[9]["status"]) == (
        9,
        linear.labels[9],
        "misclassified",
    )


def test_interval_and_printed_form(saved):
    report, _ = saved
    expected = stats.binomtest(report.robust_count, 60).proportion_ci(method="exact")
    assert report.robust_interval == pytest.approx(expected)
    assert f"{report.robust_count}/60, 95% interval {expected.low:.2%} to {expected.high:.2%}" in str(report)
    assert f"{report.backward_passes:,} backward" in str(report)


def test_eps_prints_without_rounding():
    radii = [8 / 255, 0.031, 0.2, 0.5 / 255, 0.03137255]
    assert [format_eps(eps) for eps in radii] == ["8/255", "0.031", "0.2", "0.5/255", "0.03137255"]


def test_a_saved_report_loads_whole(saved):
    report, folder = saved
    loaded = a3jax.load_report(folder)
    for field in dataclasses.fields(report):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(report, field.name), field.name)
    summary = json.loads((folder / "report.json").read_text())
    assert summary["format_version"] == 3
    for name in ("clean_accuracy", "robust_accuracy", "forward_passes", "backward_passes", "eps", "seed"):
        assert summary[name] == getattr(report, name)


def test_format_1_still_opens(linear):
    report = a3jax.load_report(Path(__file__).parent / "fixtures/report_v1")
    assert (report.n, report.attack, report.findings[0].code) == (60, "apgd-ce,mt-pgd", "probabilities")
    linear.assert_exact(report)
    assert a3jax.verify(report, linear.model, linear.images, linear.labels)


def test_the_same_evaluation_returns_the_saved_report(linear, saved, folder):
    assert linear.evaluate(attack=QUICK, out_dir=folder).seconds == saved[0].seconds


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eps": 0.5}, "eps"),
        ({"seed": 1}, "seed"),
        ({"attack": "pgd"}, r"attack \(mt-pgd there, pgd now\)"),
        ({"attack": attacks.mt_pgd()}, "attack_settings"),
        ({"model": Linear.make(1).model}, "weights"),
        (
            {
                "model": a3jax.Classifier(
                    lambda p, x: apply(p, jax.lax.stop_gradient(x)), Linear.make().params
                )
            },
            "model",
        ),
        ({"images": Linear.make(1).images}, "the data"),
        ({"labels": np.zeros(60)}, "the data"),
    ],
)
def test_another_evaluation_never_replaces_a_report(linear, folder, change, named):
    before = contents(folder)
    with pytest.raises(a3jax.InputError, match=named):
        linear.evaluate(**{"attack": QUICK, "out_dir": folder, **change})
    assert contents(folder) == before


def test_unusable_folders_are_refused_before_the_work(linear, tmp_path):
    (tmp_path / "adversarial.npy").write_text("mine")
    with pytest.raises(a3jax.InputError, match="already holds"):
        linear.evaluate(out_dir=tmp_path)
    with pytest.raises(a3jax.InputError, match="Can't write"):
        linear.evaluate(out_dir=tmp_path / "adversarial.npy")
    assert (tmp_path / "adversarial.npy").read_text() == "mine"
    with (
        filelock.FileLock(tmp_path / "busy/.lock"),
        pytest.raises(a3jax.InputError, match="Another evaluation"),
    ):
        linear.evaluate(out_dir=tmp_path / "busy")


def test_a_full_disk_loses_no_result(linear, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", full)
    with pytest.raises(a3jax.InputError, match=r"(?s)No space left.*Robust accuracy") as refusal:
        linear.evaluate(attack=QUICK, out_dir=tmp_path)
    linear.assert_exact(refusal.value.report)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "progress"}
    monkeypatch.undo()
    resumed = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    np.testing.assert_array_equal(resumed.adversarial, refusal.value.report.adversarial)


def test_verdicts_that_a_stand_in_has_made_void_never_reach_a_report(linear, tmp_path, monkeypatch):
    dismissals = []

    def stop_the_second_attempt(*arguments):
        if dismissals:
            raise KeyboardInterrupt
        return []

    monkeypatch.setattr(TracedModel, "has_unsafe_verdicts", property(lambda model: not dismissals))
    monkeypatch.setattr(TracedModel, "dismiss_stand_in", lambda model: dismissals.append(model))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mismatch, "check_labels", stop_the_second_attempt)
        linear.evaluate(attack=QUICK, out_dir=tmp_path)
    assert not (tmp_path / "report.json").exists()

    dismissals.clear()
    report = linear.evaluate(attack=QUICK, out_dir=tmp_path)
    linear.assert_exact(report)
    assert (len(dismissals), "were judged again" in str(report)) == (1, True)


@pytest.mark.parametrize("name", ["report.json", "arrays.npz", "adversarial.npy"])
@pytest.mark.parametrize("keep", [0, 0.5, None])
def test_damaged_files_are_named(folder, name, keep):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if keep is not None:
        (folder / name).write_bytes(data[: int(keep * len(data))])
    with pytest.raises(a3jax.InputError, match=name):
        a3jax.load_report(folder)


@pytest.mark.parametrize(("part", "value"), [("threat", {"norm": "Linf", "radii": []}), ("goal", [])])
def test_a_description_of_the_wrong_form_is_called_damaged(folder, part, value):
    summary = json.loads((folder / "report.json").read_bytes())
    summary["description"][part] = value
    (folder / "report.json").write_text(json.dumps(summary))
    with pytest.raises(a3jax.InputError, match="is damaged"):
        a3jax.load_report(folder)


def test_a_later_format_is_refused(folder):
    (folder / "report.json").write_text('{"format_version": 99}')
    with pytest.raises(a3jax.InputError, match=r"format 99.*Upgrade"):
        a3jax.load_report(folder)


def test_verify_passes_a_true_report(linear, saved):
    result = a3jax.verify(saved[1], linear.model, linear.images, linear.labels)
    assert result.problems == []
    assert f"all {np.sum(saved[0].status == 'broken')} witnesses" in str(result)


@pytest.mark.parametrize(
    ("status", "forge", "problem"),
    [
        ("broken", lambda clean, witness: clean, "classified correctly"),
        (
            "broken",
            lambda clean, witness: np.clip(clean + 1.01 * (witness - clean), 0, 1),
            "outside the ball",
        ),
        (
            "broken",
            lambda clean, witness: np.where(witness == 0, -1e-4, witness),
            "outside the ball or the box",
        ),
        ("broken", lambda clean, witness: witness * np.nan, "outside the ball or the box"),
        ("robust", lambda clean, witness: clean * 0.999, "not those that were evaluated"),
    ],
)
def test_verify_catches_forged_images(linear, saved, folder, status, forge, problem):
    index = np.flatnonzero(saved[0].status == status)[-1]
    adversarial = np.load(folder / "adversarial.npy")
    adversarial[index] = forge(linear.images[index], adversarial[index])
    np.save(folder / "adversarial.npy", adversarial)
    result = a3jax.verify(folder, linear.model)
    assert not result
    assert problem in str(result)


def test_verify_catches_other_figures_weights_and_data(linear, saved):
    report, other = saved[0], Linear.make(1)
    assert "report says 10.00%" in str(
        a3jax.verify(dataclasses.replace(report, robust_accuracy=0.1), linear.model)
    )
    assert "same weights?" in str(a3jax.verify(report, other.model))
    nudged = a3jax.verify(report, a3jax.Classifier(apply, linear.params | {"b": linear.params["b"] + 1e-6}))
    assert nudged.passed
    assert "same weights?" in str(nudged)
    assert "given images" in str(a3jax.verify(report, linear.model, other.images, other.labels))
    assert [bool(a3jax.verify(report, linear.model, labels=own.labels)) for own in (linear, other)] == [
        True,
        False,
    ]


def test_large_arrays_are_mapped_from_a_file_and_hold_the_same(linear, monkeypatch):
    images = np.round(linear.images * 255).astype(np.uint8)
    held = linear.evaluate(images=images, attack=QUICK)
    monkeypatch.setattr("a3jax.evaluation.running.results._MOST_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("a3jax.core.images._CHUNK_PIXELS", 1)
    mapped = linear.evaluate(images=images, attack=QUICK)
    for name in ("adversarial", "originals"):
        assert isinstance(getattr(mapped, name), np.memmap)
        np.testing.assert_array_equal(getattr(mapped, name), getattr(held, name), strict=True)
