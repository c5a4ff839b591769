"""What the detector remembers of one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from pytest_gpucheck.device.events import Row

# One stream's last access to each view, oldest first, by (kind, layout, start).
History = dict[Row, Row]


class Extents:
    """The range of bytes that each stream has used. With many streams, it spares a look at each history."""

    def __init__(self) -> None:
        self._starts, self._ends = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, stream: int, start: int, end: int) -> None:
        if stream >= len(self._starts):
            self._starts = np.append(self._starts, np.full(stream + 1, np.iinfo(np.int64).max))
            self._ends = np.append(self._ends, np.zeros(stream + 1, np.int64))
        if start < self._starts.item(stream):
            self._starts[stream] = start
        if end > self._ends.item(stream):
            self._ends[stream] = end

    def streams_in(self, start: int, end: int) -> list[int]:
        streams: list[int] = ((self._starts < end) & (self._ends > start)).nonzero()[0].tolist()
        return streams


class Block:
    __slots__ = ("born", "extents", "forgotten", "reads", "writes")

    def __init__(self, born: tuple[Row, Row] | None = None) -> None:
        self.born = born  # The owner's last use of a block that this one may be, and that block's free.
        self.reads: dict[int, History] = {}
        self.writes: dict[int, History] = {}
        self.extents: tuple[Extents, Extents] | None = None  # Of reads and of writes, once it is crowded.
        # By (stream, writes): the last tick, first byte and end of what was dropped from a full history.
        self.forgotten: dict[tuple[int, bool], tuple[int, int, int]] | None = None

    def rows(self) -> Iterator[Row]:
        yield from self.born[:1] if self.born else ()
        for history in (*self.reads.values(), *self.writes.values()):
            yield from history.values()

    def drop(self, is_needless: Callable[[Row], bool]) -> None:
        for histories in (self.reads, self.writes):
            for stream, history in list(histories.items()):
                histories[stream] = {view: row for view, row in history.items() if not is_needless(row)}
                if not histories[stream]:
                    del histories[stream]
