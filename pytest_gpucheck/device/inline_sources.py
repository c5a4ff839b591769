"""Traces a line of the file that `load_inline` writes back to the Python string that it came from."""

from __future__ import annotations

import difflib
import functools
import linecache
import traceback
from collections.abc import Iterable
from pathlib import Path

from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.device.kernel_events import SourceLine

_callers: dict[str, tuple[str, ...]] = {}


def remember(generated: Iterable[str]) -> None:
    """Called inside `load_inline`, once it has written these files."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
    for path in generated:
        _callers[str(Path(path).resolve())] = tuple(dict.fromkeys(f for f in files if origin_of(f) == "user"))
        linecache.checkcache(path)
    _written_at.cache_clear()


@functools.cache
def _written_at(path: str) -> dict[int, SourceLine]:
    def stripped(file: str) -> list[str]:
        return [line.strip() for line in linecache.getlines(file)]

    found: dict[int, SourceLine] = {}
    for caller in reversed(_callers.get(str(Path(path).resolve()), ())):
        matcher = difflib.SequenceMatcher(None, stripped(path), stripped(caller), autojunk=False)
        for ours, theirs, length in matcher.get_matching_blocks():
            found |= {ours + step: SourceLine(caller, theirs + step) for step in range(1, length + 1)}
    return found


def as_written(line: SourceLine) -> SourceLine:
    """The line itself, unless it stands word for word in the Python file that built it."""
    return _written_at(line.path).get(line.line, line)
