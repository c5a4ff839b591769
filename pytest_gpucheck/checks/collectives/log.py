"""The file in which the ranks that meet at one store note what they do.

Each record is a line of JSON, appended at once with one write. So a crash loses nothing, and whatever
part of the file a reader has is a state that the job was in. Writers hold a shared lock on the file.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PREFIX = "collectives-"
_CHUNK = 1 << 16


def path_of(folder: Path, meeting_place: str, size: int) -> Path:
    return folder / f"{PREFIX}{size}-{hashlib.sha256(os.fsencode(meeting_place)).hexdigest()[:24]}"


def _lock_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Writer:
    def __init__(self, path: Path) -> None:
        self._pid = os.getpid()
        while True:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            if _lock_alone(self._descriptor):
                self.write("alone")
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)
            if os.fstat(self._descriptor).st_nlink:  # Or a reader has just removed it.
                return
            self.close()

    def write(self, kind: str, *values: Any) -> None:
        self._append(json.dumps([kind, self._pid, *values], separators=(",", ":")).encode() + b"\n")

    def write_call(self, definition: int, number: int, batch: int) -> None:
        """As `write`, in a third of the time."""
        self._append(b'["call",%d,%d,%d,%d]\n' % (self._pid, definition, number, batch))

    def close(self) -> None:
        os.close(self._descriptor)

    def _append(self, line: bytes) -> None:
        if os.write(self._descriptor, line) < len(line):
            raise OSError("the disk that holds the ranks' log is full")


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def records(self) -> Iterator[list[Any]]:
        """Those that have come since the last call."""
        with self._path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)  # Ranks may go on writing for as long as we read.
            file.seek(self._offset)
            while self._offset < end and (lines := file.readlines(_CHUNK)):
                if not lines[-1].endswith(b"\n"):
                    lines.pop()
                    end = 0
                self._offset += sum(map(len, lines))
                yield from json.loads(b"[%s]" % b",".join(lines))

    @contextlib.contextmanager
    def removing_if_unused(self) -> Iterator[bool]:
        """Whether no rank has the file open. If so, none gets it, and it is gone after the block."""
        with self._path.open("rb") as file:
            is_unused = _lock_alone(file.fileno())
            try:
                yield is_unused
            finally:
                if is_unused:
                    self._path.unlink()
