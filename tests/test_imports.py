"""The layers of the package."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import a3jax

ROOT = Path(a3jax.__file__).parent


def file_of(module):
    path = ROOT.joinpath(*module.split(".")[1:])
    return next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)


def imported_by(path):
    """The package's files that this one imports, anywhere but under TYPE_CHECKING."""
    found = set()
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("a3jax"):
                found |= {file_of(f"{node.module}.{a.name}") or file_of(node.module) for a in node.names}
            elif isinstance(node, ast.Import):
                found |= {file_of(alias.name) for alias in node.names if alias.name.startswith("a3jax")}
    return found


@pytest.fixture(scope="module")
def imports():
    return {path: imported_by(path) for path in ROOT.rglob("*.py")}


def between_folders(imports, depth):
    """The imports among the folders at this depth, where `evaluation/inputs` has depth 2."""
    graph = {}
    for path, imported in imports.items():
        own, *others = (each.relative_to(ROOT).parts[:depth] for each in (path, *imported))
        graph.setdefault(own, set()).update(set(others) - {own})
    return graph


def test_no_circle_of_imports_among_modules_or_folders(imports):
    folders = between_folders(imports, 1)
    evaluation = {part: uses for part, uses in between_folders(imports, 2).items() if part[0] == "evaluation"}
    assert ("core",) in folders["engine",] and ("evaluation", "inputs") in evaluation["evaluation", "running"]
    for graph in (imports, folders, evaluation):
        graphlib.TopologicalSorter(graph).prepare()


def test_each_layer_imports_only_from_those_that_the_guide_lists_before_it(imports):
    guide = (Path(__file__).parents[1] / "docs/development.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \|", guide.partition("## Layers")[2], re.M)
    level = {name: place for place, row in enumerate(rows) for name in re.findall(r"`([\w.]+)/?`", row)}
    level |= {"version.py": 0, "__init__.py": level["cli"], "__main__.py": level["cli"]}
    upwards = [
        (own, other)
        for (own,), others in between_folders(imports, 1).items()
        for (other,) in others
        if level[other] > level[own]
    ]
    assert upwards == []
