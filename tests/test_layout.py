"""What import-linter cannot hold of the architecture."""

import ast
import graphlib
import re
from pathlib import Path

import grimp

import pytest_gpucheck
from pytest_gpucheck.engine import registry

PACKAGE = Path(pytest_gpucheck.__file__).parent
SERVE_ONE_CHECK = ("checks/", "commands/scan/", "commands/watch.py", "__init__.py")


def test_only_entry_points_lie_at_the_root():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "cli", "plugin"}


def test_no_import_goes_round_in_a_circle():
    """Imports inside functions and imports for types count too."""
    graph = grimp.build_graph("pytest_gpucheck", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100  # It raises at a circle.


def test_host_names_no_check():
    """Some names are ordinary words, so this looks for one alone, in a list of checks, or before "check"."""
    name = f"(?:{'|'.join(check.name for check in registry.check_classes())})"
    naming = re.compile(rf"^{name}$|(?:^|[\s'=,])[+-]{name}\b|checks[=.]{name}\b|\b{name} check\b")
    found = [
        f"{relative}:{node.lineno}: {node.value}"
        for path in PACKAGE.rglob("*.py")
        if not (relative := path.relative_to(PACKAGE).as_posix()).startswith(SERVE_ONE_CHECK)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and naming.search(node.value)
        if not (relative.startswith("device/") and node.value == "memory")  # The GPU's own.
    ]
    assert found == []
