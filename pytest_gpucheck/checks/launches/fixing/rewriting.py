"""Writes fixed text to its file, or shows it as a patch."""

from __future__ import annotations

import difflib
import os
import re

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.checks.launches.reading.source import SourceFile


def write(file: SourceFile, content: str) -> None:
    """Raises OSError, and then the file is as it was."""
    if not os.access(file.path, os.W_OK) or not file.path.stat().st_mode & 0o222:  # Replacing it would work.
        raise PermissionError("it is read-only")
    if file.path.read_bytes() != file.text.original.encode(file.text.encoding):
        raise OSError("it has changed since it was read")
    write_atomically(file.path, content.encode(file.text.encoding))


def diff(file: SourceFile, content: str, name: str) -> bytes:
    """In the file's own bytes, for `git apply`. Text that no tool patches is shown as UTF-8."""
    is_shown = file.text.encoding in ("utf_16", "utf_32")
    old, new = (
        re.findall(rb"[^\n]*\n|[^\n]+", text.encode("utf_8" if is_shown else file.text.encoding))
        for text in (file.text.original, content)
    )
    label = name + "\t" * (" " in name)
    lines = difflib.diff_bytes(
        difflib.unified_diff, old, new, os.fsencode(f"a/{label}"), os.fsencode(f"b/{label}")
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )
