"""A source file's bytes as text, such that edited text turns back into the same kind of bytes."""

from __future__ import annotations

import bisect
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_gpucheck.api.files import BadFile

MAX_BYTES = 8 << 20
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "gb18030", "latin_1"]


@dataclass(frozen=True)
class Text:
    original: str
    encoding: str = "utf_8"
    is_reversible: bool = True  # Encoding it gives the file's bytes again.

    @cached_property
    def content(self) -> str:
        """With LF for each lone CR, so the offsets are those of `original`."""
        return re.sub(r"\r(?!\n)", "\n", self.original)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.content))]

    def line_number(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def line_span(self, offset: int) -> tuple[int, int]:
        """Without the line end."""
        number, starts = self.line_number(offset), self._line_starts
        start, end = starts[number - 1], starts[number] - 1 if number < len(starts) else len(self.content)
        return start, end - self.content.endswith("\r", start, end)


def read(path: Path) -> Text:
    """The message of a `BadFile` completes "... was skipped: "."""
    from charset_normalizer import from_bytes

    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadFile(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        if not path.is_file():  # Reading a pipe would never end.
            raise BadFile("it is not a regular file")
        data = path.read_bytes()
    except OSError as error:
        raise BadFile(f"it cannot be read ({error.strerror})") from None
    # Without the list it guesses code pages badly, and without the threshold it refuses short files.
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if found is None or "\0" in (text := str(found)):
        raise BadFile("it is binary, truncated UTF-16, or UTF-16 with no byte order mark")
    encoding = "utf_8_sig" if found.bom and found.encoding == "utf_8" else found.encoding
    return Text(text, encoding, text.encode(encoding) == data)
