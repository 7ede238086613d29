"""Which model, data and threat the flags choose. `evaluate` is replaced, so that nothing is attacked."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import a3jax
from a3jax import zoo
from a3jax.cli.main import main
from a3jax.data import load_files
from tests.data_files import noise, save_flat, save_image

IMAGENET = ["--data_dir=imagenet", "--image_list=ids.txt"]
CIFAR = {"cifar10": noise(4, 32, 32, 3, seed=1), "cifar100": noise(4, 32, 32, 3, seed=2)}


@pytest.fixture
def chosen(tmp_path, monkeypatch, capsys):
    """What a command line hands to `evaluate`, or its refusal. A zoo model is its arguments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "sets"))
    monkeypatch.setitem(sys.modules, "gdown", None)  # so that nothing can be downloaded
    Path("sets/a3jax").mkdir(parents=True)
    for name, images in CIFAR.items():
        np.savez(f"sets/a3jax/{name}_test_v1.npz", images=images, labels=[3, 8, 8, 0])
    save_image(Path("imagenet/val/n01491361/a.JPEG"), noise(300, 320, 3))
    Path("ids.txt").write_text("n01491361/a.JPEG")
    calls, load_model = [], zoo.load_model

    def record(model, images, labels, **options):
        calls.append(SimpleNamespace(model=model, images=images[:], labels=labels.tolist(), **options))

    def without_weights(name, **options):
        entry = zoo.find_entry(name, options["dataset"], options["threat_model"])
        return options if entry.network else load_model(name, **options)

    monkeypatch.setattr(a3jax, "evaluate", record)
    monkeypatch.setattr(zoo, "load_model", without_weights)
    return lambda *flags: capsys.readouterr().err if main(["evaluate", *flags]) else calls.pop()


@pytest.mark.parametrize(
    ("flags", "dataset", "entry", "norm", "eps"),
    [
        ("Carmon2019Unlabeled", "cifar10", "Linf", "Linf", 8 / 255),
        ("Zhang2019Theoretically", "cifar10", "Linf", "Linf", 0.031),
        ("Augustin2020Adversarial", "cifar10", "L2", "L2", 0.5),
        ("Rice2020Overfitting --norm=L2", "cifar10", "L2", "L2", 0.5),
        ("Rice2020Overfitting --threat_model=l2", "cifar10", "L2", "L2", 0.5),
        ("Rice2020Overfitting --dataset=cifar100", "cifar100", "Linf", "Linf", 8 / 255),
        ("Rice2020Overfitting --threat_model=Linf --norm=L2 --eps=0.25", "cifar10", "Linf", "L2", 0.25),
        ("Carmon2019Unlabeled --eps=2/255", "cifar10", "Linf", "Linf", 2 / 255),
    ],
)
def test_a_zoo_name_sets_data_norm_and_eps(chosen, tmp_path, flags, dataset, entry, norm, eps):
    call = chosen(*f"--model={flags}".split(), "--n=3")
    assert call.model == {"dataset": dataset, "threat_model": entry, "model_dir": str(tmp_path / "models")}
    assert (call.norm, call.eps, call.labels) == (norm, [eps], [3, 8, 8])
    np.testing.assert_array_equal(call.images, CIFAR[dataset][:3])


@pytest.mark.parametrize(
    ("flags", "preprocessing"),
    [
        (["--model=Salman2020Do_R18", *IMAGENET], "Res256Crop224"),
        (["--model=Wong2020Fast", "--dataset=imagenet", *IMAGENET], "Crop288"),
        (["--model=Debenedetti2022Light_XCiT-S12", "--dataset=imagenet", *IMAGENET], "BicubicRes224Crop224"),
        (["--model=Liu2023Comprehensive_Swin-B", "--data=imagenet/val"], "BicubicRes256Crop224"),
        (["--model=Wong2020Fast", "--dataset=imagenet_v2", "--data=imagenet/val"], "Crop288"),
        (["--model=Salman2020Do_R18", "--preprocessing=Res224", *IMAGENET], "Res224"),
    ],
)
def test_a_zoo_name_sets_the_preprocessing(chosen, flags, preprocessing):
    call = chosen(*flags)
    assert (call.eps, call.labels) == ([4 / 255], [3])
    np.testing.assert_array_equal(call.images, load_files("imagenet/val", preprocessing=preprocessing)[0][:])


def test_corrupted_images_are_read_as_robustbench_reads_them(chosen):
    save_flat(Path("imagenet/ImageNet-C/fog/2/n01491361/a.JPEG"), 7, (10, 500))
    call = chosen("--model=Salman2020Do_R18", "--corruption=fog", "--severity=2", *IMAGENET)
    np.testing.assert_array_equal(call.images, np.full((1, 224, 224, 3), 7))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("Carmon2019Unlabeled --norm=L2", "has no L2 radius"),
        ("Hendrycks2020AugMix_WRN", "a3jax benchmark"),
        ("Carmon2019Unlabeled --dataset=cifar100", "listed for cifar10"),
        ("carmon2019unlabelled --eps=0.1", "Did you mean 'Carmon2019Unlabeled'"),
        ("Carmon2019Unlabeled --checkpoint=a.pt", "has its own weights"),
        ("Kang2021Stable --data_dir=nowhere", "from_torch"),
        ("Carmon2019Unlabeled --corruption=fog", "both flags"),
        ("Carmon2019Unlabeled --labels=ids.txt", "--labels does not apply"),
        ("Salman2020Do_R18", "There is no ImageNet"),
        ("best.pt", "Give it as --checkpoint"),
        ("wrn-28-10 --dataset=cifar10", "--checkpoint=FILE"),
        ("wrn-28-10 --checkpoint=a.pt --eps=0.1", "--data is missing"),
        ("wrn-28-10 --checkpoint=a.pt --eps=0.1 --dataset=cifar10", "a.pt: there is no such file"),
        ("demo --eps=0.1 --data=imagenet/val --dataset=cifar10", "not both"),
    ],
)
def test_refusals(chosen, flags, message):
    assert message in chosen(*f"--model={flags}".split())


@pytest.mark.parametrize("returned", ["module", "lambda x: module(x.flatten(1))"])
def test_a_pytorch_model_is_converted_for_the_images_shape(chosen, monkeypatch, returned):
    pytest.importorskip("torch")
    monkeypatch.setattr(a3jax, "from_torch", lambda module, shape, channels_first: (shape, channels_first))
    Path("my_torch_net.py").write_text(
        f"import torch\nmodule = torch.nn.Linear(36, 3)\nload = lambda: {returned}"
    )
    flags = ["--model=my_torch_net.py:load", "--data=test.npz", "--eps=0.1"]

    np.savez("test.npz", images=noise(2, 6, 6), labels=[0, 1])
    assert chosen(*flags).model == ((6, 6, 1), False)

    np.savez("test.npz", images=noise(2, 1, 6, 6), labels=[0, 1])
    assert chosen(*flags).model == ((1, 6, 6), True)


def test_flag_files_from_a_spreadsheet(chosen):
    Path("model.flags").write_bytes(b'\xef\xbb\xbf--model=Carmon2019Unlabeled\r\n--model_dir="my models"\r\n')
    Path("run.flags").write_bytes(b'--flagfile=model.flags\r\n"--eps=2/255,4/255"\r\n')
    call = chosen("--flagfile", "run.flags")
    assert (call.eps, Path(call.model["model_dir"]).name) == ([2 / 255, 4 / 255], "my models")

    Path("model.flags").write_text("--flagfile=run.flags")
    assert "includes itself" in chosen("--flagfile=run.flags")
    Path("run.flags").write_text("--n=1", "utf-16")
    assert "Save it as UTF-8" in chosen("--flagfile=run.flags")


@pytest.mark.parametrize("includes", [1, 4])
def test_flag_files_nest_only_so_far(chosen, includes):
    last = 25 if includes == 1 else 15
    for depth in range(last):
        Path(f"{depth}.flags").write_text(f"--flagfile={depth + 1}.flags\n" * includes)
    Path(f"{last}.flags").touch()
    assert "is one too many" in chosen("--flagfile=0.flags")


def test_a_flag_may_have_hyphens(chosen):
    call = chosen(
        "--model=Carmon2019Unlabeled", "--batch-size=8", "--model-dir", "my-models", "--no-progress"
    )
    assert (call.batch_size, Path(call.model["model_dir"]).name, call.progress) == (8, "my-models", False)


def test_a_function_in_a_file(chosen, tmp_path):
    Path("nets.py").write_text("def load():\n    return 'here'")
    Path("my-run").mkdir()
    Path("my-run/nets.py").write_text("from beside_my_nets import NAME\nload = lambda path: (NAME, path)")
    Path("my-run/beside_my_nets.py").write_text("NAME = 'there'")
    flags = ["--dataset=cifar10", "--eps=0.1"]
    assert chosen("--model=nets.py:load", *flags).model == "here"
    call = chosen("--model=my-run/nets.py:load", "--checkpoint=a.pt", *flags)
    assert call.model == ("there", str(tmp_path / "a.pt"))
