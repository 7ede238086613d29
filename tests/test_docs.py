"""The manual's examples run, and its links and tables match the code."""

import dataclasses
import importlib.util
import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax import demo
from a3jax.cli import main, process

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("docs/api/*.md")), *sorted(ROOT.glob("third_party/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def commands(page):
    """The arguments of each `a3jax` command in the page's shell examples."""
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    text = re.sub(r"--command='(.*)'", r"\n\1", text)
    return [shlex.split(line, comments=True) for line in re.findall(r"(?<!\S)a3jax ([^&\n]*)", text)]


@pytest.fixture
def few_digits(tmp_path, monkeypatch):
    """All the examples get the same few digits, so that they share their compiled programs."""
    images, labels = demo.load_digits()
    monkeypatch.setattr(demo, "load_digits", lambda: (images[:8], labels[:8]))
    monkeypatch.chdir(tmp_path)


def run(*examples):
    exec("\n".join(examples), names := {})
    return names


@pytest.mark.usefixtures("few_digits")
class TestExamples:
    def test_readme_jax(self, capsys):
        run(blocks(ROOT / "README.md", "python")[0])
        assert "Robust accuracy" in capsys.readouterr().out

    def test_readme_torch(self, capsys):
        pytest.importorskip("torch")
        _, example = blocks(ROOT / "README.md", "python")
        run(example)
        assert "Robust accuracy" in capsys.readouterr().out

    def test_index(self, capsys):
        run(*blocks(ROOT / "docs/index.md", "python"))
        assert "Verified" in capsys.readouterr().out

    def test_usage(self, capsys):
        names = run(*blocks(ROOT / "docs/usage.md", "python"))
        assert len(names["report"].curve) == 3 and 0 < names["found"].median < 1
        assert "a mask that lets 50%" in capsys.readouterr().out

    def test_goals(self, capsys):
        examples = "\n".join(blocks(ROOT / "docs/goals.md", "python"))
        run(examples.replace('budget="quick"', 'attack="fgsm"'))  # which is far less to compile
        printed = capsys.readouterr().out
        assert "with class 10 as rejection" in printed and "meet the goal" in printed

    def test_attacks(self, capsys):
        run(*blocks(ROOT / "docs/attacks.md", "python"))
        assert "Robust accuracy" in capsys.readouterr().out

    def test_training(self):
        names = run(*blocks(ROOT / "docs/training.md", "python"))
        assert all(np.isfinite(each).all() and np.any(each) for each in names["gradients"].values())
        assert np.abs(names["result"].points - names["x"]).max() == pytest.approx(0.1, abs=1e-6)

    def test_models(self):
        torch = pytest.importorskip("torch")
        from experiments import torch_networks

        torch.save(torch_networks.build("trades_small_cnn").state_dict(), "model_mnist_smallcnn.pt")
        model = run(*blocks(ROOT / "docs/models.md", "python"))["model"]
        assert model(np.zeros((1, 28, 28, 1), np.float32)).shape == (1, 10)


def test_every_page_with_examples_is_run():
    """Examples that need other fixtures are read from their page by the tests of their own subject."""
    others = [read(path) for path in ROOT.glob("tests/*.py") if path.name != "test_docs.py"]
    readers = "".join(source for source in others if "```" in source)
    for page in MANUAL[1:]:
        if blocks(page, "python") and not hasattr(TestExamples, f"test_{page.stem}"):
            assert re.search(rf'"(docs/)?{page.name}"', readers), page.name


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_commands_are_understood(page, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(process, "join_pod", lambda values: None)
    for name, command in main.COMMANDS.items():
        monkeypatch.setitem(main.COMMANDS, name, command._replace(run=lambda *arguments: None))
    for arguments in commands(page):
        assert main.main(arguments) == 0, capsys.readouterr().err
    for module in re.findall(r"python -m\s+(experiments[a-z0-9_.]*[a-z0-9])\b(?!\.)", read(page)):
        assert importlib.util.find_spec(module), module


def test_the_sweeps_flag_file_is_understood(monkeypatch, tmp_path):
    (flags,) = blocks(ROOT / "docs/sweeps.md", "text")
    (tmp_path / "flags").write_text(flags, encoding="utf-8")
    monkeypatch.setitem(main.COMMANDS, "sweep", main.COMMANDS["sweep"]._replace(run=lambda values: None))
    assert main.main(["sweep", f"--flagfile={tmp_path / 'flags'}"]) == 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.parent.name != "api":  # MkDocs makes those anchors, and checks them
            headings = re.findall(r"^#+ (.*)", read(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], path


def test_every_attack_and_finding_is_documented():
    source = "".join(map(read, ROOT.glob("a3jax/evaluation/**/*.py")))
    names = {
        "attacks.md": list(a3jax.attacks.ATTACKS),
        "checks.md": re.findall(r'Finding\(\s*"([a-z-]+)"', source),
    }
    for page, expected in names.items():
        assert len(expected) > 10
        assert [name for name in expected if f"`{name}`" not in read(ROOT / "docs" / page)] == []


def test_every_report_field_is_documented():
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(a3jax.Report), re.M)
    assert sorted(documented) == sorted(field.name for field in dataclasses.fields(a3jax.Report))


def test_every_public_name_is_in_the_api_reference():
    page = read(ROOT / "docs/api/a3jax.md")
    names = [name for name in a3jax.__all__ if callable(getattr(a3jax, name))]
    assert [name for name in names if not re.search(rf"a3jax\.{name}\b", page)] == []


def test_the_files_that_the_developers_guide_names_exist():
    names = re.findall(r"`([\w/]+/[\w.]*)`", read(ROOT / "docs/development.md").partition("## Layers")[2])
    folders = [ROOT, ROOT / "a3jax", ROOT / "a3jax/evaluation", ROOT / "a3jax/transforms"]
    assert len(names) > 30
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []
