"""A network is found under any prefix. The answers are those of the PyTorch module that was saved."""

import re

import numpy as np
import pytest
import safetensors.numpy

import a3jax
from a3jax.cli.main import main
from a3jax.models import load_checkpoint

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from experiments.torch_networks import build  # noqa: E402

NAME = "mnist_madry_tiny"
IMAGES = np.random.default_rng(0).random((2, 28, 28, 1), np.float32)
NET, OTHER = build(NAME), build(NAME)


class Normalise(nn.Module):
    def __init__(self, mean, std, names=("mean", "std")):
        super().__init__()
        for name, value in zip(names, (mean, std), strict=True):
            self.register_buffer(name, torch.full((1, 1, 1, 1), value))

    def forward(self, x):
        mean, std = self.buffers()
        return (x - mean) / std


NORMALISED = nn.Sequential(Normalise(0.13, 0.31), NET)
OTHER_NORMALISED = nn.Sequential(Normalise(0.5, 0.5, ("means", "sds")), OTHER)


def weights(**modules):
    return nn.ModuleDict(modules).state_dict()


def assert_computes(model, module):
    expected = module(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize(
    ("saved", "module"),
    [
        ({"state_dict": weights(net=NET), "epoch": 3}, NET),
        (weights(net=NET, criterion=nn.CrossEntropyLoss(torch.ones(10))), NET),
        (torch.optim.swa_utils.AveragedModel(NET).state_dict(), NET),
        (NORMALISED.state_dict(), NORMALISED),
        (weights(classifier=nn.DataParallel(OTHER_NORMALISED)), OTHER_NORMALISED),
    ],
    ids=["lightning", "with-a-loss", "averaged", "normalised", "nested"],
)
def test_the_one_prefix_that_fits_is_found(path, saved, module):
    torch.save(saved, path)
    assert_computes(load_checkpoint(NAME, path), module)


@pytest.mark.parametrize(
    ("saved", "modules"),
    [
        (weights(model=NET, model_ema=OTHER), [NET, OTHER]),
        ({"state_dict": NET.state_dict() | weights(model_ema=OTHER)}, [NET, OTHER]),
        (NET.state_dict() | weights(ema=OTHER), [NET, OTHER]),
        (weights(net=NORMALISED, ema=OTHER_NORMALISED), [NORMALISED, OTHER_NORMALISED]),
    ],
)
def test_of_two_that_fit_each_listed_key_picks_one(path, saved, modules):
    torch.save(saved, path)
    with pytest.raises(a3jax.InputError, match="2 sets of weights") as refusal:
        load_checkpoint(NAME, path)
    for key, module in zip(
        re.findall("'(.*?)'", str(refusal.value).partition("from:")[2]), modules, strict=True
    ):
        assert_computes(load_checkpoint(NAME, path, key=key), module)


def test_a_key_may_lead_through_the_file_and_on_to_a_prefix(path):
    torch.save({"last": weights(net=NET, ema=OTHER), "best": weights(net=build(NAME))}, path)
    with pytest.raises(a3jax.InputError, match=r"'last/net\.', 'last/ema\.'"):
        load_checkpoint(NAME, path, key="last")
    assert_computes(load_checkpoint(NAME, path, key="last/ema"), OTHER)
    with pytest.raises(a3jax.InputError, match="no weights under the key 'last/average'"):
        load_checkpoint(NAME, path, key="last/average")


@pytest.mark.parametrize(
    "first", [nn.Conv2d(1, 1, 3, padding=1), Normalise(33.0, 78.0)], ids=["layer", "bytes"]
)
def test_what_may_be_part_of_the_model_is_dropped_only_on_request(path, first):
    torch.save(weights(first=first, net=NET), path)
    with pytest.raises(a3jax.InputError, match=r"part of the model: first\..*choose 'net\.'"):
        load_checkpoint(NAME, path)
    model = load_checkpoint(NAME, path, key="net.")
    assert_computes(model, NET)
    assert "first." in model.a3jax_notes[0]


def test_a_converted_file_keeps_the_chosen_network_and_its_constants(tmp_path):
    saved = {name: tensor.numpy() for name, tensor in weights(net=NORMALISED, ema=OTHER).items()}
    safetensors.numpy.save_file(saved, both := tmp_path / "both.safetensors")
    flags = [f"--model={NAME}", f"--checkpoint={both}", "--checkpoint_key=net"]
    assert main(["convert", *flags, f"--out={tmp_path / 'one.safetensors'}"]) == 0
    assert_computes(load_checkpoint(NAME, tmp_path / "one.safetensors"), NORMALISED)
