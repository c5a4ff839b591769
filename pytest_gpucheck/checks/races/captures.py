"""CUDA graphs: captured work is set aside, and happens each time the graph is replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.checks.races.race import Race
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import KIND, STREAM, SUBJECT, Event, Row


@dataclass
class Graph:
    accesses: list[Event]
    races: list[Race]  # Between its own branches.


class Capture:
    def __init__(self, stream: int, detector: Detector) -> None:
        self.detector = detector
        self._streams = {stream}
        self._events: set[int] = set()
        self._accesses: dict[int, dict[Row, Row]] = {}  # By block and view.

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
                    self._accesses.setdefault(row[SUBJECT], {})[row[:STREAM]] = row
        self.detector.feed(captured)
        return rest

    def finish(self, rename: Callable[[int], int]) -> Graph:
        accesses = [Event(*row) for views in self._accesses.values() for row in views.values()]
        renamed = [access._replace(op=rename(access.op)) for access in accesses]
        return Graph(renamed, list(self.detector.races.values()))


def replay(graph: Graph, stream: int, site: int, tick: int, end_tick: int) -> Sequence[Row]:
    # CUDA runs the launches of one graph one after another, whatever their streams.
    previous = Event(events.WAIT, stream=stream, site=site, subject=id(graph), tick=tick)
    accesses = [access._replace(stream=stream, site=site, tick=tick) for access in graph.accesses]
    return [previous, *accesses, previous._replace(kind=events.RECORD, tick=end_tick)]
