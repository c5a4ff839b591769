"""CUDA graphs: captured work is set aside, and happens each time the graph is replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.checks.races.race import Doubt, Race
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import KIND, LAYOUT, START, STREAM, SUBJECT, TICK, Event, Row
from pytest_gpucheck.device.graphs import CapturedStreams, Graph

_PARTLY = (events.READ_SOME, events.WRITE_SOME)
_MAX_IN_POOL = 256  # A graph's first temporaries are enough to meet those of another.
Parts = Mapping[tuple[int, int], Event]  # See `Tap.replayed_parts`.


@dataclass
class Recording:
    steps: list[Event]  # Its accesses, and what it does with external events, in the order of the capture.
    in_pool: list[Event]  # Its writes to what it has allocated, each with its address in `start`.
    races: dict[tuple[object, ...], Race]  # Between its own branches, like the doubts.
    doubts: list[Doubt]
    rows: list[Row]  # All that was captured, if whether its branches race can depend on its indices.

    def layouts(self) -> Iterator[int]:
        pairs: list[Race | Doubt] = [*self.races.values(), *self.doubts]
        rows = (
            *self.steps,
            *self.in_pool,
            *self.rows,
            *(row for pair in pairs for row in (pair.earlier, pair.later)),
        )
        return (row[LAYOUT] for row in rows)


class Capture:
    def __init__(self, graph: Graph, stream: int, detector: Detector) -> None:
        self.detector = detector
        self._streams = CapturedStreams(graph, stream)
        self._external_events = graph.external_events
        self._external: list[Row] = []
        self._accesses: dict[int, dict[Row, Row]] = {}  # By block, and by view between two external events.
        self._addresses: dict[int, int] = {}  # Of the blocks that it has allocated.
        self._in_pool: dict[int, Event] = {}
        self._rows: list[Row] = []

    def divert(self, rows: Iterable[Row], devices: Sequence[int]) -> list[Row]:
        """Keeps what is captured, and returns the rest."""
        captured, rest = [], []
        for row, is_captured in self._streams.sort(rows):
            if row[KIND] in (events.FREE, events.KEEP_FOR):
                self._accesses.pop(row[SUBJECT], None)  # Nothing outside the graph can reach it again.
                captured.append(row)
                rest.append(row)
            elif is_captured:
                captured.append(row)
                self._keep(row)
            else:
                rest.append(row)
        self._rows += captured
        self.detector.feed(events.packed(captured), devices)
        return rest

    def layouts(self) -> Iterator[int]:
        return (row[LAYOUT] for row in self._rows)

    def finish(self, rename: Callable[[int], int]) -> Recording:
        def renamed(rows: Iterable[Row]) -> list[Event]:
            return [row._replace(op=rename(row.op)) for row in map(Event._make, rows)]

        accesses = renamed(row for views in self._accesses.values() for row in views.values())
        steps = sorted([*accesses, *map(Event._make, self._external)], key=lambda step: step.tick)
        depends = len(self._streams) > 1 and any(row[KIND] in _PARTLY for row in self._rows)
        races, doubts = self.detector.races, list(self.detector.doubts.values())
        return Recording(steps, renamed(self._in_pool.values()), races, doubts, self._rows * depends)

    def _keep(self, row: Row) -> None:
        kind, subject = row[KIND], row[SUBJECT]
        if kind <= events.WRITE_SOME:
            # Each indexed access has indices of its own.
            view = row if kind in _PARTLY else (*row[:STREAM], len(self._external))
            self._accesses.setdefault(subject, {})[view] = row
            if kind == events.WRITE and subject in self._addresses and len(self._in_pool) < _MAX_IN_POOL:
                address = self._addresses[subject] + row[START]
                self._in_pool.setdefault(address, Event(*row)._replace(start=address))
        elif kind == events.ALLOCATE:
            self._addresses[subject] = row[START]
        elif kind == events.WITHDRAW:
            self._withdraw(row)
        elif kind in (events.RECORD, events.WAIT) and subject in self._external_events():
            self._external.append(row)

    def _withdraw(self, notice: Row) -> None:
        views = self._accesses.get(notice[SUBJECT], {})
        for view, row in list(views.items()):
            if row[KIND] == events.UNSEEN and row[TICK] >= notice[START]:
                del views[view]


def with_parts(rows: Iterable[Row], parts: Parts) -> list[Event]:
    """The captured rows, each indexed access narrowed to what it selected in this replay."""
    narrowed = []
    for row in map(Event._make, rows):
        if row.kind in _PARTLY and (part := parts.get((row.tick, row.arguments))):
            row = row._replace(kind=part.kind, start=part.start, layout=part.layout)
        if row.kind != events.NOTHING:
            narrowed.append(row)
    return narrowed


def replay(
    graph: Graph, recording: Recording, parts: Parts, stream: int, site: int, now: Callable[[], int]
) -> Sequence[Row]:
    """The graph's branches count as one after another, which can hide a race but never invents one."""
    steps = with_parts(recording.steps, parts) if parts else recording.steps
    if (pool := graph.pool) and len(pool.graphs) > 1:
        # Graphs reuse each other's temporaries, so their pool stands as one block.
        steps = [*steps, *(write._replace(subject=-pool.number) for write in recording.in_pool)]
    # CUDA runs the launches of one graph one after another, whatever their streams.
    previous = Event(events.WAIT, stream=stream, site=site, subject=id(graph), tick=now())
    rows, tick = [previous], previous.tick
    for step in steps:
        if step.kind <= events.WRITE_SOME:
            rows.append(step._replace(stream=stream, site=site, tick=tick))
        elif step.subject in graph.external_events():
            rows.append(step._replace(stream=stream, site=site, tick=now()))
            tick = now()
    return [*rows, previous._replace(kind=events.RECORD, tick=now())]
