"""Finds the replays that use freed memory, and the reads of what another graph has overwritten."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_gpucheck.checks.memory.recordings import Access, Block, Capture, Overwrite, Recording
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import KIND, SUBJECT, Row
from pytest_gpucheck.device.graphs import Graph, Pool
from pytest_gpucheck.device.tap import frees

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

_EVERYTHING = (0, 1 << 63)


@dataclass
class LostMemory:
    replayed_at: int
    captured_at: int
    access: Access
    freed_at: int
    was_in_a_pool: bool
    count: int = 0


@dataclass
class StaleRead:
    read_at: int
    access: Access
    is_replayed: bool  # Then the access is the captured one.
    overwrite: Overwrite
    count: int = 0


class Graphs:
    """It lasts for the whole run, as graphs outlive tests."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._captures: weakref.WeakKeyDictionary[Graph, Capture] = weakref.WeakKeyDictionary()
        self._recordings: weakref.WeakKeyDictionary[Graph, Recording] = weakref.WeakKeyDictionary()
        self._live: dict[int, Block] = {}  # By the tap's number.
        # A freed block stays here while a graph reads it.
        self._pooled: weakref.WeakKeyDictionary[Pool, weakref.WeakSet[Block]] = weakref.WeakKeyDictionary()
        self._found: dict[tuple[int, ...], LostMemory | StaleRead] = {}
        self.overwritten: set[int] = set()  # Only the rows of these blocks matter, outside a capture.

    @property
    def is_capturing(self) -> bool:
        return bool(self._captures)

    def begin_test(self) -> None:
        self._captures.clear()  # The last test has left them open.

    def take_found(self) -> list[LostMemory | StaleRead]:
        found, self._found = self._found, {}
        return list(found.values())

    def feed(self, rows: Iterable[Row]) -> None:
        for capture in self._captures.values():
            rows = capture.divert(rows)
        for row in rows:
            if row[KIND] > events.WRITE_SOME or row[SUBJECT] not in self.overwritten:
                continue
            block, access = self._live[row[SUBJECT]], Access.of(row, self._tap.layout)
            self._check_read(block, access, access.row.site, False)
            if row[KIND] >= events.WRITE:
                block.written(*access.span)
            if not block.overwrites:
                self.overwritten.remove(row[SUBJECT])

    def begin_capture(self, graph: Graph, stream: int) -> None:
        if not graph.is_managed:
            self._captures[graph] = Capture(graph, stream, self._tap.layout)

    def end_capture(self, graph: Graph) -> None:
        capture = self._captures.pop(graph, None)
        if not (capture and graph.pool):
            return
        recording = self._recordings[graph] = Recording()
        blocks = self._blocks_of(graph, capture)
        for number, written in capture.writes.items():
            block, allocation = blocks.get(number), capture.allocated.get(number)
            spans = written.within(*_EVERYTHING)
            if block and block.pool:
                recording.writes[block] = spans
            if address := block.address if block else allocation and allocation.start:
                for start, end in spans:
                    recording.addresses.add(address + start, address + end)
        for number, block in blocks.items():
            if number in capture.first_uses:
                recording.uses[block] = capture.first_uses[number]
            if block.pool and number in capture.inputs:
                recording.inputs[block] = capture.inputs[number]

    def replay(self, graph: Graph, site: int) -> bool:
        """False if its capture was not seen."""
        if (recording := self._recordings.get(graph)) is None:
            return graph.is_managed
        self._note_frees()
        for block, access in recording.uses.items():
            if block.freed_at is not None and block.is_lost:
                lost = LostMemory(site, graph.site, access, block.freed_at, block.pool is not None)
                self._found.setdefault((site, block.freed_at, access.row.origin), lost).count += 1
        for block, accesses in recording.inputs.items():
            for access in accesses if block.overwrites and not block.is_lost else ():
                self._check_read(block, access, site, True)
        for block, spans in recording.writes.items():
            for span in spans if block.overwrites else ():
                block.written(*span)
        assert graph.pool
        for block in self._pooled.get(graph.pool, ()):
            if block not in recording.writes and block.owner and block.owner() is not graph:
                self._overwrite(block, recording, graph.site, site)
        return True

    def _blocks_of(self, graph: Graph, capture: Capture) -> dict[int, Block]:
        """Those that it takes from outside, and those of its own that outlive the capture."""
        assert graph.pool
        # Torch never reuses a pinned block that a capture has both allocated and copied.
        own = {n: row for n, row in capture.allocated.items() if n not in capture.freed and row.stream}
        outside = [
            number
            for number, access in capture.first_uses.items()
            if number not in capture.allocated
            and (number <= graph.last_older_block or number in self._live or access.layout.device < 0)
        ]
        new = [number for number in (*own, *outside) if number not in self._live]
        for number, size in zip(new, frees.follow(self._tap, new), strict=True):
            self._live[number] = block = Block(number)
            if number in own:
                block.pool, block.owner = graph.pool, weakref.ref(graph)
                block.address, block.size = own[number].start, size
                self._pooled.setdefault(graph.pool, weakref.WeakSet()).add(block)
        blocks = {number: self._live[number] for number in (*own, *outside)}
        self._note_frees(capture.freed)
        return blocks

    def _note_frees(self, sites: dict[int, int] | None = None) -> None:
        for number, site in frees.take(self._tap):
            if block := self._live.pop(number, None):
                block.freed_at = site or (sites or {}).get(number, 0)
                self.overwritten.discard(number)

    def _overwrite(self, block: Block, recording: Recording, captured_at: int, replayed_at: int) -> None:
        for first, last in recording.addresses.within(block.address, block.address + block.size):
            start, end = first - block.address, last - block.address
            block.written(start, end)
            block.overwrites.append(Overwrite(start, end, captured_at, replayed_at))
            if block.freed_at is None:
                self.overwritten.add(block.number)

    def _check_read(self, block: Block, access: Access, site: int, is_replayed: bool) -> None:
        for overwrite in block.overwrites:
            if access.surely_reads(overwrite.start, overwrite.end):
                stale = StaleRead(site, access, is_replayed, overwrite)
                self._found.setdefault((site, overwrite.replayed_at), stale).count += 1
                return
