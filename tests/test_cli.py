"""The command line, as users type it."""

import io
import json
import re
import sys

import numpy as np
import pytest

import a3jax
from a3jax.cli.main import COMMANDS, main
from tests.data_files import WNIDS, save_flat

pytestmark = pytest.mark.usefixtures("wide_batches")

LOADER = """
from absl import flags
from tests.linear import Linear

if "eps" not in flags.FLAGS:
    flags.DEFINE_float("eps", 0.0, "A training script's own flag, with the same name as one of ours.")

def load(checkpoint=None):
    return Linear.make(int(open(checkpoint).read()) if checkpoint else 0).model
"""
MINE = ["--model=my_nets:load", "--data=test.npz", "--eps=6/255", "--attack=mt-pgd"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, linear):
    """Runs a command in a folder that holds a user's model and data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(LOADER)
    np.savez("test.npz", images=linear.images, labels=linear.labels)

    def run(*arguments):
        status = main(arguments)
        return status, *capsys.readouterr()

    return run


def test_evaluate_then_verify(cli, linear, tmp_path):
    status, out, err = cli("evaluate", *MINE, "--n=50", "--out=run")
    report = a3jax.load_report("run")
    assert status == 0
    assert report.eps == 6 / 255
    np.testing.assert_array_equal(report.robust, linear.exact("Linf", 6 / 255)[:50])
    assert f"{report.robust_count}/50" in out
    assert "mt-pgd 1/5, robust" in err
    assert "\r" not in err

    status, _, err = cli("verify", "run")
    assert status == 1
    assert "add --model=my_nets:load" in err
    status, out, _ = cli("verify", "run", "--model=my_nets:load", "--data=test.npz")
    assert (status, out[:8]) == (0, "Verified")

    (tmp_path / "other").write_text("1")
    status, _, err = cli("verify", "run", "--model=my_nets:load", "--checkpoint=other")
    assert status == 1
    assert "Verification failed" in err

    # A report can't make `verify` run code.
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    summary = json.loads((tmp_path / "run/report.json").read_text())
    (tmp_path / "run/report.json").write_text(json.dumps(summary | {"source": {"model": "planted:load"}}))
    status, _, err = cli("verify", "run")
    assert status == 1
    assert "add --model=planted:load" in err
    assert not (tmp_path / "ran").exists()


def test_demo_then_verify_from_another_folder(cli, tmp_path, monkeypatch):
    status, out, err = cli("demo", "--attack=pgd", "--n=32", "--out=run", "--noprogress")
    assert (status, err) == (0, "")
    assert "eps=0.1" in out
    assert "/32" in out
    assert "the 500 images" in cli("demo", "--n=501")[2]
    monkeypatch.chdir(tmp_path / "run")
    assert cli("verify", ".")[0] == 0


def test_a_real_checkpoint_keeps_exactly_its_certified_images(cli, reference_dir):
    truth = json.loads((reference_dir / "truth/mnist_wk17a_first500.json").read_text())
    (checkpoint,) = reference_dir.glob("models/mnist_wk17a.pt*")
    files = [f"--checkpoint={checkpoint}", f"--data={reference_dir}/data/mnist_test.npz"]
    assert cli("evaluate", "--model=mnist_wk17a", *files, "--eps=0.1", "--n=500", "--out=run")[0] == 0
    report = a3jax.load_report("run")
    assert np.flatnonzero(report.robust).tolist() == truth["certified_robust"]
    assert report.robust_count < report.clean_count
    assert report.findings == []
    assert cli("verify", "run")[0] == 0


def test_check(cli):
    status, out, _ = cli("check", *MINE)
    assert status == 0
    assert "No findings" in out
    assert "Estimated time for mt-pgd on all 60" in out


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flag_files(cli, tmp_path, encoding, newline):
    lines = [*MINE[:2], "# a comment", "", "  --eps=1/255 ", "--attack=mt-pgd", "--n=8", "--out=résumé 1"]
    (tmp_path / "run.flags").write_text("\n".join(lines), encoding=encoding, newline=newline)
    assert cli("evaluate", "--flagfile=run.flags", "--eps=2/255")[0] == 0
    assert a3jax.load_report("résumé 1").eps == 2 / 255


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evalute"], "not a command"),
        (["evaluate", *MINE, "--epss=1"], "Did you mean: eps"),
        (["evaluate", *MINE, "--epsilon=0.1"], "Write it as --eps."),
        (["evaluate", *MINE, "--noprogress=1"], "does not take an argument"),
        (["evaluate", *MINE, "--eps=1e9999999/255"], "not a number"),
        (["evaluate", *MINE, "--eps=1e-9999999/1e-9999999999999999999999"], "not a number"),
        (["evaluate", *MINE, "--" + "x" * 2000], "too long"),
        (["evaluate", *MINE, "--n=" + "7" * 100_000], "too long"),
        (["evaluate", *MINE, "--model=net.onnx"], "is an ONNX model"),
        (["evaluate", *MINE, "--model=net.msgpack"], "docs/recipes.md"),
        (["evaluate", *MINE, "--model=my_nets.py"], "as in --model=my_nets.py:load"),
        (["evaluate", *MINE, "--model=missing.py:load"], "missing.py, which does not exist"),
        (["evaluate", *MINE, "--eps=8"], "8/255"),
        (["evaluate", *MINE, "--eps=0,3"], "Write 0.3 for one radius"),
        (["evaluate", *MINE, "--eps=1/0"], "not a number"),
        (["evaluate", *MINE[:2]], "No eps"),
        (["evaluate", *MINE[1:]], "--model is missing"),
        (["evaluate", *MINE, "--n=61"], "the 60 images"),
        (["evaluate", *MINE, "--n=ten"], "--n=ten"),
        (["evaluate", *MINE, "--data=missing.npz"], "does not exist"),
        (["evaluate", *MINE, "--data=my_nets.py"], "not an .npz"),
        (["evaluate", *MINE, "--model=my_nets:missing"], "AttributeError"),
        (["evaluate", *MINE, "--model=trades_small"], "Did you mean 'trades_small_cnn'"),
        (["evaluate", *MINE, "--model=trades_small_cnn"], "--checkpoint"),
        (["evaluate", *MINE, "--model=trades_small_cnn", "--checkpoint=test.npz"], "a NumPy .npz"),
        (["evaluate", *MINE, "extra"], "'extra' is not a flag"),
        (["evaluate", "--flagfile=absent"], "absent can't be read"),
        (["verify"], "DIR is missing"),
        (["verify", "."], "no report.json"),
    ],
)
def test_a_refusal_is_one_message(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out) == (1, "")
    assert err.startswith("a3jax: ")
    assert message in err
    assert len(err) < 2000


def test_a_report_that_is_nested_without_end(cli, tmp_path):
    (tmp_path / "report.json").write_text("[" * 100_000)
    status, _, err = cli("verify", ".")
    assert (status, len(err) < 300, "is damaged" in err) == (1, True, True)


def test_the_report_says_how_the_images_of_a_sorted_file_were_chosen(cli, linear):
    order = np.argsort(linear.labels)
    np.savez("sorted.npz", images=linear.images[order], labels=linear.labels[order])
    assert cli("evaluate", *MINE, "--data=sorted.npz", "--n=50", "--eps=0", "--out=run")[0] == 0
    assert "these 50 are the first of each class, in proportion" in a3jax.load_report("run").notes[0]
    assert cli("verify", "run", MINE[0], "--data=sorted.npz")[0] == 0


def test_wordnet_folders_for_a_model_of_few_classes(cli, tmp_path):
    for wnid in WNIDS:
        save_flat(tmp_path / "photos" / wnid / "a.png", 9)
    status, _, err = cli("evaluate", *MINE, "--data=photos")
    assert (status, "--classes" in err, "docs/data.md" in err) == (1, True, True)


def test_help(cli):
    listing = cli("--help")[1]
    for name, command in COMMANDS.items():
        assert re.search(f"{name} +[A-Z]", listing)
        assert all(f"--{flag} " in cli(name, "--help")[1] for flag in command.flags)
    assert "8/255" in cli("evaluate", "--help")[1]


def test_a_terminal_gets_a_bar(linear, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("a3jax.evaluation.running.progress._BAR_INTERVAL", 0)
    linear.evaluate(attack="pgd", progress=True)
    lines = sys.stderr.getvalue().split("\r")
    assert any(re.search(r"%\|.*pgd 4/4.*robust.*left", line) for line in lines)
