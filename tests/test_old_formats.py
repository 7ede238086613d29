"""What a3jax 0.1.0 and 0.2.0 saved. fixtures/generate.py makes the sweeps and the runs of 0.2.0."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax import attacks, publish, sweep
from a3jax.convert import read_checkpoint
from a3jax.core.images import Images
from a3jax.evaluation.identity import old_formats
from a3jax.evaluation.identity.description import AttackDescription
from a3jax.evaluation.reports import storage
from a3jax.subjects import Subject
from tests.crashes import assert_keeps, contents, crash_at_step, saved_witnesses
from tests.linear import QUICK, Linear, apply

pytestmark = pytest.mark.usefixtures("wide_batches")

FIXTURES = Path(__file__).parent / "fixtures"
REPORTS = sorted(path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("report.json"))


def copied(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)


def test_a_converted_checkpoint_in_format_1_opens(linear):
    np.testing.assert_equal(read_checkpoint(FIXTURES / "checkpoints/converted_v1.safetensors"), linear.params)


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_opens_whole_and_is_saved_again_whole(name, tmp_path):
    summary, report = (
        json.loads((FIXTURES / name / "report.json").read_bytes()),
        a3jax.load_report(FIXTURES / name),
    )
    storage.save_report(report, tmp_path)
    again = a3jax.load_report(tmp_path)
    rewritten = json.loads((tmp_path / "report.json").read_bytes())
    renewed = {"format_version", "model_probe"} | (
        {"data_fingerprint", "conditions"} if "first" in name else set()
    )
    assert {key: rewritten[key] for key in summary.keys() - renewed} == {
        key: summary[key] for key in summary.keys() - renewed
    }
    assert (again.description, again.padding_gradients) == (report.description, None)
    with np.load(FIXTURES / name / "arrays.npz") as arrays:
        for field in arrays:
            np.testing.assert_array_equal(getattr(again, field), arrays[field])


@pytest.mark.parametrize("name", ["stopped_v1", "stopped_v2"])
def test_a_stopped_default_attack_finishes_with_every_witness(linear, tmp_path, name):
    witnesses = saved_witnesses(copied(name, tmp_path))
    assert (len(witnesses), a3jax.load_report(tmp_path).partial) == (26, True)
    before = contents(tmp_path)
    with pytest.raises(a3jax.InputError, match="differs in the model or its weights"):
        linear.evaluate(Linear.make(1).model, out_dir=tmp_path)
    assert contents(tmp_path) == before

    crash_at_step(linear, tmp_path, 3)
    report = linear.evaluate(out_dir=tmp_path)
    linear.assert_exact(report)
    assert_keeps(report, witnesses)
    assert a3jax.verify(tmp_path, linear.model)
    assert set(contents(tmp_path)) == {"report.json", "arrays.npz", "adversarial.npy"}


def test_a_run_with_channels_first_and_its_own_loss_that_stopped_within_a_round(linear, tmp_path):
    witnesses = saved_witnesses(copied("stopped_channels_first_v2", tmp_path))
    images, labels = linear.images[:20], linear.labels[:20]
    assert len(witnesses) == 9
    assert a3jax.load_report(tmp_path).data_fingerprint == Images(images).fingerprint(labels)
    model = a3jax.Classifier(lambda params, x: apply(params, x.transpose(0, 2, 3, 1)), linear.params)
    # A search that breaks nothing shows where the witnesses came from.
    idle = attacks.pgd(2, 1, loss=lambda logits, label: logits[label], random_start=False)
    report = linear.evaluate(
        model,
        images=images.transpose(0, 3, 1, 2),
        labels=labels,
        attack=idle,
        mask=np.arange(3).reshape(3, 1, 1) < 2,
        out_dir=tmp_path,
    )
    assert_keeps(report, witnesses)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sweep_goes_on_and_its_earlier_default_attack_is_not_taken_for_todays(linear, tmp_path, version):
    copied(f"sweep_v{version}", tmp_path)
    (quick,), (default,), (stopped,) = (
        tmp_path.glob(f"cells/linear-{a}-*") for a in ("mt-pgd", "a3-plus", "pgd")
    )
    witnesses, before = saved_witnesses(stopped), (contents(quick), contents(default))
    earlier = f"a3-plus version {version}"
    assert publish.table([tmp_path]).attacks == ["MT-PGD (12 steps, 9 runs over 9 targets)", earlier]
    assert f"the earlier version {version} of a3-plus" in publish.paper_text(default).methods
    assert str(a3jax.load_report(default)).startswith(earlier)
    given = {"images": linear.images[:20], "labels": linear.labels[:20], "eps": 0.03}
    if (
        version == 1
        and linear.evaluate(attack=QUICK, **given).model_fingerprint
        != a3jax.load_report(quick).model_fingerprint
    ):
        pytest.skip("a finished run in format 1 knows its model by a hash alone, which needs JAX 0.10.2")
    with pytest.raises(
        a3jax.InputError, match=rf"differs in the version of a3-plus \({version} there, \d+ now\)\."
    ):
        linear.evaluate(out_dir=default, **given)

    subject = Subject.of("linear", linear.model, given["images"], given["labels"], 0.03)
    rows = sweep.sweep([subject], [QUICK, "a3-plus", "pgd"], out_dir=tmp_path, progress=False)
    assert [tmp_path / row["folder"] in (quick, default, stopped) for row in rows] == [True, False, True]
    assert (contents(quick), contents(default)) == before
    assert_keeps(a3jax.load_report(stopped), witnesses)
    assert len(list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))) == 4
    table = publish.table([tmp_path])
    assert (len(table.blocks[0].rows), table.attacks[0], table.attacks[2]) == (1, earlier, "a3-plus")


def described(attack, settings):
    saved = json.loads((FIXTURES / "report_v1/report.json").read_bytes())
    return old_formats.description(
        saved | {"attack": attack, "attack_settings": settings}, 2, (4, 4, 3)
    ).attacks


def test_settings_that_were_saved_as_text_are_read_and_never_run():
    text = (
        "AutoAttack(version='plus'), Restarts(name='pgd-20', base=Pgd(steps=20, target_rank=0, "
        "loss=<Loss.CROSS_ENTROPY: 2>, step_size=np.float32(0.1)), start=(UniformNoise(),), restarts=1, "
        "targets=0, first_from_clean=False, osd=None)"
    )
    expected = attacks.AutoAttack("plus"), attacks.pgd_k(20, 0.1)
    assert described("autoattack-plus,pgd-20", text) == tuple(map(AttackDescription.of, expected))
    for odd in ("Mine(w=array([[0.1, ..., 0.2]], shape=(32, 32)))", "<Mine object>", "print(1 / 0)", "1"):
        assert described("mine", odd)[0].settings["text"] == odd
