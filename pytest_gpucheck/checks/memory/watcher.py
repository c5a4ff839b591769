"""Hands the device's events to the three rules."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_gpucheck.api.check import Check, Test
from pytest_gpucheck.api.findings import Finding, Unchecked
from pytest_gpucheck.checks.memory import schemas, stale, uninitialized
from pytest_gpucheck.checks.memory.graphs import Graphs
from pytest_gpucheck.checks.memory.places import Places
from pytest_gpucheck.device import undefined
from pytest_gpucheck.device.events import ROW, UNDECLARED, Event
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.graphs import Graph
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulation import following_undefined

_ROWS = np.dtype(list(zip(Event._fields, ROW.format, strict=True)))
_UNSEEN_CAPTURE = "a CUDA graph was replayed whose capture no checked test had seen"


class Watcher(Observer):
    def __init__(self, check: Check) -> None:
        self._check = check
        self._is_simulated = check.run.device == "sim"
        subscription = subscribe(check, self)
        self._tap = subscription.tap
        self._graphs, self._writes = Graphs(self._tap), schemas.UndeclaredWrites(self._tap)
        if self._is_simulated:
            subscription.enter_context(following_undefined())

    def begin(self) -> None:
        self._graphs.begin_test()
        undefined.take_uses()  # They belong to no test.

    def rows(self, batch: bytes) -> None:
        """Most rows are never unpacked."""
        rows = np.frombuffer(batch, _ROWS)
        self._writes.feed(map(Event._make, rows[rows["kind"] == UNDECLARED].tolist()))
        if self._graphs.is_capturing:
            self._graphs.feed(rows.tolist())
        elif self._graphs.overwritten:
            self._graphs.feed(rows[np.isin(rows["subject"], list(self._graphs.overwritten))].tolist())

    def capture(self, graph: Graph, stream: int, begins: bool) -> None:
        if begins:
            self._graphs.begin_capture(graph, stream)
        else:
            self._graphs.end_capture(graph)

    def replay(self, graph: Graph | None, stream: int, site: int) -> None:
        if not (graph and self._graphs.replay(graph, site)):
            self._check.run.not_checked(self._check, _UNSEEN_CAPTURE)

    def results(self, test: Test) -> Iterator[Finding | Unchecked]:
        uses = undefined.take_uses()
        with self._tap.drained():
            found, writes = self._graphs.take_found(), self._writes.take()
        if uses or found or writes:
            places = Places(self._tap, self._check.run.sources, test.location, self._is_simulated)
            yield from uninitialized.results(uses, places)
            yield from stale.findings(found, places)
            yield from schemas.findings(writes, places)
