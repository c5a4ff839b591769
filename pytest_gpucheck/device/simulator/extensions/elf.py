"""Reads what a shared library needs, imports and defines. Every native import passes here, so it is lean."""

from __future__ import annotations

import functools
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, least significant byte first.
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_GLOBAL = 1


class Library:
    def __init__(self, path: Path) -> None:
        """Raises OSError or ValueError if the file is no shared library."""
        self.path = path
        with path.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._file[: len(_MAGIC)] != _MAGIC:
            raise ValueError(f"{path} is no 64-bit ELF file")
        try:
            table, size, count, names = struct.unpack_from("<Q10xHHH", self._file, 40)
            rows = [struct.unpack_from("<I20xQQ", self._file, table + size * row) for row in range(count)]
            self._sections = {
                self._string(rows[names][1] + name): (start, start + length) for name, start, length in rows
            }
        except (struct.error, IndexError, OverflowError) as error:
            raise ValueError(f"{path} is cut short") from error

    def _string(self, start: int) -> str:
        return self._file[start : self._file.find(b"\0", start)].decode(errors="surrogateescape")

    def section(self, name: str) -> memoryview:
        """Empty if there is none."""
        return memoryview(self._file)[slice(*self._sections.get(name, (0, 0)))]

    def _name(self, offset: int) -> str:
        return self._string(self._sections[".dynstr"][0] + offset)

    def _entries(self, *tags: int) -> list[str]:
        rows = struct.iter_unpack("<qQ", self.section(".dynamic"))
        return [self._name(value) for tag, value in rows if tag in tags]

    @functools.cached_property
    def needed(self) -> list[str]:
        return self._entries(_NEEDED)

    @functools.cached_property
    def search_path(self) -> list[str]:
        text, origin = ":".join(self._entries(_RPATH, _RUNPATH)), str(self.path.parent)
        return list(filter(None, text.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).split(":")))

    def mentions(self, text: bytes) -> bool:
        """Whether the name of any symbol or needed library holds this."""
        return self._file.find(text, *self._sections.get(".dynstr", (0, 0))) >= 0

    def _symbols(self) -> Iterator[tuple[int, int, int]]:
        return struct.iter_unpack("<IBxH16x", self.section(".dynsym"))

    @functools.cached_property
    def imports(self) -> set[str]:
        """Without the weak ones, which may stay undefined."""
        return {self._name(name) for name, info, home in self._symbols() if not home and info >> 4 == _GLOBAL}

    @functools.cached_property
    def definitions(self) -> set[str]:
        return {self._name(name) for name, _, home in self._symbols() if home}
