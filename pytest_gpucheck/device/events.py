"""What the tap sees, as plain data. Its C++ is generated from this. Imports neither torch nor pytest."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, NamedTuple

from pytest_gpucheck.instrument.headers import c_enum, c_struct

# The kinds of event. Plain numbers, since they are compared in long loops.
# An access is `kind <= WRITE_SOME`, and it writes if also `kind >= WRITE`.
NOTHING: Final = -1
READ: Final = 0
READ_SOME: Final = 1  # An unknown part of the tensor, as in index_select on a real GPU.
UNSEEN_READ: Final = 2  # Like UNSEEN, for code that can only read.
WRITE: Final = 3  # The old values are not known to matter, as in fill_, copy_, `out=` and a result.
UPDATE: Final = 4  # It reads the old values, and writes new ones, as in add_.
ATOMIC: Final = 5  # An update by a kernel's atomic instruction. Two of these do not race.
UNSEEN: Final = 6  # Code that we cannot see got the address. It may read, write or do nothing.
WRITE_SOME: Final = 7
ALLOCATE: Final = 8  # `stream` owns the block, here and in FREE.
FREE: Final = 9
KEEP_FOR: Final = 10  # Just before a FREE, once for each stream given to record_stream.
RECORD: Final = 11
WAIT: Final = 12
SYNC_EVENT: Final = 13
SYNC_STREAM: Final = 14
SYNC_DEVICE: Final = 15
FORGET_EVENT: Final = 16
WITHDRAW: Final = 17  # The stream's UNSEEN accesses to the block since the tick `start` have been declared.
BLIND_SPOT: Final = 18  # The name of `op` tells of something that can hide a race between streams.
# Comes before a write to a constant argument of the custom operator `op`, which the site `origin` called.
UNDECLARED: Final = 19
KINDS: Final = {name: value for name, value in globals().items() if name.isupper()}  # All of the above.

HOST: Final = 0  # In the place of a stream.
ENGINE_THREAD: Final = -1
EXPLAINING: Final = 1  # In the place of a site: pytest is printing a value for a failure's report.
MAX_RUNS: Final = 1 << 21  # An indexed access that is more scattered is one to an unknown part.


class Hint(enum.IntEnum):
    """What Python tells the tap about the call to torch.distributed that this thread is making."""

    NO_HINT = 0
    ONLY_READS = 1
    HOST_WAITS = 2
    FROM_PYTHON = 3  # So we will see who waits for its work.


class Event(NamedTuple):
    kind: int
    layout: int = 0
    start: int = 0  # The first byte's offset in the block; in ALLOCATE and FREE, the block's address.
    stream: int = HOST
    site: int = 0
    subject: int = 0  # The block, CUDA event or device.
    tick: int = 0  # The position in the program. All accesses of one operator share it.
    op: int = 0
    # A bit per argument that is this tensor; none for a result. In ALLOCATE and FREE, the MemPool or 0.
    arguments: int = 0
    origin: int = 0  # The site that allocated the block.
    thread: int = 0


# An Event as a bare tuple, which costs a third to make.
Row = tuple[int, ...]
ROW: Final = struct.Struct("iiqiiqqiiii")
KIND, LAYOUT, START, STREAM, _, SUBJECT, TICK = range(7)


def in_cpp() -> str:
    """What C++ needs to read or write rows."""
    special = {"HOST": HOST, "ENGINE_THREAD": ENGINE_THREAD, "EXPLAINING": EXPLAINING, "MAX_RUNS": MAX_RUNS}
    return "\n".join(
        [c_enum("Kind", KINDS), c_enum("Special", special), c_struct("Row", Event._fields, ROW.format)]
    )


def packed(rows: Iterable[Row]) -> bytes:
    return b"".join([ROW.pack(*row) for row in rows])


@dataclass(frozen=True, slots=True)
class Part:
    """Some of a tensor's bytes, such as those that indices select. The access starts at the first of them."""

    runs: bytes  # Pairs of int64, in any order: the start and the end of each stretch.
    steps: tuple[tuple[int, int], ...] = ()  # (count, byte stride) by which the runs repeat.


@dataclass(frozen=True, slots=True)
class Layout:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    item_size: int
    dtype: str = ""
    device: int = 0  # -1 for pinned memory.
    part: Part | None = None

    def in_words(self, is_simulated: bool) -> str:
        """A kernel that was given a bare address shows no dtype or shape."""
        what = f"{self.dtype}{list(self.sizes)}" if self.dtype or self.sizes else "memory"
        place = f"on cuda:{self.device}" if self.device >= 0 else "in pinned memory"
        return f"{what} {place}" + " (simulated)" * is_simulated


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    arguments: tuple[str, ...]

    def arguments_of(self, access: Event) -> list[str]:
        return [name for bit, name in enumerate(self.arguments) if access.arguments >> bit & 1]


@dataclass(frozen=True, slots=True)
class Stream:
    device: int
    handle: int  # 0 for a default stream.
    site: int  # Where it was last created; torch hands the same 32 streams out in turn.
    created: int  # The tick of that; 0 for a stream that torch made for itself.
