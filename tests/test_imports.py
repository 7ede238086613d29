"""The layers of the package."""

import ast
import graphlib
from pathlib import Path

import a3jax


def test_no_circle_of_imports_among_modules_or_folders():
    root, modules, folders = Path(a3jax.__file__).parent, {}, {}

    def file_of(name):
        path = root.joinpath(*name.split(".")[1:])
        return next((p for p in (path.with_suffix(".py"), path / "__init__.py") if p.is_file()), None)

    def folder_of(path):
        parts = path.relative_to(root).with_suffix("").parts
        return parts[: 2 if parts[0] == "evaluation" else 1]

    for path in root.rglob("*.py"):
        names = []
        statements = ast.parse(path.read_bytes()).body
        run = [
            s for s in statements if not (isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING")
        ]
        for node in (node for statement in run for node in ast.walk(statement)):
            if isinstance(node, ast.ImportFrom):
                names += [(f"{node.module}.{alias.name}", node.module) for alias in node.names]
            elif isinstance(node, ast.Import):
                names += [(alias.name, alias.name) for alias in node.names]
        found = {
            file_of(name) or file_of(module) for name, module in names if module.split(".")[0] == "a3jax"
        }
        modules[path] = found - {None}
        folders.setdefault(folder_of(path), set()).update(
            {*map(folder_of, modules[path])} - {folder_of(path)}
        )
    assert ("core",) in folders["evaluation", "inputs"]
    for graph in (modules, folders):
        graphlib.TopologicalSorter(graph).prepare()
