"""Each recipe in the manual gives a model whose gradients find witnesses."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from tests.linear import assert_witnesses

pytestmark = pytest.mark.usefixtures("wide_batches")

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
INTRODUCTION, *SECTIONS = PAGE.split("\n## ")
LIBRARIES = {"Haiku": "haiku", "Equinox": "equinox", "Keras 3": "keras", "ONNX": "jaxonnxruntime"}


def code(text):
    return re.findall(r"```python\n(.*?)```", text, re.S)


def title(section):
    return section.partition("\n")[0]


@pytest.mark.parametrize("section", SECTIONS, ids=title)
def test_recipe(section, tmp_path, monkeypatch):
    library = LIBRARIES.get(title(section))
    if library and not importlib.util.find_spec(library):  # not imported, since Keras must be set up first
        pytest.skip(f"needs {library}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "")
    setup, evaluation = code(INTRODUCTION)
    exec("\n".join([setup, *code(section), evaluation]), names := {})
    report = names["report"]
    assert report.clean_accuracy == 1 and np.any(report.status == "broken")
    assert_witnesses(report, names["images"], names["model"])


@pytest.mark.parametrize("dynamic_axes", [None, {"image": {0: "batch"}}], ids=["fixed", "any-batch"])
def test_the_onnx_recipe_gives_the_logits_of_an_exported_module(tmp_path, dynamic_axes):
    pytest.importorskip("jaxonnxruntime")
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Sequential):
        def forward(self, x):
            x = self[0](x).relu()
            return self[1](x.view(x.size(0), -1))

    module, path = Network(torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(144, 10)), tmp_path / "network.onnx"
    example = (torch.zeros(1, 3, 8, 8),)
    torch.onnx.export(module, example, path, input_names=["image"], dynamic_axes=dynamic_axes, dynamo=False)
    (recipe,) = code(next(section for section in SECTIONS if title(section) == "ONNX"))
    recipe = re.sub(r"(?s)# A stand-in.*?\n\n", f"network = onnx.load({str(path)!r})\n", recipe)
    exec(code(INTRODUCTION)[0] + recipe, names := {})
    expected = module(torch.tensor(names["images"]).permute(0, 3, 1, 2).contiguous()).detach()
    np.testing.assert_allclose(names["model"](names["images"]), expected, atol=1e-5)
