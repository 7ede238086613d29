"""Finding, fetching, converting and listing zoo entries, on a small network and a loopback server."""

import csv
import dataclasses
import hashlib
import http.server
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
import safetensors.numpy

import a3jax
from a3jax import zoo
from a3jax.cli.main import main
from a3jax.core.errors import InputError
from a3jax.zoo import catalogue, loading
from experiments import zoo_weights
from tests.checkpoint_files import GOOD, OTHER_FILES, TENSORS, literal, put, torch_file, wrn_10_1

ROOT = Path(__file__).parents[1]
NAME, DRIVE_ID = "Carmon2019Unlabeled", "15tUx-gkZMYx7BfEOw1GY5OKC-jECIsPQ"
LINK = f"https://drive.google.com/uc?id={DRIVE_ID}"
CHECKPOINT = Path("models/cifar10/Linf/Carmon2019Unlabeled.pt")
CONVERTED = CHECKPOINT.with_suffix(".safetensors")
QUOTA_PAGE = (
    b'<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title></head><body><p class="uc-error-'
    b'subcaption">Too many users have viewed or downloaded this file recently.</p></body></html>'
)
LARGE_FILE_PAGE = (
    b'<html><body><form id="download-form" action="https://drive.usercontent.google.com/download">'
    b'<input type="hidden" name="id" value="%b"><input type="hidden" name="confirm" value="t">'
    b"</form></body></html>"
) % DRIVE_ID.encode()


def all_files():
    return sorted(path for path in Path().rglob("*") if path.is_file())


def bias(model, member=0):
    return np.asarray(model.members[member].network.fc.bias[...])


class Drive(requests.adapters.BaseAdapter):
    """Stands in for every address but the loopback one, and gives out `replies` in turn."""

    def __init__(self):
        self.replies, self.asked = [], []

    def send(self, request, **options):
        self.asked.append(request.url)
        body, response = self.replies.pop(0), requests.Response()
        response.status_code, response.url, response.request, response.raw = (
            200,
            request.url,
            request,
            io.BytesIO(body),
        )
        page = {"Content-Type": "text/html; charset=utf-8"}
        file = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": 'attachment; filename="a.pt"',
        }
        response.headers.update(page if body.startswith(b"<") else file)
        return response


@pytest.fixture(autouse=True)
def drive(tmp_path, monkeypatch):
    drive, loopback = Drive(), requests.adapters.HTTPAdapter()
    monkeypatch.setattr(
        requests.Session,
        "get_adapter",
        lambda _, url: loopback if url.startswith("http://127.0.0.1:") else drive,
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setenv("no_proxy", "*")
    return drive


@pytest.fixture
def list_only(monkeypatch):
    """Makes a real entry, with a small network, the zoo's only one."""
    table = zoo.entries()

    def choose(name=NAME, **changes):
        entry = next(entry for entry in table if entry.name == name)
        entry = dataclasses.replace(entry, **{"network": "wrn-10-1+none"} | changes)
        monkeypatch.setattr(catalogue, "_table", lambda: (entry,))
        return entry

    return choose


@pytest.fixture
def entry(list_only):
    return list_only()


@pytest.fixture
def plain_entry(list_only):
    """For tests that evaluate: a network of four layers, which compiles quickly, already on disk."""
    layers = {0: (16, 3, 4, 4), 2: (32, 16, 4, 4), 5: (100, 2048), 7: (10, 100)}
    shapes = {f"{i}.weight": shape for i, shape in layers.items()} | {
        f"{i}.bias": shape[:1] for i, shape in layers.items()
    }
    put(CHECKPOINT, torch_file({name: zoo_weights.weights(name, shape) for name, shape in shapes.items()}))
    return list_only(network="cifar10_cnn_a_adv")


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = self.server.replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url = f"http://127.0.0.1:{running.server_port}/weights.pth"
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def test_finds_entries_as_robustbench_does():
    assert len(zoo.entries()) == 206
    assert [len(zoo.entries("cifar10", threat)) for threat in ("linf", "L2", "corruptions")] == [76, 21, 17]
    first, other = zoo.find_entry("Wu2020Adversarial"), zoo.find_entry("Wu2020Adversarial", "cifar100")
    assert (first.dataset, first.threat_model, first.eps) == ("cifar10", "Linf", 8 / 255)
    assert (other.classes, other.clean_accuracy, other.autoattack_accuracy) == (100, 0.6038, 0.2886)
    assert zoo.find_entry("Wu2020Adversarial", threat_model="L2").eps == 0.5
    assert zoo.find_entry("Zhang2019Theoretically").eps == 0.031


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("carmon2019", {}, "Did you mean 'Carmon2019Unlabeled'"),
        (NAME, {"dataset": "cifar100"}, "It is listed for cifar10 under Linf"),
        (NAME, {"threat_model": "L1"}, "Choose from Linf, L2, corruptions"),
        (NAME, {"model_dir": "gs://bucket/models"}, "must be a local folder"),
        ("Kang2021Stable", {}, r"(?s)Kang2021Stable .* SODEF.*a3jax.from_torch\(module, \(32, 32, 3\)\)"),
    ],
)
def test_refuses_before_any_download(drive, name, options, cause):
    with pytest.raises(InputError, match=cause):
        a3jax.load_model(name, **options)
    assert drive.asked == all_files() == []


def test_every_model_of_the_a3_paper_in_the_zoo_has_a_network():
    with (ROOT / "a3jax/paper/published.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] and row["dataset"] != "mnist"]
    assert len(rows) > 40
    assert all(zoo.find_entry(row["model"], row["dataset"], row["norm"]).network for row in rows)


def test_downloads_once_through_drives_confirmation(entry, drive):
    drive.replies = [LARGE_FILE_PAGE, GOOD]
    model = a3jax.load_model(NAME)
    assert (model.entry, model.input_shape, model.published_accuracy) == (entry, (32, 32, 3), 0.8969)
    assert drive.asked[0] == LINK
    assert "confirm=t" in drive.asked[1]
    assert all_files() == [CHECKPOINT, CONVERTED]
    assert CHECKPOINT.read_bytes() == GOOD
    assert CONVERTED.stat().st_mode == CHECKPOINT.stat().st_mode
    with safetensors.safe_open(CONVERTED, "numpy") as file:
        sha256 = hashlib.sha256(GOOD).hexdigest()
        assert file.metadata() == {"a3jax_format": "1", "network": "wrn-10-1+none", "source_sha256": sha256}
    written = CONVERTED.stat().st_ino
    a3jax.load_model(NAME)
    CHECKPOINT.unlink()
    np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), TENSORS["fc.bias"])
    assert (len(drive.asked), CONVERTED.stat().st_ino) == (2, written)


@pytest.mark.parametrize(
    ("reply", "cause"), [(QUOTA_PAGE, "quota"), (GOOD[:-100], "cut short"), (b"", "empty")], ids=lambda _: ""
)
def test_a_bad_reply_from_drive_leaves_nothing(entry, drive, reply, cause):
    drive.replies = [reply]
    with pytest.raises(InputError, match=cause) as refusal:
        a3jax.load_model(NAME)
    assert f"open {LINK} in a browser and save the file as {CHECKPOINT}" in str(refusal.value)
    assert all_files() == []


def test_a_url_can_be_tried_again_after_bad_replies(list_only, server, monkeypatch):
    list_only(sources=(server.url,))
    bad = [(200, QUOTA_PAGE, 0), (404, b"Not found", 0), (200, GOOD + GOOD, 0)]
    server.replies = [*bad, (200, GOOD, 0)]
    monkeypatch.setattr("a3jax.data.download.RETRIES", 0)
    monkeypatch.setattr("a3jax.zoo.loading.MAX_FILE_SIZE", len(GOOD))
    # gdown 5 passes over the status, and the reader then refuses the reply.
    for cause in ("quota", "404 Client Error|a text file", "more than"):
        with pytest.raises(
            InputError, match=f"(?s)({cause}).*open {server.url} .* as {re.escape(str(CHECKPOINT))}"
        ):
            a3jax.load_model(NAME)
        assert all_files() == []
    np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), TENSORS["fc.bias"])


def test_loaders_that_start_together_download_and_convert_once(entry, drive, monkeypatch):
    drive.replies, written, write = [GOOD], [], loading.write_converted
    monkeypatch.setattr(loading, "write_converted", lambda *given: written.append(write(*given)))
    with ThreadPoolExecutor(4) as pool:
        biases = [bias(model) for model in pool.map(a3jax.load_model, [NAME] * 4)]
    np.testing.assert_array_equal(biases, [TENSORS["fc.bias"]] * 4)
    assert (len(drive.asked), len(written), all_files()) == (1, 1, [CHECKPOINT, CONVERTED])


def test_passes_over_and_names_the_tensors_that_robustbench_ignores(list_only, caplog):
    list_only("Wu2020Adversarial")
    path = CHECKPOINT.with_stem("Wu2020Adversarial")
    extra = {"aux.weight": np.ones(2), "sub_block1.weight": np.ones(2)}
    put(path, torch_file(TENSORS | extra))
    np.testing.assert_array_equal(bias(a3jax.load_model("Wu2020Adversarial")), TENSORS["fc.bias"])
    assert "are passed over: aux.weight, sub_block1.weight." in caplog.text
    assert set(safetensors.numpy.load_file(path.with_suffix(".safetensors"))) == set(TENSORS)

    put(path, torch_file({name: TENSORS[name] for name in TENSORS if name != "fc.bias"} | extra))
    with pytest.raises(InputError, match=r"together\.\n  missing: fc.bias \(10,\)$"):
        a3jax.load_model("Wu2020Adversarial")


def test_which_entries_robustbench_loads_loosely():
    loose = ["Wong2020Fast", "Engstrom2019Robustness", "Salman2020Do_R18", "Liu2023Comprehensive_Swin-B"]
    strict = [NAME, "Standard_R50", "Tian2022Deeper_DeiT-S", "Singh2023Revisiting_ViT-B-ConvStem"]
    assert [zoo.find_entry(name).strict for name in loose + strict] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("keys", [(), ("model", "state_dict")])
def test_takes_the_model_and_names_its_moving_average(list_only, caplog, keys):
    list_only(keys=keys)
    put(CHECKPOINT, torch_file(TENSORS, "model", decoy_key="model_ema"))
    np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), TENSORS["fc.bias"])
    assert "'model' is used, and these are passed over: 'model_ema'." in caplog.text


def test_uses_what_robustbench_left_in_pytorchs_cache(list_only, drive):
    list_only(sources=("https://example.invalid/weights.pth",))
    put(Path("torch/hub/checkpoints/weights.pth"), GOOD)
    np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), TENSORS["fc.bias"])
    assert drive.asked == []


@pytest.mark.parametrize(
    "kind", ["an HTML page saying that the download quota", "empty", "a Git LFS pointer"]
)
def test_says_what_a_saved_file_really_is_and_keeps_it(entry, kind):
    put(CHECKPOINT, OTHER_FILES[kind])
    with pytest.raises(InputError, match=f"(?s)Unlabeled.pt: it is {kind}.*{re.escape(LINK)}"):
        a3jax.load_model(NAME)
    assert all_files() == [CHECKPOINT]


def test_loads_a_training_checkpoint_and_runs_none_of_it(list_only):
    list_only(keys=("last",))
    log = b"cos\nmkdir\n" + literal("made") + b"\x85R"
    optimiser = literal({"state": {}, "param_groups": [{"lr": 0.1}]})
    unused = {"sub_block1.layer.0.conv1.weight": np.ones(3)}
    put(CHECKPOINT, torch_file(TENSORS | unused, "last", log=log, optimizer=optimiser))
    kernel = a3jax.load_model(NAME).members[0].network.conv1.kernel[...]
    np.testing.assert_array_equal(
        kernel, np.einsum("oihw->hwio", np.float32(TENSORS["conv1.weight"])), strict=True
    )
    assert not Path("made").exists()
    assert set(safetensors.numpy.load_file(CONVERTED)) == set(TENSORS)


def test_lists_every_misfit_under_the_files_own_names(entry):
    tensors = wrn_10_1(classes=11) | {"aux.weight": np.ones(2)}
    del tensors["block2.layer.0.convShortcut.weight"]
    put(CHECKPOINT, torch_file(tensors))
    with pytest.raises(InputError) as refusal:
        a3jax.load_model(NAME)
    assert str(refusal.value).split("\n  ")[1:] == [
        "extra: aux.weight (2,)",
        "misshapen: fc.bias is (11,), not (10,)",
        "misshapen: fc.weight is (11, 64), not (10, 64)",
        "missing: block2.layer.0.convShortcut.weight (32, 16, 1, 1)",
    ]
    assert all_files() == [CHECKPOINT]


def test_a_stale_or_damaged_copy_is_made_again(entry):
    put(CHECKPOINT, GOOD)
    a3jax.load_model(NAME)
    old, newer = CONVERTED.read_bytes(), wrn_10_1(seed="newer")
    put(CHECKPOINT, torch_file(newer))
    origin = {"network": entry.network, "source_sha256": hashlib.sha256(CHECKPOINT.read_bytes()).hexdigest()}
    other_format = safetensors.numpy.save(TENSORS, origin | {"a3jax_format": "0"})
    incomplete = safetensors.numpy.save({"fc.bias": np.ones(10)}, origin | {"a3jax_format": "1"})
    for copy in (old, old[:-9], other_format, incomplete):
        put(CONVERTED, copy)
        np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), newer["fc.bias"])
        np.testing.assert_array_equal(safetensors.numpy.load_file(CONVERTED)["fc.bias"], newer["fc.bias"])


def test_a_copy_that_cant_be_written_stops_only_convert(entry, caplog, capsys):
    put(CHECKPOINT, GOOD)
    CONVERTED.mkdir()
    np.testing.assert_array_equal(bias(a3jax.load_model(NAME)), TENSORS["fc.bias"])
    assert "was not saved" in caplog.text
    assert main(["convert", f"--model={NAME}"]) == 1
    assert "was not saved" in capsys.readouterr().err
    assert all_files() == [CHECKPOINT]


def test_converts_each_member_and_shows_a_restrictive_licence(list_only, drive, caplog, capsys):
    list_only("Ding2020MMA", sources=("first", "second"))
    put(Path("zoo/cifar10/Linf/Ding2020MMA.pt_m0.pt"), GOOD)
    drive.replies = [torch_file(wrn_10_1(seed="second"))]
    assert main(["convert", "--model=Ding2020MMA", "--model_dir=zoo"]) == 0
    assert drive.asked == ["https://drive.google.com/uc?id=second"]
    assert "CC BY-NC-SA 4.0, which allows no commercial use" in caplog.text
    for seed, path in zip(("", "second"), capsys.readouterr().out.splitlines()[1:], strict=True):
        np.testing.assert_array_equal(
            safetensors.numpy.load_file(path)["fc.bias"], wrn_10_1(seed=seed)["fc.bias"]
        )


def test_a_clean_accuracy_far_from_the_published_one_is_a_finding(plain_entry, capsys):
    np.savez("data.npz", images=zoo_weights.images(20, 32), labels=np.arange(20) % 10)
    assert main(["evaluate", f"--model={NAME}", "--data=data.npz", "--eps=0", "--noprogress"]) == 0
    finding = " ".join(capsys.readouterr().out.split()).partition("89.7% is published")[2]
    assert all(suspect in finding for suspect in ("preprocessing", "labels", "weights"))


def test_lists_and_filters_the_zoo(capsys):
    assert main(["zoo", "ding20", "--threat_model=Linf"]) == 0
    (row,) = capsys.readouterr().out.splitlines()[2:-2]
    assert [cell.strip() for cell in row.strip("|").split("|")] == [
        *("Ding2020MMA", "cifar10", "Linf", "8/255", "wrn-28-4+per-image", "84.36", "41.44", "41.44"),
        "non-commercial: CC BY-NC-SA 4.0",
    ]
    assert main(["zoo", "--out=zoo.csv"]) == 0
    rows = list(csv.DictReader(Path("zoo.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), sum("no Flax network" in row["notes"] for row in rows)) == (206, 14)
    assert main(["zoo", "no such model"]) == 1


@pytest.mark.parametrize(("page", "printed"), [("zoo.md", "0.8969"), ("migrating.md", "Robust accuracy")])
def test_the_manuals_examples_run(plain_entry, monkeypatch, capsys, page, printed):
    # At eps 0 there is no search to compile.
    images, evaluate = zoo_weights.images(20, 32), a3jax.evaluate
    monkeypatch.setattr("a3jax.data.load_dataset", lambda name, n: (images, np.arange(20) % 10))
    monkeypatch.setattr(
        "a3jax.evaluate", lambda *inputs, **options: evaluate(*inputs, **options | {"eps": 0})
    )
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)
    exec(example, {})
    assert printed in capsys.readouterr().out
