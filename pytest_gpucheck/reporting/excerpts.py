"""The lines around a place in the user's code."""

from __future__ import annotations

import linecache
import textwrap
from pathlib import Path

from pytest_gpucheck.api.findings import Location

_LINES_ON_EACH_SIDE = 3
_LONGEST_LINE = 300


def excerpt(location: Location, root: Path) -> list[tuple[int, str]]:
    """Nothing unless the file still has that line, and is the project's or an installed package's."""
    try:
        path = (root / location.path).resolve()
        is_code = path.is_relative_to(root.resolve()) or not {"site-packages", "dist-packages"}.isdisjoint(
            path.parts
        )
        lines = linecache.getlines(str(path)) if is_code and location.source and path.is_file() else []
    except (OSError, ValueError):  # A merged report can name anything.
        return []
    if not 0 < location.line <= len(lines) or lines[location.line - 1].strip() != location.source:
        return []
    first = max(location.line - _LINES_ON_EACH_SIDE, 1)
    text = textwrap.dedent("".join(lines[first - 1 : location.line + _LINES_ON_EACH_SIDE])).rstrip()
    return [(number, line[:_LONGEST_LINE]) for number, line in enumerate(text.split("\n"), first)]
