"""A CUDA graph as observers know it, and the rows that its capture takes. Imports no torch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from pytest_gpucheck.device.events import KIND, RECORD, STREAM, SUBJECT, WAIT, Row


@dataclass(eq=False)
class Pool:
    """The memory that captures allocate from. No other tensor gets it while one of its graphs lives."""

    number: int
    graphs: weakref.WeakSet[Graph] = field(default_factory=weakref.WeakSet)


@dataclass(eq=False)
class Graph:
    """One capture. It lives until torch's graph is reset or dropped, so keep what you know of it weakly."""

    site: int
    device: int
    last_older_block: int  # A device block with a higher number is younger than the capture.
    is_managed: bool  # By Inductor, which frees and restores the blocks of its pool on purpose.
    # The live events made with `external=True`. A replay records them, and waits for them, anew.
    external_events: Callable[[], Collection[int]]
    pool: Pool | None = None  # Once the capture has ended, unless it has failed.


class CapturedStreams:
    def __init__(self, graph: Graph, origin: int) -> None:
        self._external_events = graph.external_events
        self._streams = {origin}
        self._events: set[int] = set()

    def __len__(self) -> int:
        return len(self._streams)

    def sort(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
        """Each row, and whether its stream is capturing."""
        external = self._external_events()
        for row in rows:
            if row[KIND] == WAIT and row[SUBJECT] in self._events:
                self._streams.add(row[STREAM])  # This is how a stream joins a capture.
            is_captured = row[STREAM] in self._streams
            if is_captured and row[KIND] == RECORD and row[SUBJECT] not in external:
                self._events.add(row[SUBJECT])
            yield row, is_captured
