"""CUDA graphs: captured work is set aside, and happens each time the graph is replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.checks.races.race import Doubt, Race
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import KIND, LAYOUT, START, STREAM, SUBJECT, TICK, Event, Row

_PARTLY = (events.READ_SOME, events.WRITE_SOME)
Parts = Mapping[tuple[int, int], Event]  # See `Tap.replayed_parts`.


@dataclass
class Graph:
    accesses: list[Event]
    races: dict[tuple[object, ...], Race]  # Between its own branches, like the doubts.
    doubts: list[Doubt]
    rows: list[Row]  # All that was captured, if whether its branches race can depend on its indices.

    def layouts(self) -> Iterator[int]:
        pairs = (*self.races.values(), *self.doubts)
        rows = (*self.accesses, *self.rows, *(row for pair in pairs for row in (pair.earlier, pair.later)))
        return (row[LAYOUT] for row in rows)


class Capture:
    def __init__(self, stream: int, detector: Detector) -> None:
        self.detector = detector
        self._streams = {stream}
        self._events: set[int] = set()
        self._accesses: dict[int, dict[Row, Row]] = {}  # By block and view.
        self._rows: list[Row] = []

    def divert(self, rows: Iterable[Row]) -> list[Row]:
        """Keeps what is captured, and returns the rest."""
        captured, rest = [], []
        for row in rows:
            kind = row[KIND]
            if kind == events.WAIT and row[SUBJECT] in self._events:
                self._streams.add(row[STREAM])  # This is how a stream joins a capture.
            if kind in (events.FREE, events.KEEP_FOR):
                self._accesses.pop(row[SUBJECT], None)  # Nothing outside the graph can reach it again.
                captured.append(row)
                rest.append(row)
            elif row[STREAM] not in self._streams:
                rest.append(row)
            else:
                captured.append(row)
                if kind == events.RECORD:
                    self._events.add(row[SUBJECT])
                elif kind <= events.WRITE_SOME:
                    view = row if kind in _PARTLY else row[:STREAM]  # Each has indices of its own.
                    self._accesses.setdefault(row[SUBJECT], {})[view] = row
                elif kind == events.WITHDRAW:
                    self._withdraw(row)
        self._rows += captured
        self.detector.feed(captured)
        return rest

    def layouts(self) -> Iterator[int]:
        return (row[LAYOUT] for row in self._rows)

    def finish(self, rename: Callable[[int], int]) -> Graph:
        accesses = [Event(*row) for views in self._accesses.values() for row in views.values()]
        renamed = [access._replace(op=rename(access.op)) for access in accesses]
        depends = len(self._streams) > 1 and any(row[KIND] in _PARTLY for row in self._rows)
        return Graph(renamed, self.detector.races, list(self.detector.doubts.values()), self._rows * depends)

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


def replay(graph: Graph, parts: Parts, stream: int, site: int, tick: int, end_tick: int) -> Sequence[Row]:
    # CUDA runs the launches of one graph one after another, whatever their streams.
    previous = Event(events.WAIT, stream=stream, site=site, subject=id(graph), tick=tick)
    selected = with_parts(graph.accesses, parts) if parts else graph.accesses
    accesses = [access._replace(stream=stream, site=site, tick=tick) for access in selected]
    return [previous, *accesses, previous._replace(kind=events.RECORD, tick=end_tick)]
