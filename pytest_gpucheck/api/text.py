"""A source file's bytes as text, such that edited text turns back into the same kind of bytes."""

from __future__ import annotations

import bisect
import codecs
import re
import stat
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_gpucheck.checks.launches.limits import MAX_FILE_BYTES, Unreadable

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# The second byte of a GBK character can be a backslash, which in Latin-1 would swallow the next line.
_DOUBLE_BYTE = re.compile(rb"[\x81-\xfe](?:\\|[\x81-\xfe]{3})")


@dataclass(frozen=True)
class Text:
    content: str
    encoding: str = "utf-8"
    mark: bytes = b""
    bare_returns: bool = False  # Lines end in CR alone; `content` has LF in their place.

    def encode(self, content: str) -> bytes:
        return self.mark + (content.replace("\n", "\r") if self.bare_returns else content).encode(
            self.encoding
        )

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


def decode(data: bytes) -> Text:
    mark, encoding = next(((mark, name) for mark, name in _MARKS if data.startswith(mark)), (b"", "utf-8"))
    data = data[len(mark) :]
    if encoding != "utf-8":
        candidates = [encoding]
    elif b"\0" in data:
        raise Unreadable("it is binary, or UTF-16 with no byte order mark")
    else:
        candidates = ["utf-8", "gbk", "latin-1"]
    for encoding in candidates:
        if encoding == "gbk" and not _DOUBLE_BYTE.search(data):
            continue
        try:
            content = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        bare_returns = "\n" not in content and "\r" in content
        return Text(content.replace("\r", "\n") if bare_returns else content, encoding, mark, bare_returns)
    raise Unreadable(f"it is not the {encoding.upper()} text that its byte order mark announces")


def read(path: Path) -> Text:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
            raise Unreadable("it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise Unreadable(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return decode(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None
