"""Finds the PTX in a fatbin, which is how nvcc packs a source file's device code into a binary."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_MAGIC = 0xBA55ED50
_HEADER = struct.Struct("<I2xHQ")  # The magic number, its own size, and that of the entries.
# The kind, its own size, the code's size as stored and as packed, the architecture, and the unpacked size.
_ENTRY = struct.Struct("<H2xIQI8xI24xQ")
_PTX = 1
_ZSTD = b"\x28\xb5\x2f\xfd"


@dataclass(frozen=True)
class Code:
    is_ptx: bool
    architecture: int  # As in 80.
    stored: memoryview
    unpacked_size: int  # 0 if it is not packed.

    def text(self) -> str:
        data = bytes(self.stored)
        if self.unpacked_size:
            import cramjam

            if data.startswith(_ZSTD):
                data = bytes(cramjam.zstd.decompress(data))
            else:
                data = bytes(cramjam.lz4.decompress_block(data, output_len=self.unpacked_size))
        return data.rstrip(b"\0").decode(errors="replace")


def at_address(address: int) -> list[Code]:
    magic, header, size = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    length = header + size if magic == _MAGIC else 0
    return next(each_in(memoryview((ctypes.c_ubyte * length).from_address(address))), [])


def each_in(section: memoryview) -> Iterator[list[Code]]:
    """The code of each source file."""
    start = 0
    while start + _HEADER.size <= len(section):
        magic, header, size = _HEADER.unpack_from(section, start)
        if magic == _MAGIC:
            yield list(_entries(section[start + header : start + header + size]))
        start += -(-(header + size) // 8) * 8 if magic == _MAGIC and header else 8


def _entries(data: memoryview) -> Iterator[Code]:
    while len(data) >= _ENTRY.size:
        kind, header, size, packed, architecture, unpacked = _ENTRY.unpack_from(data)
        yield Code(kind == _PTX, architecture, data[header : header + (packed or size)], packed and unpacked)
        data = data[max(header + size, _ENTRY.size) :]


def runnable(codes: list[Code], architecture: int) -> Code | None:
    """The PTX that this GPU's driver would take, or else that of a binary made for newer GPUs alone.

    Where the binary has machine code for this GPU, newer PTX will not do: the host then picks kernels
    whose bodies that PTX may leave out.
    """
    fitting = [code for code in codes if code.architecture <= architecture]
    ptx = sorted((code for code in fitting or codes if code.is_ptx), key=lambda code: code.architecture)
    return ptx[-1 if fitting else 0] if ptx else None
