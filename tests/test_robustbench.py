"""The benchmark, its entries and outside evaluations, on a linear model whose answers are known."""

import csv
import dataclasses
import json
import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax import InputError, robustbench
from a3jax.cli import sources
from a3jax.cli.main import main
from a3jax.data import CORRUPTIONS, SEVERITIES
from a3jax.evaluation.merge import OUTCOMES
from a3jax.robustbench import entries
from a3jax.robustbench.merging import read_adversarial
from tests.data_files import WNIDS, save_flat
from tests.linear import QUICK, Linear, assert_witnesses
from tests.saved_runs import attacked_by, changed

LINEAR = Linear.make()
EPS = LINEAR.half_eps("Linf")
EXACT = LINEAR.exact("Linf", EPS)
DATA = LINEAR.images, LINEAR.labels
MODEL_FLAG = f"--model={__name__}:load_model"
# It aims at the least likely class, and so leaves images for an outside attack to break.
WEAK = a3jax.attacks.Restarts("weak", a3jax.kernels.Pgd(12, target_rank=9))
NOISE = a3jax.attacks.Restarts("noise", a3jax.kernels.UniformNoise())
# The fields that every model_info file of RobustBench has.
FIELDS = {"link", "name", "authors", "additional_data", "number_forward_passes", "dataset", "venue"}
FIELDS |= {"architecture", "eps", "clean_acc", "reported"}


def load_model():
    return LINEAR.model


def run_benchmark(model=LINEAR.model, **options):
    # One batch size is one compilation.
    return robustbench.benchmark(model, **{"data": DATA, "progress": False, "batch_size": 4} | options)


def best_attack(eps=EPS):
    """Each image's worst corner, in closed form."""
    slopes = LINEAR.params["w"].T[None] - LINEAR.params["w"].T[LINEAR.labels][:, None]
    corners = (LINEAR.images.reshape(60, 1, -1) + np.float32(eps) * np.sign(slopes)).clip(0, 1)
    logits = corners @ LINEAR.params["w"] + LINEAR.params["b"]
    gaps = np.einsum("ncc->nc", logits) - logits[np.arange(60), :, LINEAR.labels]
    gaps[np.arange(60), LINEAR.labels] = -np.inf
    return corners[np.arange(60), gaps.argmax(1)].reshape(LINEAR.images.shape)


def percent(count):
    return f"{100 * count / 60:.2f}"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "test.npz"
    np.savez(data, images=LINEAR.images, labels=LINEAR.labels)
    return ["benchmark", MODEL_FLAG, f"--data={data}", "--dataset=cifar10", "--noprogress"]


@pytest.fixture(scope="module", autouse=True)
def weak_cascade():
    """The real cascade has its own tests. This one compiles quickly, and leaves something to merge."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(a3jax.attacks.AutoAttack, "parts", lambda self, ledger: (WEAK,))
        yield


@pytest.fixture(scope="module")
def weak_run(command, tmp_path_factory):
    """The command's run with its default attack, and its report."""
    folder = tmp_path_factory.mktemp("weak")
    assert main([*command, f"--eps={EPS}", "--batch_size=4", "--name=mine", f"--out={folder}"]) == 0
    report = a3jax.load_report(folder)
    assert report.robust_count > EXACT.sum() + 1
    return folder, report


@pytest.fixture
def folder(weak_run, tmp_path):
    return Path(shutil.copytree(weak_run[0], tmp_path / "run"))


def test_the_standard_run_fills_autoattack_acc(weak_run):
    entry = json.loads((weak_run[0] / "model_info.json").read_text(encoding="utf-8"))
    assert set(entry) >= FIELDS
    assert "external" not in entry
    expected = {
        "model_id": "mine",
        "dataset": "cifar10",
        "threat_model": "Linf",
        "clean_acc": "90.00",
        "autoattack_acc": percent(weak_run[1].robust_count),
        "unreliable": False,
        "footnote": "On 60 images, where the protocol has 10,000. The protocol's radius is 8/255.",
    }
    assert {name: entry[name] for name in expected} == expected
    assert float(entry["eps"]) == EPS


@pytest.mark.parametrize(
    ("change", "unreliable"),
    [
        (attacked_by("autoattack-plus"), False),
        (attacked_by("autoattack", QUICK), False),
        ({"partial": True}, False),
        ({"stochastic": True, "findings": [a3jax.Finding("randomised", "")]}, True),
        ({"findings": [a3jax.Finding("no-gradients", "")]}, True),
    ],
)
def test_no_other_run_fills_it(weak_run, change, unreliable):
    entry = entries.attack_entry(changed(weak_run[1], **change), "mine", None)
    assert "autoattack_acc" not in entry
    assert (entry["external"], entry["unreliable"]) == (percent(weak_run[1].robust_count), unreliable)


def test_a_zoo_model_brings_its_name_data_set_and_threat(tmp_path, monkeypatch):
    model, asked = lambda x: LINEAR.model(x), []
    model.entry = types.SimpleNamespace(
        name="Listed", dataset="cifar100", threat_model="L2", eps=0.25, preprocessing=None
    )
    monkeypatch.setattr(robustbench.protocol, "load_dataset", lambda *given, **_: asked.append(given) or DATA)
    result = run_benchmark(model, data=None, n_examples=60, attack=NOISE)
    assert asked == [("cifar100", 60)]
    assert [result.entry[name] for name in ("model_id", "threat_model", "eps")] == ["Listed", "L2", "0.25"]
    assert (result.report.norm, result.report.eps, result.clean_accuracy) == ("L2", 0.25, 0.9)
    assert "autoattack_acc" not in result.entry


@pytest.mark.parametrize(
    ("flags", "setting", "weights"),
    [
        ("--model=Zhang2019Theoretically", ("cifar10", "Linf", 0.031), "Linf"),
        ("--model=Rice2020Overfitting --threat_model=l2", ("cifar10", "L2", 0.5), "L2"),
        ("--model=Rice2020Overfitting --dataset=cifar100", ("cifar100", "Linf", 8 / 255), "Linf"),
        ("--model=Carmon2019Unlabeled --threat_model=corruptions", ("cifar10", "corruptions", None), "Linf"),
        ("--model=Carmon2019Unlabeled --data=mine.npz", (None, "Linf", 8 / 255), "Linf"),
        ("--model=nets:load --dataset=imagenet", ("imagenet", "Linf", 4 / 255), None),
        ("--model=nets:load --dataset=cifar100 --threat_model=L2", ("cifar100", "L2", 0.5), None),
    ],
)
def test_the_setting_that_flags_name(monkeypatch, flags, setting, weights):
    asked = {}
    monkeypatch.setattr(sources, "load_inputs", lambda source: (None, *DATA))
    monkeypatch.setattr(robustbench, "benchmark", lambda model, **options: asked.update(options))
    assert main(["benchmark", *flags.split()]) == 0
    assert (asked["dataset"], asked["threat_model"], asked["eps"]) == setting
    assert asked["source"].get("threat_model") == weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Name the data set"),
        ({"threat_model": "L1"}, "threat model 'L1' is unknown"),
        ({"dataset": "imagenet", "threat_model": "L2"}, "no L2 radius for imagenet"),
        ({"threat_model": "corruptions"}, "Corrupted images exist for"),
        ({"threat_model": "corruptions", "dataset": "cifar10", "eps": 0.1}, "no eps"),
        ({"dataset": "cifar10", "n_examples": 61}, "between 1 and the 60"),
        ({"dataset": "cifar10", "data": LINEAR.images}, "images, labels"),
    ],
)
def test_benchmark_refusals(options, message):
    with pytest.raises(InputError, match=message):
        run_benchmark(**options)


def test_running_again_keeps_what_the_authors_wrote(folder):
    path = folder / "model_info.json"
    edited = json.loads(path.read_bytes()) | {
        "authors": "Zoë Ng",
        "clean_acc": "99",
        "external": "9",
        "doi": "10.1/x",
    }
    path.write_bytes(
        json.dumps(edited, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    )
    run_benchmark(eps=EPS, out_dir=folder)
    entry = robustbench.read_entry(folder)
    assert (entry["authors"], entry["doi"], entry["model_id"]) == ("Zoë Ng", "10.1/x", "mine")
    assert (entry["clean_acc"], entry.get("external")) == ("90.00", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "can't be read as JSON"),
        ("[]", "lacks the model_id"),
        ('{"model_id": "a", "threat_model": "Linf", "format_version": 2}', "has format 2"),
        ('{"model_id": "a", "threat_model": "L2", "format_version": 1}', "holds a benchmark under L2"),
    ],
)
def test_another_entry_is_never_replaced(tmp_path, text, message):
    (tmp_path / "model_info.json").write_text(text)
    with pytest.raises(InputError, match=message):
        run_benchmark(eps=EPS, out_dir=tmp_path)
    assert contents(tmp_path) == {"model_info.json": text.encode()}


@pytest.fixture
def cifar_c(tmp_path):
    """CIFAR-10-C's layout with 60 images to a severity, and each set's accuracy on its first 50."""
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    np.save(folder / "labels.npy", np.tile(LINEAR.labels, 5).astype(np.uint8))
    rng, expected = np.random.default_rng(0), {}
    for name in CORRUPTIONS:
        noised = [
            LINEAR.images + rng.normal(0, severity / 10, LINEAR.images.shape) for severity in SEVERITIES
        ]
        blocks = (255 * np.clip(noised, 0, 1)).astype(np.uint8)
        np.save(folder / f"{name}.npy", np.concatenate(blocks))
        expected[name] = [
            np.mean(LINEAR.logits(b[:50] / 255).argmax(1) == LINEAR.labels[:50]) for b in blocks
        ]
    return expected


def test_cifar_corruptions_by_the_command(cifar_c, command, tmp_path, capsys):
    flags = ["--threat_model=corruptions", f"--corruptions_data_dir={tmp_path}", f"--out={tmp_path}/out"]
    assert main([*command, *flags, "--n=50"]) == 0
    _, *rows = csv.reader((tmp_path / "out/corruptions.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {name: [*map(float, cells[:5])] for name, *cells in rows} == cifar_c
    entry = robustbench.read_entry(tmp_path / "out")
    assert entry["corruptions_acc"] == f"{100 * np.mean(list(cifar_c.values())):.2f}"
    assert (entry["clean_acc"], entry["eps"]) == ("90.00", None)
    assert not {"corruptions_mce", "autoattack_acc"} & set(entry)

    before = contents(tmp_path / "out")
    assert main([*command, *flags, "--n=49"]) == 1
    assert "differs in the data" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_corrupted_sets_must_be_whole_and_match_the_clean_one(cifar_c, tmp_path):
    options = {"dataset": "cifar10", "threat_model": "corruptions", "data_dir": tmp_path}
    with pytest.raises(InputError, match="not those of the clean images"):
        run_benchmark(**options, data=(LINEAR.images[::-1], LINEAR.labels[::-1]))
    (tmp_path / "CIFAR-10-C/elastic_transform.npy").unlink()
    with pytest.raises(InputError, match=r"elastic_transform\.npy does not exist"):
        run_benchmark(**options)


def test_imagenet_corruptions_and_mce(tmp_path):
    def by_brightness(images):
        """Class 0 for a dark image, and class 3 for a bright one."""
        level = images.mean(axis=(1, 2, 3))[:, None]
        return (level - 0.5) * np.float32([-1, 0, 0, 1])

    files = [f"{wnid}/ILSVRC2012_val_0000000{i}.JPEG" for i, wnid in enumerate(list(WNIDS)[:2])]
    (tmp_path / "list.txt").write_text("\n".join(files))
    for file, value in zip(files, (0, 255), strict=True):
        save_flat(tmp_path / "val" / file, value)
        for name in CORRUPTIONS:
            for severity in SEVERITIES:
                # Fog brightens the dark image from severity 2, and contrast darkens the bright one at 5.
                shown = (
                    255 if name == "fog" and severity > 1 else value * ((name, severity) != ("contrast", 5))
                )
                save_flat(tmp_path / "ImageNet-C" / name / str(severity) / file, shown)
    result = run_benchmark(
        by_brightness,
        data=None,
        dataset="imagenet",
        threat_model="corruptions",
        data_dir=tmp_path,
        image_list=tmp_path / "list.txt",
    )
    assert result.corruptions["fog"] == [1, 0.5, 0.5, 0.5, 0.5]
    # Five errors in 150, and (0.4 / 0.82364 + 0.1 / 0.85432) / 15 = 0.04018.
    figures = [result.entry[name] for name in ("clean_acc", "corruptions_acc", "corruptions_mce")]
    assert figures == ["100.00", "96.67", "4.02"]


def test_mce_worked_by_hand():
    perfect = {name: [1] * 5 for name in CORRUPTIONS}
    # Snow's mean error is 0.434, half of AlexNet's 0.868. JPEG's is 0.6068, all of AlexNet's.
    worse = {"snow": [0.9, 0.7, 0.53, 0.4, 0.3], "jpeg_compression": [0.3932] * 5}
    assert robustbench.mean_corruption_error(perfect | worse) == pytest.approx((0.5 + 1) / 15)
    with pytest.raises(InputError, match=r"five accuracies in \[0, 1\] for snow"):
        robustbench.mean_corruption_error(perfect | {"snow": [90, 70, 53, 40, 30]})


def test_merging_lowers_the_best_known_accuracy(folder, weak_run, tmp_path, capsys):
    np.save(tmp_path / "theirs.npy", best_attack().transpose(0, 3, 1, 2))
    command = ["merge", str(folder), str(tmp_path / "theirs.npy"), "--name=Corner2026", MODEL_FLAG]
    assert main(command) == 0
    assert f"to {EXACT.mean():.2%}" in capsys.readouterr().out
    report = a3jax.load_report(folder)
    LINEAR.assert_exact(report)
    assert_witnesses(report, LINEAR.images, LINEAR.logits)
    assert a3jax.verify(folder, LINEAR.model, *DATA)
    np.testing.assert_array_equal(report.broken_by == "outside:Corner2026", weak_run[1].robust & ~EXACT)
    entry = robustbench.read_entry(folder)
    assert entry["external"] == percent(EXACT.sum())
    assert entry["autoattack_acc"] == percent(weak_run[1].robust_count)
    assert "Corner2026" in entry["footnote"]

    # Neither the same merge nor the same benchmark changes it again.
    before = contents(folder)
    assert main(command) == 0
    assert run_benchmark(eps=EPS, out_dir=folder).robust_accuracy == EXACT.mean()
    assert contents(folder) == before


def test_merges_add_up(weak_run):
    report = weak_run[1]
    first, second = np.flatnonzero(report.robust & ~EXACT)[:2]
    for name, image in (("one", first), ("two", second)):
        report = robustbench.merge(
            report, LINEAR.model, best_attack()[[image]], name=name, indices=[image]
        ).report
    entry, count = entries.attack_entry(report, "mine", None), weak_run[1].robust_count
    assert (entry["autoattack_acc"], entry["external"]) == (percent(count), percent(count - 2))


def test_each_image_is_judged_alone(weak_run):
    report = weak_run[1]
    weak, strong = np.flatnonzero(report.robust & ~EXACT)[0], np.flatnonzero(EXACT)[0]
    cases = [
        ("outside-ball", weak, best_attack(EPS + 1e-4)[weak]),
        ("outside-box", weak, best_attack()[weak] * np.nan),
        ("outside-box", weak, best_attack()[weak] - 0.001),
        ("harmless", strong, best_attack()[strong]),
        ("known", 9, LINEAR.images[9]),
        ("new", weak, best_attack(EPS + 5e-7)[weak]),  # another library's rounding
        ("known", weak, best_attack()[weak]),
    ]
    outcomes, indices, points = zip(*cases, strict=True)
    merged = robustbench.merge(report, LINEAR.model, np.stack(points), name="mixed", indices=indices)
    assert tuple(merged.outcomes) == outcomes
    assert np.flatnonzero(merged.report.robust != report.robust).tolist() == [weak]
    assert_witnesses(merged.report, LINEAR.images, LINEAR.logits)


def test_a_closer_witness_lowers_a_curve():
    report = LINEAR.evaluate(eps=[EPS, 20 * EPS], attack=WEAK, batch_size=4)
    merged = robustbench.merge(report, LINEAR.model, best_attack(), name="near")
    assert merged.counts["closer"] > 0
    assert report.curve[0].robust_count > merged.report.curve[0].robust_count == EXACT.sum()


def test_an_archive_with_indices(weak_run, tmp_path):
    indices = np.arange(60)[::-1]
    np.savez(tmp_path / "theirs.npz", adversarial=best_attack()[indices], indices=indices)
    LINEAR.assert_exact(
        robustbench.merge(weak_run[1], LINEAR.model, tmp_path / "theirs.npz", name="x").report
    )


def test_a_file_that_pytorch_saved():
    # The file is torch.save of a dict of these two tensors, under "x_adv" and "indices".
    images, indices = read_adversarial(Path(__file__).parent / "fixtures/adversarial.pt")
    np.testing.assert_array_equal(images, np.arange(24).reshape(2, 3, 2, 2) / 32)
    assert indices.tolist() == [7, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adversarial": best_attack() * 255 + 2}, "neither normalised nor scaled"),
        ({"adversarial": np.roll(best_attack(), 1, axis=0)}, "in the run's order"),
        ({"adversarial": best_attack()[:7]}, "add `indices`"),
        ({"adversarial": best_attack()[:, :3]}, "shaped"),
        ({"adversarial": best_attack().astype(int)}, "are int"),
        ({"adversarial": "missing.npy"}, "There is no file"),
        ({"adversarial": __file__}, "is not an .npy"),
        ({"indices": np.arange(60) - 1}, "index -1"),
        ({"indices": EXACT}, "flatnonzero"),
        ({"name": "two\nlines"}, "one line"),
        ({"model": Linear.make(seed=1).model}, "fingerprint differs"),
    ],
)
def test_a_refused_merge_changes_nothing(folder, change, message):
    before = contents(folder)
    with pytest.raises(InputError, match=message):
        robustbench.merge(
            folder, **{"model": LINEAR.model, "adversarial": best_attack(), "name": "x"} | change
        )
    assert contents(folder) == before


@pytest.mark.parametrize(("field", "cause"), [("partial", "is partial"), ("stochastic", "randomised")])
def test_unsettled_runs_take_no_merge(weak_run, field, cause):
    with pytest.raises(InputError, match=cause):
        robustbench.merge(
            dataclasses.replace(weak_run[1], **{field: True}), LINEAR.model, best_attack(), name="x"
        )


def test_a_pickle_in_an_archive_is_not_loaded(weak_run, tmp_path):
    np.savez(tmp_path / "theirs.npz", adversarial=np.array([print], object))
    with pytest.raises(InputError, match="can't be read"):
        robustbench.merge(weak_run[1], LINEAR.model, tmp_path / "theirs.npz", name="x")


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    docs = Path(__file__).parents[1] / "docs"
    page, analyses = ((docs / name).read_text(encoding="utf-8") for name in ("robustbench.md", "analyses.md"))
    monkeypatch.chdir(tmp_path)
    ids = np.flatnonzero(LINEAR.exact("Linf", EPS) & ~LINEAR.exact("Linf", 8 / 255))[:4]
    given = {"model": LINEAR.model, "images": LINEAR.images[ids], "labels": LINEAR.labels[ids]}
    given["adversarial"] = best_attack(8 / 255)[ids]
    exec("\n".join(re.findall(r"```python\n(.*?)```", page + analyses, re.S)), given)
    assert "The best known robust accuracy falls" in capsys.readouterr().out
    names = [*robustbench.read_entry("runs/ours"), *OUTCOMES]
    assert [name for name in names if f"`{name}`" not in page] == []
