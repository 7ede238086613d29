"""The families against answers recorded from RobustBench's own classes by experiments/zoo_parity.py."""

import dataclasses
import functools
import gzip
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from a3jax import models, zoo
from a3jax.core.errors import InputError
from a3jax.models.loading import assemble
from a3jax.models.normalisation import Normalisation
from a3jax.zoo.loading import ZooModel
from experiments import zoo_weights

ROOT = Path(__file__).parents[1]
RECORDED = json.loads(gzip.decompress((ROOT / "tests/fixtures/zoo.json.gz").read_bytes()))
SUPPORTED = [entry for entry in zoo.entries() if entry.network]


@pytest.mark.parametrize("network", RECORDED["cases"])
def test_logits_equal_robustbenchs(network):
    case = RECORDED["cases"][network]
    entry, architecture = zoo.find_entry(*case["entry"]), models.find_architecture(network)
    if case["depths"]:
        shorter = functools.partial(architecture.build, depths=case["depths"])
        architecture = dataclasses.replace(
            architecture, build=shorter, input_shape=(case["side"],) * 2 + (3,)
        )
    members = []
    for index in range(len(entry.sources)):
        tensors = {
            name: zoo_weights.weights(f"{index}/{name}", shape) for name, shape in case["shapes"].items()
        }
        tensors |= {name: np.float32(values) for name, values in case["constants"].items()}
        members.append(assemble(architecture, architecture.layout.tidy(tensors), network, "the recording"))
    model = ZooModel(entry, members)
    graph, weights = nnx.split(model)
    predict = jax.jit(lambda weights, x: nnx.merge(graph, weights)(x))
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(predict(weights, zoo_weights.images(1, case["side"])))
    assert logits.shape == (1, entry.classes)
    np.testing.assert_allclose(
        logits[0, :10], case["logits"], rtol=0, atol=1e-5 * np.abs(case["logits"]).max()
    )
    norms = (layer for _, layer in nnx.iter_graph(model) if isinstance(layer, nnx.BatchNorm | nnx.LayerNorm))
    assert sorted(layer.epsilon for layer in norms) == case["epsilons"]


def test_every_entry_has_robustbenchs_constants_and_image_size():
    assert len(SUPPORTED) == len(RECORDED["constants"]) == 192
    for entry in SUPPORTED:
        architecture = models.find_architecture(entry.network)
        side = int(re.findall(r"\d+", entry.preprocessing)[-1]) if entry.preprocessing else 32
        assert architecture.input_shape == (side, side, 3), entry
        ours, theirs = architecture.normalisation, RECORDED["constants"][str(entry)]
        if entry.name == "Hendrycks2019Using":  # Its class computes 2x - 1, and holds no constants.
            theirs = [[0.5] * 3] * 2
        if isinstance(ours, Normalisation):
            np.testing.assert_allclose([ours.mean, ours.std], theirs, rtol=2e-7, err_msg=str(entry))
        elif not entry.name.startswith("Modas"):  # Its constants are placeholders for those of its file.
            assert theirs == [], entry


def test_the_manual_counts_each_familys_entries():
    rows = re.findall(r"\| ([^|`]+) \| (\d+) \| (\d+) \|", (ROOT / "docs/zoo.md").read_text(encoding="utf-8"))
    families = {entry.family for entry in zoo.entries()}
    assert {family: (int(loaded), int(listed)) for family, listed, loaded in rows} == {
        family: tuple(sum(entry.family == family for entry in group) for group in (SUPPORTED, zoo.entries()))
        for family in families
    }


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrn-27-10", "The depth is one of 10, 16, 22"),
        ("wrn-28-0", "the width is from 1"),
        ("wrn-1000000-10", "The depth is one of"),
        ("wrn28-10", "Did you mean 'wrn-28-10'"),
        ("wrn-D-W", "Unknown architecture"),
        ("wrn-28-10+cifar", "Unknown normalisation 'cifar'"),
        ("wrn-28-10+0.5,0.5/0.2", "one for each of 3 channels"),
        ("wrn-28-10+0.5/0", "deviations above 0"),
        ("wrn-28-10+nan/1", "finite number"),
        ("mnist_trades+cifar10", "one for each of 1 channels"),
        ("wrn-28-10@8", "from 32 to 4096"),
        ("wrn-28-10@64+half", "in that order"),
        ("swin-b@256", "only images of side 224"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        models.find_architecture(name)
