"""Takes the events of one test from the tap to the detector, if they can hold a race at all."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pytest_gpucheck.checks.races import captures
from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.checks.races.race import Doubt, Race
from pytest_gpucheck.checks.races.turns import ROWS, Turns
from pytest_gpucheck.device.events import FREE, HOST, ROW, Row
from pytest_gpucheck.device.graphs import Graph

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

_MAX_BACKLOG = 4 << 20  # Bytes.


class Results(NamedTuple):
    races: list[Race]
    doubts: list[Doubt]
    problems: list[str]


class Analysis:
    def __init__(self, tap: Tap) -> None:
        self.tap = tap
        self.began = tap.now()
        self.streams: set[int] = set()  # Those that used memory, and HOST if it used pinned memory.
        self._problems: set[str] = set()
        self._backlog = bytearray()
        self._turns_read = 0  # How many bytes of the backlog `_turns` has had.
        self._captures: dict[Graph, captures.Capture] = {}
        self._taken = Results([], [], [])  # They are being worded.

    @functools.cached_property
    def _detector(self) -> Detector:
        return Detector(self.tap.layout)

    @functools.cached_property
    def _turns(self) -> Turns:
        return Turns()

    @property
    def stream_count(self) -> int:
        return len(self.streams - {HOST})

    def consume(self, batch: bytes) -> None:
        rows = np.frombuffer(batch, ROWS)
        self.streams.update(np.bincount(rows["stream"][rows["kind"] <= FREE]).nonzero()[0].tolist())
        self._backlog += batch
        # Most tests use one stream, or one at a time, and so end with their events unread.
        if self._captures or len(self._backlog) > _MAX_BACKLOG or self._may_race():
            self._catch_up()

    def _may_race(self) -> bool:
        if len(self.streams) <= 1:
            return False
        if "_detector" in vars(self):
            return True
        unread, self._turns_read = self._backlog[self._turns_read :], len(self._backlog)
        return not self._turns.are_kept(unread, self.tap.stream_devices())

    def note(self, problem: str) -> None:
        self._problems.add(problem)

    def take_results(self) -> Results:
        problems, self._problems = self._problems, set()
        if "_detector" not in vars(self):
            return Results([], [], sorted(problems))
        detector = self._detector
        problems |= detector.undecided
        if self.stream_count > 1:
            problems.update(self.tap.operator(op).name for op in detector.blind_spots)
        self._taken = Results(list(detector.races.values()), list(detector.doubts.values()), sorted(problems))
        detector.races.clear()
        detector.doubts.clear()
        return self._taken

    def layouts_in_use(self) -> Iterator[int]:
        self._catch_up()
        yield from self._detector.layouts_in_use()
        for capture in self._captures.values():
            yield from capture.layouts()
        pairs: list[Race | Doubt] = [*self._taken.races, *self._taken.doubts]
        for pair in pairs:
            yield from (pair.earlier.layout, pair.later.layout)

    # CUDA graphs. The tap must have been drained.

    def begin_capture(self, graph: Graph, stream: int) -> None:
        self._catch_up()
        self._captures[graph] = captures.Capture(graph, stream, Detector(self.tap.layout))

    def end_capture(self, graph: Graph) -> captures.Recording | None:
        capture = self._captures.pop(graph, None)
        return capture.finish(functools.cache(self._as_replayed)) if capture else None

    def replay(self, graph: Graph, recording: captures.Recording, stream: int, site: int) -> None:
        parts, races, doubts = self.tap.replayed_parts, recording.races, recording.doubts
        if parts and recording.rows:
            branches = Detector(self.tap.layout)
            branches.clocks.know_streams(self.tap.stream_devices())
            branches.feed(captures.with_parts(recording.rows, parts))
            races, doubts = branches.races, list(branches.doubts.values())
        for key, race in races.items():
            self._detector.races.setdefault(key, dataclasses.replace(race))
        for doubt in doubts:
            self._detector.doubts.setdefault((doubt.earlier.site, doubt.later.site), doubt)
        rows = captures.replay(graph, recording, parts, stream, site, self.tap.now)
        self.consume(b"".join([ROW.pack(*row) for row in rows]))

    def _as_replayed(self, op: int) -> int:
        operator = self.tap.operator(op)
        return self.tap.operator_id(f"a CUDA graph's {operator.name}", *operator.arguments)

    def _catch_up(self) -> None:
        rows: Sequence[Row] = list(ROW.iter_unpack(self._backlog))
        self._backlog = bytearray()
        devices = self.tap.stream_devices()
        for capture in self._captures.values():
            capture.detector.clocks.know_streams(devices)
            rows = capture.divert(rows)
        self._detector.clocks.know_streams(devices)
        self._detector.feed(rows)
