"""Hands the device's events to the analysis of the running test, and words what that finds."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Finding, Unchecked
from pytest_gpucheck.checks.races import library, report
from pytest_gpucheck.checks.races.analysis import Analysis
from pytest_gpucheck.checks.races.captures import Recording
from pytest_gpucheck.checks.races.names import Names
from pytest_gpucheck.checks.races.options import WATCH_NUMPY
from pytest_gpucheck.checks.races.witness import SecondRun
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.graphs import Graph
from pytest_gpucheck.device.observer import Observer


class Watcher(Observer):
    def __init__(self, check: Check) -> None:
        self._run = check.run
        self.watches_numpy = check.run[WATCH_NUMPY]
        library.load()  # So that it is built before any test.
        subscription = subscribe(check, self)
        subscription.callback(self.end)
        self._tap = subscription.tap
        self._analysis = Analysis(self._tap)
        self._graphs: weakref.WeakKeyDictionary[Graph, Recording] = weakref.WeakKeyDictionary()
        self._second_run: SecondRun | None = None

    def begin(self) -> None:
        self.end()
        self._analysis = Analysis(self._tap)
        if self._run.confirming is not None:
            self._second_run = SecondRun(self._tap, self._run.sources, self._run.confirming)

    def end(self) -> int:
        """Returns how many streams the test used."""
        if second_run := self._second_run:
            self._second_run = None
            second_run.hold.close()
        return self._analysis.stream_count

    def rows(self, batch: bytes) -> None:
        self._analysis.consume(batch)
        if self._second_run:
            self._second_run.hold.rows(batch)

    def layouts_in_use(self) -> Iterator[int]:
        yield from self._analysis.layouts_in_use()
        for graph in list(self._graphs.values()):
            yield from graph.layouts()

    def capture(self, graph: Graph, stream: int, begins: bool) -> None:
        if begins:
            self._analysis.begin_capture(graph, stream)
        elif captured := self._analysis.end_capture(graph):
            self._graphs[graph] = captured

    def replay(self, graph: Graph | None, stream: int, site: int) -> None:
        if graph and graph in self._graphs:
            self._analysis.replay(graph, self._graphs[graph], stream, site)
        else:
            self._analysis.note("a CUDA graph was replayed whose capture no checked test had seen")

    def results(self, test: Test, phase: Phase) -> Iterator[Finding | Unchecked]:
        if not self._second_run:
            return self._results(test)
        findings = [result for result in self._results(test) if isinstance(result, Finding)]
        return self._second_run.results(findings, is_last=phase == "teardown")

    def _results(self, test: Test) -> Iterator[Finding | Unchecked]:
        analysis = self._analysis
        if analysis.is_blank:  # As in most setups, and between tests.
            return
        with self._tap.drained():
            races, doubts, problems = analysis.take_results()
        yield from map(Unchecked, problems)
        if races or doubts:
            simulated = self._run.device == "sim"
            names = Names(self._tap, self._run.sources, analysis.streams, analysis.began, simulated)
            yield from report.findings(races, names, test.location)
            yield from (Unchecked(report.reason(doubt, names)) for doubt in doubts)
