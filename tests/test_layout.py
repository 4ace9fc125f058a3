"""How the modules depend on each other, and which of them an install holds."""

import ast
import graphlib
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPTS = {path.stem: path for path in ROOT.glob("*.py") if not path.name.startswith(("test_", "conftest"))}
MODULES = SCRIPTS | {f"reproduce.{path.stem}": path for path in ROOT.glob("reproduce/*.py")}


def imports(module):
    """Those of our modules that this one imports anywhere, inside a function too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import, which this test cannot follow"
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names & MODULES.keys()


def test_there_is_no_import_cycle_and_nothing_imports_the_plot_command():
    graph = {module: imports(module) for module in MODULES}
    assert "reproduce.report" in graph["reproduce.jobs"]  # an import inside a function
    graphlib.TopologicalSorter(graph).prepare()  # raises a CycleError that names the cycle
    assert [module for module in graph if "plot" in graph[module]] == []


def test_an_install_holds_every_module_but_the_benchmark():
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert set(installed["py-modules"]) == SCRIPTS.keys() - {"bench"}
    assert installed["packages"] == ["reproduce", "tag_pool"]
