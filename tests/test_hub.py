"""Models by name, from a stand-in for the hub that holds tiny ones. Their own libraries give the answers."""

import functools
import json
import os
import re
from pathlib import Path

import numpy as np
import optax
import pytest
from PIL import Image

import a3jax
from a3jax import hub
from a3jax.cli.main import main
from a3jax.core.bounds import read_bounds
from a3jax.data import load_files
from a3jax.hub.bare import check_normalisation
from a3jax.hub.pixels import Pixels
from tests.data_files import library
from tests.linear import suggestions

pytestmark = pytest.mark.usefixtures("wide_batches")

NAMES = ["tabby, tabby cat", "Sea lion", "file"]
FOLDERS = ["tabby_cat", "sea lion", "file"]
PHOTOS = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)).resize(size)
    for seed, size in enumerate([(50, 40), (37, 61), (44, 44)])
]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TINY_VISION = TINY | {"image_size": 16, "patch_size": 8, "initializer_range": 0.5}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder of every repository named `tiny`. The working folder has photos, in class folders."""
    client, folder = library("huggingface_hub"), tmp_path / "abc123"
    folder.mkdir()

    def download(name, file, revision):
        if not (name.endswith("/tiny") and (folder / file).exists()):
            raise client.errors.LocalEntryNotFoundError(file)
        return str(folder / file)

    monkeypatch.setattr(client, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    for name, photo in zip(FOLDERS, PHOTOS, strict=True):
        (tmp_path / "photos" / name).mkdir(parents=True)
        photo.save(tmp_path / "photos" / name / "a.png")
    library("torch").manual_seed(0)
    return folder


def save_timm(folder, safe=True):
    timm, torch = library("timm"), library("torch")
    arguments = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 1, "num_heads": 1}
    settings = {"input_size": [3, 16, 16], "crop_pct": 0.8, "mean": [0.4, 0.5, 0.6], "std": [0.1, 0.2, 0.3]}
    network = timm.create_model("vit_tiny_patch16_224", num_classes=3, **arguments).eval()
    for weight in network.parameters():
        if weight.ndim in (2, 4):  # so that the prediction follows the image
            torch.nn.init.normal_(weight)
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 3, "label_names": NAMES}
    config |= {"model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    if safe:
        library("safetensors.torch").save_file(network.state_dict(), folder / "model.safetensors")
    transform = timm.data.create_transform(**settings, interpolation="bicubic")
    return network, network(torch.stack(list(map(transform, PHOTOS)))).detach()


def save_transformers(folder, network, processor, **options):
    network.eval().save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return processor(images=PHOTOS, return_tensors="pt")


def save_vit(folder, **options):
    transformers = library("transformers")
    config = transformers.ViTConfig(id2label=dict(enumerate(NAMES)), **TINY_VISION)
    network = transformers.ViTForImageClassification(config)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_std=[0.1, 0.2, 0.3])
    return network, network(**save_transformers(folder, network, processor, **options)).logits.detach()


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def outputs(model):
    images = np.stack([model.preprocessing(photo) for photo in PHOTOS])
    return model(images / np.float32(255))


@pytest.mark.parametrize(
    ("name", "save"),
    [("timm/tiny", save_timm), ("hf/owner/tiny", functools.partial(save_vit, max_shard_size="4KB"))],
    ids=["timm", "transformers, in shards"],
)
def test_a_classifier_has_its_librarys_logits_and_class_names(repository, name, save):
    _, logits = save(repository)
    assert (repository / "model.safetensors").exists() == name.startswith("timm")
    model = a3jax.load_model(name)
    images, labels = load_files("photos", preprocessing=model.preprocessing, classes=model.classes)
    assert (labels.tolist(), model.class_names, model.input_shape) == ([0, 1, 2], tuple(NAMES), (16, 16, 3))
    np.testing.assert_allclose(model(images[:] / np.float32(255)), logits, atol=1e-4)


@pytest.mark.parametrize(("name", "save"), [("timm/tiny", save_timm), ("hf/owner/tiny", save_vit)])
def test_a_run_records_the_models_name_so_that_verify_loads_it_again(repository, name, save, tmp_path):
    _, logits = save(repository)
    rows = [f"{folder}/a.png,{FOLDERS[best]}" for folder, best in zip(FOLDERS, logits.argmax(1), strict=True)]
    (tmp_path / "list.csv").write_text("\n".join(["file,label", *rows]))
    data = ["--data=photos", "--labels=list.csv"]
    assert main(["evaluate", f"--model={name}", *data, "--eps=0.3", "--attack=i-fgsm", "--out=run"]) == 0
    report = a3jax.load_report("run")
    assert report.clean_accuracy == 1 > report.robust_accuracy
    assert "at revision abc123" in "".join(report.notes)
    assert [main(["verify", "run"]), main(["verify", "run", *data])] == [0, 0]

    model = a3jax.load_model(name)
    images, _ = load_files("photos", preprocessing=model.preprocessing, classes=model.classes)
    a3jax.evaluate(model, images, logits.argmax(1), eps=0.3, attack="i-fgsm", out_dir="from-python")
    assert main(["verify", "from-python"]) == 0


def test_clip_returns_its_image_embedding_and_serves_the_page_on_encoders(repository, monkeypatch):
    transformers, torch = library("transformers"), library("torch")
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VISION, projection_dim=5)
    network = transformers.CLIPModel(config)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=16)
    inputs = save_transformers(repository, network, processor)
    expected = network(**inputs, input_ids=torch.zeros(1, 2, dtype=int)).image_embeds.detach()
    model = a3jax.load_model("hf/owner/tiny")
    found = np.asarray(outputs(model))
    assert model.is_encoder and model.class_names is None
    np.testing.assert_allclose(found / np.linalg.norm(found, axis=1, keepdims=True), expected, atol=1e-4)
    for encoder in (model, model.module):
        with pytest.raises(a3jax.InputError, match="is an encoder"):
            a3jax.evaluate(encoder, np.zeros((1, 16, 16, 3), np.uint8), [0], eps=0.1)

    tokens = {"input_ids": torch.tensor([[1, 5, 49407], [1, 6, 49407], [1, 7, 49407]])}
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: lambda *_, **__: tokens)
    page = (Path(__file__).parents[1] / "docs/encoders.md").read_text(encoding="utf-8")
    code = re.sub(
        r"(facebook|openai)/[\w-]+", "owner/tiny", "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    )
    exec(code.replace("eps=2 / 255", "eps=0.3").replace('budget="quick"', 'attack="i-fgsm"'), names := {})
    assert names["report"].clean_accuracy == 1 > names["report"].robust_accuracy

    def turned(output, clean):
        return 0.9 - optax.cosine_similarity(output.pooler_output, clean)

    x = inputs["pixel_values"]
    clean = network.vision_model(x).pooler_output
    points, _, reached = a3jax.perturb(
        network.vision_model, x, clean, 0, eps=0.3, bounds=(-3, 3), goal=turned
    )
    cosines = torch.cosine_similarity(network.vision_model(points).pooler_output, clean).detach()
    np.testing.assert_allclose(reached, 0.9 - cosines, atol=1e-4)
    assert cosines.max() < 0.99

    similarities = network(**inputs, **tokens).logits_per_image
    report = names["zero_shot_report"]
    np.testing.assert_array_equal(report.clean_predictions, similarities.argmax(1)[report.labels])


def test_a_pickle_is_read_without_running_it(repository, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    network, logits = save_timm(repository, safe=False)
    library("torch").save({**network.state_dict(), "trap": Trap()}, repository / "pytorch_model.bin")
    np.testing.assert_allclose(outputs(a3jax.load_model("timm/tiny")), logits, atol=1e-4)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModel": "own.OwnModel"}}, "runs no code"),
        ({"architectures": ["DetrForObjectDetection"]}, "neither an image classifier nor an encoder"),
        ({"num_hidden_layers": 2}, "lack 16 tensors"),
    ],
)
def test_what_cant_be_built_faithfully_is_refused(repository, settings, cause):
    save_vit(repository)
    edit(repository / "config.json", **settings)
    with pytest.raises(a3jax.InputError, match=f"hf/owner/tiny.*{cause}"):
        a3jax.load_model("hf/owner/tiny")


def test_settings_that_name_code_are_dropped():
    inner = {"_attn_implementation_internal": "owner/kernel", "auto_map": {}, "hidden_size": 8}
    kept = hub.repository.without_code({"attn_implementation": "owner/kernel", "vision_config": inner})
    assert kept == {"vision_config": {"hidden_size": 8}}


def test_a_name_that_doesnt_exist_is_named(repository, capsys):
    assert main(["evaluate", "--model=timm/resnet19.a1", "--data=photos", "--eps=0.1"]) == 1
    assert "The hub has no timm/resnet19.a1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["hf/vit", "timm/", "timm/a/b", "hf/../secrets"])
def test_a_malformed_name_is_refused_at_once(name):
    with pytest.raises(a3jax.InputError, match=f"'{name}'.*hf/OWNER/NAME"):
        a3jax.load_model(name)


def test_normalisation_is_parted_from_resizing():
    def transform(image):
        bgr = np.asarray(image.resize((6, 4)), np.float32)[..., ::-1]
        return ((bgr - np.float32([102, 51, 0])) / np.float32([255, 51, 127.5])).transpose(2, 0, 1)

    pixels = Pixels(transform)
    assert (pixels.size, pixels.order.tolist()) == ((4, 6), [2, 1, 0])
    assert (pixels.mean, pixels.std) == ([0.4, 0.2, 0], [1, 0.2, 0.5])
    np.testing.assert_array_equal(pixels(PHOTOS[0]), PHOTOS[0].resize((6, 4)))
    with pytest.raises(a3jax.InputError, match="more to colours"):
        Pixels(lambda image: transform(image) ** 3)


def test_a_transformers_module_takes_the_normalisation_that_was_saved_with_it(repository):
    network, logits = save_vit(repository)
    assert "declares no normalisation" in checked(network)[0]
    with pytest.raises(a3jax.InputError, match="Give mean and std"):
        hub.normalised(network)

    network = type(network).from_pretrained(repository)
    with pytest.raises(a3jax.InputError, match="leaves normalising to its image processor"):
        checked(network)
    module = hub.normalised(network)
    images = np.stack([photo.resize((16, 16), Image.Resampling.BILINEAR) for photo in PHOTOS]) / 255
    found = module(library("torch").tensor(images).float().permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(found, logits, atol=0.05)  # torchvision's resizing may differ by a level
    edit(repository / "preprocessor_config.json", do_normalize=False)
    assert checked(network) == []


def checked(module, bounds=None):
    torch = pytest.importorskip("torch")
    return check_normalisation(lambda batch: module(torch.tensor(batch)), (3, 16, 16), read_bounds(bounds))


@pytest.fixture
def declaring():
    """A network that declares its normalisation as timm's do, and ways to use it."""
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Apply(nn.Module):
        def __init__(self, function, *parts):
            super().__init__()
            self.function, self.parts = function, nn.ModuleList(parts)

        def forward(self, x):
            return self.function(x)

    def network(first=None, mean=0.45, std=0.25):
        layers = nn.Sequential(first or nn.Identity(), nn.Conv2d(3, 4, 16), nn.Flatten())
        layers.pretrained_cfg = {"mean": (mean,) * 3, "std": (std,) * 3}
        return layers

    normalise = Apply(lambda x: (x - 0.45) / 0.25)
    return {"torch": torch, "nn": nn, "hub": hub, "Apply": Apply, "network": network, "normalise": normalise}


@pytest.mark.parametrize(
    ("code", "bounds", "refusal"),
    [
        ("network()", None, "given the pixels as they are"),
        ("network()", (0, 255), "given the pixels as they are"),
        ("nn.Sequential(nn.Upsample(8), nn.Upsample(16), network())", None, "given the pixels as they are"),
        ("Apply(lambda x, n=(n := network()): n[1](x + torch.randn_like(x) / 4), n)", None, "as they are"),
        ("nn.Sequential(normalise, hub.normalised(network()))", None, "normalises its images itself"),
        ("hub.normalised(network())", (-1.8, 2.2), "normalises its images itself"),
        ("nn.Sequential(normalise, network())", None, None),
        ("network(first=normalise)", None, None),
        ("network()", (-1.8, 2.2), None),
        ("network()", (-np.inf, np.inf), None),
        ("network(mean=0, std=1)", None, None),
    ],
)
def test_a_network_gets_its_normalisation_just_once(declaring, code, bounds, refusal):
    module = eval(code, declaring)
    if refusal:
        with pytest.raises(a3jax.InputError, match=refusal):
            checked(module, bounds)
    else:
        assert checked(module, bounds) == []


def test_the_remedies_for_a_bare_network_work(declaring):
    network, images = declaring["network"](), declaring["torch"].rand(2, 3, 16, 16)
    with pytest.raises(a3jax.InputError) as refusal:
        checked(network)
    for code, inputs in zip(suggestions(refusal), ((images - 0.45) / 0.25, images), strict=True):
        module = eval(code, {"a3jax": a3jax, "network": network})
        assert checked(module) == []
        np.testing.assert_allclose(module(images).detach(), network(inputs).detach(), atol=1e-5)


def test_evaluate_refuses_a_bare_network_however_it_is_passed(declaring):
    network, images = declaring["network"]().eval(), declaring["torch"].rand(2, 3, 16, 16)
    for model in (network, lambda x: network(x)):
        with pytest.raises(a3jax.InputError, match="given the pixels as they are"):
            a3jax.evaluate(model, images, [0, 0], eps=0)
    labels = network((images - 0.45) / 0.25).argmax(1)
    assert a3jax.evaluate(hub.normalised(network), images, labels, eps=0).clean_accuracy == 1


def test_the_manuals_examples_run(repository, monkeypatch, capsys):
    network, _ = save_timm(repository)
    network.pretrained_cfg |= {"mean": (0.4, 0.5, 0.6), "std": (0.1, 0.2, 0.3)}
    page = (Path(__file__).parents[1] / "docs" / "hub.md").read_text(encoding="utf-8")
    by_name, own = re.findall(r"```python\n(.*?)```", page, re.S)
    exec(by_name.replace("resnet18.a1_in1k", "tiny"), names := {})
    assert "Robust accuracy" in capsys.readouterr().out
    monkeypatch.setattr("timm.create_model", lambda *arguments, **options: network)
    exec(own, names)
    assert checked(names["module"]) == []
