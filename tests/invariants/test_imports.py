"""The modules of segeval import each other without a cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import segeval


def list_imports(path, module_names):
    """List the modules that `path` imports anywhere, also in functions and for type checking."""
    return [
        submodule if (submodule := f"{node.module}.{alias.name}") in module_names else node.module
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("segeval.")
        for alias in node.names
    ]


def test_import_graph_is_acyclic():
    root = Path(segeval.__file__).parents[1]
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts): path
        for path in root.glob("segeval/**/*.py")
    }
    graph = {name: list_imports(path, paths) for name, path in paths.items()}
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, naming the cycle
    assert order.index("segeval.masks.mask") < order.index("segeval.cli.main")
