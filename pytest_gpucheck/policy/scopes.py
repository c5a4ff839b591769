"""Names the classes and functions around a line of Python. A frame knows only its function's own name."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from dataclasses import replace
from pathlib import Path

from pytest_gpucheck.api.findings import Finding


@functools.lru_cache(maxsize=256)
def _by_line(path: Path) -> dict[int, str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has had them once, on import.
            tree = ast.parse("".join(linecache.getlines(str(path))))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    names: dict[int, str] = {}
    for node in ast.walk(tree):  # Outer ones come first.
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            name = f"{names[node.lineno]}.{node.name}" if node.lineno in names else node.name
            names.update(dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), name))
    return names


def with_scopes(finding: Finding, root: Path) -> Finding:
    """A check that reads another language names them itself."""
    scopes = tuple(
        _by_line(root / line.path).get(line.line, "") if line.source and line.path.endswith(".py") else ""
        for line in filter(None, (finding.location, finding.related))
    )
    return replace(finding, scopes=scopes) if any(scopes) else finding
