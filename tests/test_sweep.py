"""Sweeps, against the linear model's exact answers."""

import csv
import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax import publish, sweep
from a3jax.cli import options, subjects
from a3jax.cli.main import main
from a3jax.publish import curves
from a3jax.subjects import Subject
from tests.linear import QUICK, Linear
from tests.test_descriptions import elsewhere

pytestmark = pytest.mark.usefixtures("wide_batches")

RADII = (0.01, 0.03)


def subject(name, linear, *radii):
    return Subject.of(name, linear.model, linear.images, linear.labels, *(radii or RADII))


def run(models, out, attacks=QUICK, **settings):
    return sweep.sweep(models, attacks, out_dir=out, progress=False, **settings)


def read_table(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text(encoding="utf-8").splitlines()))


def saved_at(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cells/*/report.json")}


def exact_counts(linear, radii=RADII):
    return [linear.exact("Linf", eps).sum() for eps in radii]


def test_an_interrupted_sweep_fills_every_good_cell_once(linear, tmp_path):
    other, interruptions = Linear.make(1), [KeyboardInterrupt()]

    def load_other():
        if interruptions:
            raise interruptions.pop()
        return other.model, other.images, other.labels

    models = [
        subject("first", linear, 0.03),
        Subject("bad", lambda: 1 / 0, radii=RADII),
        Subject("=other", load_other, radii=(0.01,)),
    ]
    with pytest.raises(KeyboardInterrupt):
        run(models, tmp_path)
    assert [row["status"] for row in read_table(tmp_path)] == ["done", "failed", "failed", "pending"]
    before = saved_at(tmp_path)

    first, *_, last = run(models, tmp_path)
    assert [first["robust_count"], last["robust_count"]] == exact_counts(linear, [0.03]) + exact_counts(
        other, [0.01]
    )
    assert (len(before), len(saved_at(tmp_path))) == (1, 2)
    assert before.items() <= saved_at(tmp_path).items()
    table = read_table(tmp_path)
    assert tuple(table[0]) == sweep.COLUMNS
    assert table[2]["error"] == "ZeroDivisionError: division by zero"
    assert table[3]["model"] == "'=other"
    assert a3jax.load_report(tmp_path / table[3]["folder"]).robust_count == int(table[3]["robust_count"])


def test_later_sweeps_keep_the_rows_of_earlier_ones_and_only_new_weights_replace_one(linear, tmp_path):
    retrained = dataclasses.replace(linear, params=linear.params | {"b": linear.params["b"] + 1})
    relabelled = dataclasses.replace(
        linear, labels=np.where(np.arange(60), linear.labels, 0 if linear.labels[0] else 1)
    )
    run([subject("same", linear, 0.03)], tmp_path)
    run([subject("same", relabelled, 0.03)], tmp_path)
    run([subject("same", linear, 0.03)], tmp_path, dataclasses.replace(QUICK, restarts=1))
    run([subject("same", linear, 0.01), Subject("bad", lambda: 1 / 0, radii=RADII[:1])], tmp_path)
    run([subject("same", retrained, 0.03), subject("bad", Linear.make(1), 0.01)], tmp_path)
    table = read_table(tmp_path)
    assert [row["status"] for row in table] == ["replaced", *["done"] * 5]
    assert len({row["folder"] for row in table}) == len(saved_at(tmp_path)) == 6
    assert int(table[3]["robust_count"]) == linear.exact("Linf", 0.01).sum()

    (tmp_path / "sweep.csv").write_text("mine;also mine")
    with pytest.raises(a3jax.InputError, match="not a sweep's table"):
        run([subject("same", linear, 0.03)], tmp_path)
    assert (tmp_path / "sweep.csv").read_text() == "mine;also mine"


def test_a_sweep_with_a_loss_function_is_not_run_again_on_other_hardware(linear, tmp_path):
    def attack(sign):
        return a3jax.attacks.pgd(2, 1, loss=lambda logits, label: sign * logits[label])

    (first,) = run([subject("m", linear, 0.03)], tmp_path, attack(-1))
    before = saved_at(tmp_path)
    with elsewhere():
        assert run([subject("m", linear, 0.03)], tmp_path, attack(-1)) == [first]
    assert saved_at(tmp_path) == before
    assert run([subject("m", linear, 0.03)], tmp_path, attack(1))[0]["folder"] != first["folder"]


def test_one_sweep_takes_several_norms_with_bounds_and_a_mask_and_tells_of_a_spent_budget(
    linear, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("test.npz", images=linear.images, labels=linear.labels)
    np.save("mask.npy", mask := np.arange(3) < 2)
    Path("seed.pt").write_text("0")
    flags = f"--model={__name__}:load_seeded --checkpoint=seed.pt --data=test.npz --out=out --noprogress"
    given = f"{flags} --eps=Linf:0.01,0.03,L2:0.1 --bounds=-1,2 --mask=mask.npy"
    assert main(["sweep", *given.split(), "--attack=mt-pgd"]) == 0
    threats = [("Linf", 0.01), ("Linf", 0.03), ("L2", 0.1)]
    exact = [(norm, eps, (linear.worst_margins(norm, eps, (-1, 2), mask) < 0).sum()) for norm, eps in threats]
    table = read_table(tmp_path / "out")
    assert [(row["norm"], float(row["eps"]), int(row["robust_count"])) for row in table] == exact
    assert table[0]["conditions"] == "inputs in [-1, 2]; a mask that lets 66.7% of the input change"

    both = (linear.worst_margins("Linf", 0.03, (-1, 2), mask) < 0) & (
        linear.worst_margins("L2", 0.1, (-1, 2), mask) < 0
    )
    assert publish.table(["out"], by_norm=True).blocks[0].rows[0].worst_case.value == both.mean()
    (curve,) = curves.of_runs(["out"], None)["Linf"]
    assert (60 * curve.points[1]).round().tolist() == [54, exact[0][2], exact[1][2]]

    for budget in ([], ["--budget=1"]):
        assert main(["sweep", *given.replace("0.01,0.03,L2:0.1", "0.03").split(), *budget]) == 0
    *_, unlimited, limited = read_table(tmp_path / "out")
    assert (unlimited["cut_short"], limited["cut_short"]) == ("False", "True")
    assert int(unlimited["robust_count"]) == exact[1][2]
    assert "(cut short)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("radii", "settings", "message"),
    [
        ((8,), {}, "For m: .*8/255"),
        ((), {}, "For m: .*eps"),
        (RADII, {"attacks": "pdg"}, "Did you mean 'pgd'"),
        (RADII, {"attacks": "pgd,pgd"}, "one name"),
        (RADII, {"budget": 20}, "a3-plus"),
        (RADII, {"seeds": [-1]}, "seed"),
        (RADII, {"batch_size": 0}, "batch size"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, radii, settings, message):
    with pytest.raises(a3jax.InputError, match=message):
        run([Subject("m", pytest.fail, radii=radii)], tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def load_seeded(checkpoint):
    """A user's loader. Its checkpoint holds the linear model's seed."""
    return Linear.make(int(Path(checkpoint).read_text())).model


def test_the_command_reports_a_corrupt_checkpoint(linear, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("test.npz", images=linear.images, labels=linear.labels)
    Path("a corrupt.pt").write_text("<html>")
    Path("b.pt").write_text("0")
    lines = [f"--model={__name__}:load_seeded --checkpoint=*.pt --name=mine", "--data=test.npz", "--out=out"]
    Path("sweep.flags").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")

    assert main(["sweep", "--flagfile=sweep.flags", "--eps=0.03", "--attack=pgd", "--noprogress"]) == 1
    out, err = capsys.readouterr()
    assert re.search(r"1 of 2 cells failed.*\n  mine a corrupt\.pt, pgd at Linf 0\.03.*ValueError", err)
    assert "mine b.pt" in out
    bad, good = read_table(tmp_path / "out")
    assert (bad["status"], good["status"], good["checkpoint"]) == (
        "failed",
        "done",
        str(Path("b.pt").absolute()),
    )


def test_sparse_threats_in_a_sweep_its_table_and_its_charts(linear, tmp_path, capsys):
    given = Subject.of("m", linear.model, linear.images, linear.labels, eps={"L0": [1, 16], "patch": 4})
    run([given], tmp_path, a3jax.attacks.sparse_search(queries=200))
    assert main(["table", str(tmp_path), "--by_norm", "--spread=none", "--eps=L0:16,patch:4"]) == 0
    # Either may change the whole image.
    assert re.search(
        r"L0, eps = 16 \| 4 × 4 patch \| Union.*\| 90.00 +(\| 0.00‡? +){3}", capsys.readouterr().out, re.S
    )
    assert main(["report", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<svg") == 2
    (demo,) = named("--model=demo", "--eps=L0-entries:1,5,patch:2")
    assert demo.threats == [("L0-entries", (1, 5)), ("patch", [2])]


def named(*arguments):
    values = options.define(subjects.FLAGS)
    options.parse(values, arguments)
    return subjects.from_flags(values)


def test_each_model_has_its_own_flags_then_the_common_ones_then_its_defaults():
    demo, zoo, other = named(
        "--n=50",
        "--model=demo",
        "--model=Wu2020Adversarial --dataset=cifar100",
        "--model=Wu2020Adversarial --dataset=cifar10 --norm=L2 --n=7",
    )
    assert (demo.name, demo.radii, len(demo.load()[2])) == ("demo", (0.1,), 50)
    assert (zoo.norm, zoo.radii, zoo.published_as) == ("Linf", (8 / 255,), ("cifar100", "Wu2020Adversarial"))
    assert (other.norm, other.radii, other.source["n"]) == ("L2", (0.5,), 7)
    assert (zoo.name, other.name) == ("Wu2020Adversarial 50 cifar100", "Wu2020Adversarial 7 cifar10 L2")


def test_published_figures_belong_to_an_entry_under_its_own_norm_and_data():
    changes = ["--threat_model=L2 --norm=Linf", "--data=mine.npz", "--corruption=fog --severity=1"]
    own, *others = named(*(f"--model=Rice2020Overfitting {change}" for change in ["", *changes]))
    assert own.published_as == ("cifar10", "Rice2020Overfitting")
    assert [other.published_as for other in others] == [None] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--model is missing"),
        (["--model=demo --attack=pgd"], "A model's own flags are"),
        (["--model=demo", "--eps=0.1,L2:1"], "name a norm before its radii"),
        (["--model=demo --norm=L1", "--eps=Linf:0.1,L2:1"], "no radius for --norm=L1"),
        (["--model=demo", "--model=demo"], "its own --name"),
        (["--model=demo", "--model=Carmon2019Unlabelled"], "Did you mean 'Carmon2019Unlabeled'"),
    ],
)
def test_bad_lists_of_models_are_refused(arguments, message):
    with pytest.raises(a3jax.InputError, match=message):
        named(*arguments)


def test_every_column_is_documented():
    text = (Path(__file__).parents[1] / "docs/sweeps.md").read_text(encoding="utf-8")
    assert [column for column in sweep.COLUMNS if f"`{column}`" not in text] == []


def test_the_example_runs(capsys, monkeypatch, linear):
    # On the linear model, which is compiled already.
    monkeypatch.setattr("a3jax.demo.load_model", lambda: linear.model)
    monkeypatch.setattr("a3jax.demo.load_digits", lambda: (linear.images, linear.labels))
    text = (Path(__file__).parents[1] / "docs/sweeps.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], {})
    assert capsys.readouterr().out.splitlines()[-1] == f"0.2 {linear.exact('Linf', 0.2).mean()}"
