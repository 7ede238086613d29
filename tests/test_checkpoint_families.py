"""A user's own checkpoint in one of the zoo's families: its classes, its normalisation and its conversion."""

from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax import models
from a3jax.cli.main import main
from a3jax.core.errors import InputError
from experiments import zoo_weights
from tests.checkpoint_files import GOOD, TENSORS, put, torch_file, wrn_10_1


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "constants", "expected", "notice"),
    [
        ("wrn-10-1", {}, [0.5, 0.5, 0.5], True),
        ("wrn-10-1+0.1,0.2,0.3/0.5@64", {}, [0.8, 0.6, 0.4], False),
        (
            "wrn-10-1",
            {"normalize.mean": np.float32([0, 0.25, 1]), "normalize.std": np.ones(1)},
            [0.5, 0.25, -0.5],
            False,
        ),
    ],
)
def test_your_own_checkpoint_brings_its_classes_and_constants(name, constants, expected, notice, caplog):
    put(Path("own.pt"), torch_file({f"model.{k}": v for k, v in wrn_10_1(classes=7).items()} | constants))
    model = models.load_checkpoint(name, "own.pt", key="state_dict")
    assert (model.network.fc.out_features, model.input_shape[0]) == (7, 64 if "@" in name else 32)
    np.testing.assert_allclose(model.normalisation(np.full(3, 0.5)), expected, rtol=1e-6)
    assert ("loaded as wrn-10-1+none" in caplog.text) == notice
    assert ("loaded as wrn-10-1+none" in "".join(model.a3jax_notes)) == notice


def test_a_guessed_normalisation_is_in_the_report():
    put(Path("own.pt"), GOOD)
    model = models.load_checkpoint("wrn-10-1", "own.pt", key="state_dict")
    report = a3jax.evaluate(model, zoo_weights.images(1, 32), [0], eps=0, attack="square", progress=False)
    assert "loaded as wrn-10-1+none" in str(report)


def test_a_familys_network_is_found_beside_its_moving_average():
    sets = {"net.1.": wrn_10_1(classes=7), "model_ema.module.1.": wrn_10_1(classes=7, seed="ema")}
    saved = {prefix + name: tensor for prefix in sets for name, tensor in sets[prefix].items()}
    put(Path("own.pt"), torch_file(saved | {"net.0.mean": np.full(3, 0.25), "net.0.std": np.full(3, 0.5)}))
    with pytest.raises(InputError, match=r"'state_dict/net\.1\.', 'state_dict/model_ema\.module\.1\.'"):
        models.load_checkpoint("wrn-10-1", "own.pt", key="state_dict")
    model = models.load_checkpoint("wrn-10-1", "own.pt", key="state_dict/model_ema")
    np.testing.assert_array_equal(model.network.fc.bias[...], sets["model_ema.module.1."]["fc.bias"])
    np.testing.assert_allclose(model.normalisation(np.ones(3)), 1.5)


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [
        ("wrn-10-1+file", {}, "has no mu and sigma"),
        ("wrn-10-1+none", {"mu": np.ones(3), "sigma": np.ones(3)}, "extra: mu"),
        ("wrn-10-1", {"model.fc.bias": np.ones(10)}, "both fc.bias and model.fc.bias"),
    ],
)
def test_an_ambiguous_checkpoint_is_refused(name, extra, cause):
    put(Path("own.pt"), torch_file(TENSORS | extra))
    with pytest.raises(InputError, match=cause):
        models.load_checkpoint(name, "own.pt", key="state_dict")


def test_converts_your_own_checkpoint_and_overwrites_nothing(capsys):
    put(Path("own.pt"), GOOD)
    command = ["convert", "--model=wrn-10-1+half", "--checkpoint=own.pt", "--checkpoint_key=state_dict"]
    assert [main([*command, *out]) for out in ([], ["--out=own.pt"], ["--out=own.safetensors"])] == [1, 1, 0]
    assert "own.pt exists" in capsys.readouterr().err
    assert Path("own.pt").read_bytes() == GOOD
    model = models.load_checkpoint("wrn-10-1+half", "own.safetensors")
    np.testing.assert_array_equal(model.network.fc.bias[...], TENSORS["fc.bias"])
