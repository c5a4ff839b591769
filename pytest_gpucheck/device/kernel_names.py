"""C++ names as the user wrote them."""

from __future__ import annotations

import functools
import re

from pytest_gpucheck.instrument.versions import import_torch

_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")


@functools.lru_cache(maxsize=4096)
def qualified_name(symbol: str) -> str:
    """With its namespaces, and with no template arguments, parameters or return type."""
    if not symbol.startswith("_Z"):
        return symbol
    name, removed = str(import_torch()._C._demangle(symbol)), 1
    while removed:
        name, removed = _INNERMOST_BRACKETS.subn("", name)
    return name.removesuffix(" const").rpartition(" ")[2].lstrip(":")


def short_name(symbol: str) -> str:
    return qualified_name(symbol).rpartition("::")[2]
