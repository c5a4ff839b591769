"""Takes the events of one test from the tap to the detector."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpucheck.checks.races import captures
from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.checks.races.race import Doubt, Race
from pytest_gpucheck.device.events import HOST, ROW, packed
from pytest_gpucheck.device.graphs import Graph

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap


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
        self._captures: dict[Graph, captures.Capture] = {}
        self._taken = Results([], [], [])  # They are being worded.

    @functools.cached_property
    def _detector(self) -> Detector:
        return Detector(self.tap.layout)

    @property
    def is_blank(self) -> bool:
        return not self._problems and "_detector" not in vars(self)

    @property
    def stream_count(self) -> int:
        return len(self.streams - {HOST})

    def consume(self, batch: bytes) -> None:
        devices = self.tap.stream_devices()
        for capture in self._captures.values():
            batch = packed(capture.divert(ROW.iter_unpack(batch), devices))
            self.streams |= capture.detector.streams
        self._detector.feed(batch, devices)
        self.streams |= self._detector.streams

    def note(self, problem: str) -> None:
        self._problems.add(problem)

    def take_results(self) -> Results:
        problems, self._problems = self._problems, set()
        detector = self._detector
        problems |= detector.undecided
        if self.stream_count > 1:
            problems.update(self.tap.operator(op).name for op in detector.blind_spots)
        self._taken = Results(list(detector.races.values()), list(detector.doubts.values()), sorted(problems))
        detector.races.clear()
        detector.doubts.clear()
        return self._taken

    def layouts_in_use(self) -> Iterator[int]:
        yield from self._detector.layouts_in_use()
        for capture in self._captures.values():
            yield from capture.layouts()
        pairs: list[Race | Doubt] = [*self._taken.races, *self._taken.doubts]
        for pair in pairs:
            yield from (pair.earlier.layout, pair.later.layout)

    # CUDA graphs. The tap must have been drained.

    def begin_capture(self, graph: Graph, stream: int) -> None:
        self._captures[graph] = captures.Capture(graph, stream, Detector(self.tap.layout))

    def end_capture(self, graph: Graph) -> captures.Recording | None:
        capture = self._captures.pop(graph, None)
        return capture.finish(functools.cache(self._as_replayed)) if capture else None

    def replay(self, graph: Graph, recording: captures.Recording, stream: int, site: int) -> None:
        parts, races, doubts = self.tap.replayed_parts, recording.races, recording.doubts
        if parts and recording.rows:
            branches = Detector(self.tap.layout)
            branches.feed(packed(captures.with_parts(recording.rows, parts)), self.tap.stream_devices())
            races, doubts = branches.races, list(branches.doubts.values())
        for key, race in races.items():
            self._detector.races.setdefault(key, dataclasses.replace(race))
        for doubt in doubts:
            self._detector.doubts.setdefault((doubt.earlier.site, doubt.later.site), doubt)
        rows = captures.replay(graph, recording, parts, stream, site, self.tap.now)
        self.consume(packed(rows))

    def _as_replayed(self, op: int) -> int:
        operator = self.tap.operator(op)
        return self.tap.operator_id(f"a CUDA graph's {operator.name}", *operator.arguments)
