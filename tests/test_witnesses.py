"""Witnesses as PNG files, checked from the files with NumPy alone."""

import csv
import dataclasses

import numpy as np
import pytest
from PIL import Image

import a3jax
from a3jax import InputError, publish
from a3jax.cli import sources
from a3jax.cli.main import main
from a3jax.core.images import Images
from a3jax.evaluation.identity.model_identity import ModelIdentity
from a3jax.evaluation.inputs.opening import open_model
from tests.linear import ORDERS, apply
from tests.saved_runs import changed, linear_run, saved, under, varied


def files(folder):
    """The images that have a file, and those files' levels."""
    paths = sorted(folder.glob("*.png"))
    return [int(path.stem) for path in paths], np.array([np.asarray(Image.open(path)) for path in paths], int)


def at_radius(linear, eps):
    """The run with its witnesses moved to this Linf radius, whether or not they then break the model."""
    report = linear_run()
    moved = (linear.images + np.float32(eps) * np.sign(report.adversarial - linear.images)).clip(0, 1)
    distances = np.where(report.status == "broken", eps, report.witness_distance)
    return varied(eps=eps, radii=[eps], adversarial=moved, witness_distance=distances)


def test_rounding_stays_in_the_ball_and_the_lost_are_named(linear, tmp_path, monkeypatch, capsys):
    # Plain rounding would give 3 levels, so only what 2 levels break can be saved.
    report = at_radius(linear, 2.9 / 255)
    broken = np.flatnonzero(report.status == "broken")
    fooled = linear.logits(at_radius(linear, 2 / 255).adversarial).argmax(1) != linear.labels
    kept, lost = broken[fooled[broken]].tolist(), broken[~fooled[broken]].tolist()
    assert kept
    assert lost

    monkeypatch.setattr(sources, "load_model", lambda *_: linear.model)
    assert main(["witnesses", saved(report, tmp_path / "run"), "--model=demo"]) == 0
    ids, levels = files(tmp_path / "run/witnesses")
    assert ids == kept
    assert np.abs(levels - np.rint(255 * linear.images[ids])).max() == 2
    assert f"no longer broken in 8 bits: {len(lost)} (index {lost[0]}, " in capsys.readouterr().out
    with (tmp_path / "run/witnesses/witnesses.csv").open(encoding="utf-8") as file:
        assert [int(row["image"]) for row in csv.DictReader(file) if not row["file"]] == lost


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
def test_every_file_is_a_witness(norm, linear, tmp_path):
    offsets = (linear_run().adversarial.astype(float) - linear.images).reshape(60, -1)
    lengths = np.linalg.norm(offsets, ORDERS[norm], axis=1)
    distances = np.where(lengths > 0, lengths, linear_run().witness_distance)
    report = varied(norm=norm, eps=lengths.max(), radii=[lengths.max()], witness_distance=distances)
    result = publish.write_witnesses(report, linear.model, tmp_path)
    ids, levels = files(tmp_path)
    assert ids == result.saved
    truncated = linear.images + np.trunc(255 * offsets).reshape(linear.images.shape) / 255
    assert set(ids) >= set(
        np.flatnonzero((linear.logits(truncated).argmax(1) != linear.labels) & (lengths > 0))
    )
    offsets = (levels / 255 - linear.images[ids]).reshape(len(ids), -1)
    assert np.linalg.norm(offsets, ORDERS[norm], axis=1).max() <= report.eps + 1e-6
    assert (linear.logits(levels / 255).argmax(1) != linear.labels[ids]).all()


def test_other_bounds_give_the_same_files(linear, tmp_path):
    """The radius is a whole number of levels, which rounding in float32 must not cost the last of."""
    report = at_radius(linear, 8 / 255)
    publish.write_witnesses(report, linear.model, tmp_path / "unit")
    w, b = linear.params["w"], linear.params["b"]
    model = a3jax.Classifier(apply, {"w": w / 2, "b": b + w.sum(0) / 2})
    images = Images(linear.images)
    scaled = changed(
        report,
        **{name: 2 * getattr(report, name) - 1 for name in ("adversarial", "originals")},
        eps=16 / 255,
        radii=[16 / 255],
        model=ModelIdentity.of(open_model(model, images, linear.labels, 0), images),
    )
    publish.write_witnesses(under(scaled, bounds=(-1, 1)), model, tmp_path / "wide")
    (ids, levels), (wide_ids, wide_levels) = files(tmp_path / "unit"), files(tmp_path / "wide")
    assert ids == wide_ids
    np.testing.assert_array_equal(levels, wide_levels)
    assert np.abs(levels - np.rint(255 * linear.images[ids])).max() == 8


def test_the_mask_and_the_targets_hold(linear, tmp_path):
    report, mask = at_radius(linear, 40 / 255), np.arange(48).reshape(1, 4, 4, 3) > 0
    points = np.where(mask, report.adversarial, linear.images)
    reached = linear.logits(points).argmax(1)
    first, second, *others = np.flatnonzero((report.status == "broken") & (reached != linear.labels))
    # The first has a pixel outside the mask that no level can hold, and the second misses its target.
    originals = report.originals.copy()
    points[first, 0, 0, 0] = originals[report.perturbed[:first].sum(), 0, 0, 0] = 0.5
    reached[second] = min({0, 1, 2} - {reached[second], linear.labels[second]})
    report = under(
        dataclasses.replace(report, adversarial=points, originals=originals), mask=mask, targets=reached
    )
    result = publish.write_witnesses(report, linear.model, tmp_path)
    outcomes = {row["image"]: row["outcome"] for row in result.rows}
    assert (outcomes[first], outcomes[second]) == ("outside the ball or the mask", "no longer broken")
    ids, levels = files(tmp_path)
    assert set(others) <= set(ids)
    np.testing.assert_array_equal(levels[:, 0, 0, 0], np.rint(255 * linear.images[ids, 0, 0, 0]))


def test_what_cannot_be_saved_is_refused(linear, tmp_path):
    flat = {name: getattr(linear_run(), name).reshape(-1, 48) for name in ("adversarial", "originals")}
    for report, cause in (
        (varied(**flat), "not grey or RGB pictures"),
        (under(linear_run(), bounds=(0, np.inf)), "are infinite"),
        (varied(model_fingerprint="other"), "fingerprint differs"),
    ):
        with pytest.raises(InputError, match=cause):
            publish.write_witnesses(report, linear.model, tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "00001.png").write_bytes(b"older")
    with pytest.raises(InputError, match="not an empty folder"):
        publish.write_witnesses(linear_run(), linear.model, tmp_path)
