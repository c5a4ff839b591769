"""What one CUDA graph does to memory, gathered from the rows of its capture."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import KIND, Event, Layout, Row
from pytest_gpucheck.device.footprints import Shape, TooHard, overlap
from pytest_gpucheck.device.graphs import CapturedStreams, Graph, Pool

Span = tuple[int, int]  # The first byte, and the end.
READS = (events.READ, events.READ_SOME, events.UPDATE, events.ATOMIC)
UNSEEN = (events.UNSEEN, events.UNSEEN_READ)


class Access(NamedTuple):
    """It holds its layout itself, since the tap forgets them."""

    row: Event
    layout: Layout
    shape: Shape

    @classmethod
    def of(cls, row: Row, layout_of: Callable[[int], Layout]) -> Access:
        event = Event(*row)
        layout = layout_of(event.layout)
        return cls(event, layout, Shape.of(layout))

    @property
    def span(self) -> Span:
        return self.row.start, self.row.start + self.shape.span

    def surely_reads(self, start: int, end: int) -> bool:
        """Some of those bytes."""
        if self.row.kind == events.READ_SOME:
            return start <= self.span[0] and self.span[1] <= end
        try:
            return self.row.kind in READS and overlap(
                self.row.start, self.shape, start, Shape(end - start, (), end - start)
            )
        except TooHard:
            return False


class Overwrite(NamedTuple):
    """Bytes of a block that another graph has used for something else."""

    start: int
    end: int
    captured_at: int
    replayed_at: int


@dataclass(eq=False)
class Block:
    """Memory that a graph uses, and that is there before or after a replay."""

    number: int  # The tap's.
    freed_at: int | None = None  # A site.
    # If a capture has allocated it: its pool, that graph, and its place.
    pool: Pool | None = None
    owner: weakref.ref[Graph] | None = None
    address: int = 0
    size: int = 0
    overwrites: list[Overwrite] = field(default_factory=list)

    @property
    def is_lost(self) -> bool:
        """A pool keeps its memory, with or without a tensor, for as long as one of its graphs lives."""
        return self.freed_at is not None and not (self.pool and self.pool.graphs)

    def written(self, start: int, end: int) -> None:
        self.overwrites = [
            part
            for old in self.overwrites
            for part in (old._replace(end=min(old.end, start)), old._replace(start=max(old.start, end)))
            if part.start < part.end
        ]


class Spans:
    """A set of bytes."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._bounds: list[int] = []  # Starts and ends in turn.
        for start, end in spans:
            self.add(start, end)

    def add(self, start: int, end: int) -> None:
        first, last = bisect.bisect_left(self._bounds, start), bisect.bisect_right(self._bounds, end)
        self._bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)

    def within(self, start: int, end: int) -> list[Span]:
        first, last = bisect.bisect_right(self._bounds, start), bisect.bisect_left(self._bounds, end)
        bounds = [start] * (first % 2) + self._bounds[first:last] + [end] * (last % 2)
        return list(zip(bounds[::2], bounds[1::2], strict=True)) if start < end else []


class Capture:
    """All of these are by the tap's number for a block."""

    def __init__(self, graph: Graph, stream: int, layout_of: Callable[[int], Layout]) -> None:
        self._streams = CapturedStreams(graph, stream)
        self._layout_of = layout_of
        self._seen: set[tuple[int, ...]] = set()
        self.first_uses: dict[int, Access] = {}
        self.inputs: dict[int, list[Access]] = {}  # The reads of what the graph has not written itself.
        self.writes: dict[int, Spans] = {}
        self.allocated: dict[int, Event] = {}
        self.freed: dict[int, int] = {}  # The site.

    def divert(self, rows: Iterable[Row]) -> list[Row]:
        """Keeps what is captured, and returns the rest."""
        rest = []
        for row, is_captured in self._streams.sort(rows):
            event = Event(*row)
            if event.kind == events.FREE:
                self.freed[event.subject] = event.site
            elif event.kind == events.ALLOCATE and (is_captured or event.stream == events.HOST):
                self.allocated[event.subject] = event
            elif not is_captured:
                rest.append(row)
            elif row[KIND] <= events.WRITE_SOME and row[KIND] not in UNSEEN:
                self._add(event)
        return rest

    def _add(self, row: Event) -> None:
        if (key := (row.subject, row.kind, row.layout, row.start)) in self._seen:
            return
        self._seen.add(key)
        access, written = Access.of(row, self._layout_of), self.writes.get(row.subject)
        self.first_uses.setdefault(row.subject, access)
        if row.kind in READS and not (written and written.within(*access.span)):
            self.inputs.setdefault(row.subject, []).append(access)
        if row.kind >= events.WRITE:
            self.writes.setdefault(row.subject, Spans()).add(*access.span)


@dataclass
class Recording:
    uses: dict[Block, Access] = field(default_factory=dict)  # The first of each.
    # These three are about the blocks of pools.
    inputs: dict[Block, list[Access]] = field(default_factory=dict)
    writes: dict[Block, list[Span]] = field(default_factory=dict)
    addresses: Spans = field(default_factory=Spans)  # All that it writes, its temporaries included.
