import ast
from graphlib import TopologicalSorter

import pytest
from builders import ROOT, SOURCE_PATHS

ALLOWED_IMPORTS = {
    "mechanisms": set(),
    "agents": {"mechanisms"},
    "scenarios": {"mechanisms", "agents"},
    "simulation": {"mechanisms", "agents", "scenarios"},
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_a_package_imports_only_those_below_it(package):
    names = [name for path in (ROOT / package).rglob("*.py") for name in iter_imports(path)]
    imported_packages = {
        [*name.split("."), "app"][1] for name in names if name.split(".")[0] == "fairveil"
    }
    assert imported_packages - ALLOWED_IMPORTS[package] == {package}


def test_no_modules_import_each_other():
    graph = {
        module: {
            candidate
            for name in iter_imports(path)
            for candidate in (name, name.rpartition(".")[0])
        }
        & SOURCE_PATHS.keys()
        for module, path in SOURCE_PATHS.items()
    }
    assert "fairveil.agents.state" in graph["fairveil.agents.scheduler"]
    TopologicalSorter(graph).prepare()


def test_each_module_and_public_class_says_what_it_is():
    for path in SOURCE_PATHS.values():
        tree = ast.parse(path.read_text("utf-8"))
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        for node in (tree, *classes):
            assert (ast.get_docstring(node) or "").partition("\n")[0].endswith("."), (path, node)
