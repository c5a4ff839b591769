"""Writes the events of a program by hand, for testing the race detector with no torch."""

import itertools

import numpy as np

from pytest_gpucheck.checks.races import captures
from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import HOST, Event, Layout, Part
from pytest_gpucheck.device.graphs import Graph

WHOLE = (0, (16,), (1,))  # A view of a block: first byte, sizes, strides.


def selection(offsets, length=1, steps=()):
    """The view that indices select: a run at each offset, repeated by the steps."""
    runs = np.array([(offset, offset + length) for offset in offsets]) - min(offsets)
    return min(offsets), (16,), (1,), Part(runs.tobytes(), steps)


class Program:
    """Streams are numbered from 1. Every call has a site of its own, which it returns."""

    def __init__(self, devices=(0,) * 12):
        self.devices = [-1, *devices]
        self.rows, self.layouts = [], []
        self.replayed = {}  # By site: the rows that the product makes of a replay, where `rows` has our own.
        self._ticks, self._events = itertools.count(1), itertools.count(1000)

    def _add(self, kind, stream=HOST, subject=0):
        tick = next(self._ticks)
        self.rows.append(Event(kind, stream=stream, subject=subject, site=tick, tick=tick))
        return tick

    def run(self, stream, *accesses):
        """One operator. Each access is (kind, block, view)."""
        tick = next(self._ticks)
        self.rows += [self._access(*access, stream, tick) for access in accesses]
        return tick

    def _access(self, kind, block, view, stream, tick):
        start, sizes, strides, *part = view
        if (layout := Layout(sizes, strides, 1, "", 0, *part)) not in self.layouts:
            self.layouts.append(layout)
        return Event(kind, self.layouts.index(layout), start, stream, tick, block, tick)

    def capture(self, *accesses):
        """A graph with one operator for each access."""
        graph, ticks = Graph(0, 0, 0, False, tuple), [next(self._ticks) for _ in accesses]
        capture = captures.Capture(graph, 1, Detector(self.layouts.__getitem__))
        rows = [self._access(*one, 1, tick) for one, tick in zip(accesses, ticks, strict=True)]
        assert not capture.divert(rows, self.devices)
        return graph, capture.finish(lambda op: op), dict(zip(ticks, accesses, strict=True))

    def replay(self, stream, captured, select):
        """`select` gives the view that an indexed access has this time, or None if that stays unknown."""
        graph, recording, accesses = captured
        exact = {events.READ_SOME: events.READ, events.WRITE_SOME: events.WRITE}
        made, parts = [], {}
        for tick, (kind, block, view) in accesses.items():
            if kind in exact and (part := select()):
                kind, view = exact[kind], part
                parts[tick, 0] = self._access(kind, block, view, stream, tick)
            made.append((kind, block, view))
        first = len(self.rows)
        self.wait(stream, id(graph)), (site := self.run(stream, *made)), self.record(stream, id(graph))
        self.rows[first:] = [row._replace(site=site) for row in self.rows[first:]]
        now = iter([site, site + 1]).__next__
        self.replayed[site] = captures.replay(graph, recording, parts, stream, site, now)

    def read(self, stream, block=1, view=WHOLE):
        return self.run(stream, (events.READ, block, view))

    def write(self, stream, block=1, view=WHOLE):
        return self.run(stream, (events.WRITE, block, view))

    def allocate(self, stream, block):
        return self._add(events.ALLOCATE, stream, block)

    def free(self, owner, block, kept_for=()):
        for stream in kept_for:
            self._add(events.KEEP_FOR, stream, block)
        return self._add(events.FREE, owner, block)

    def record(self, stream, event=1):
        return self._add(events.RECORD, stream, event)

    def wait(self, stream, event=1):
        return self._add(events.WAIT, stream, event)

    def delete(self, event=1):
        return self._add(events.FORGET_EVENT, subject=event)

    def wait_stream(self, waiter, source):
        event = next(self._events)
        self.record(source, event), self.wait(waiter, event), self.delete(event)

    def synchronize_event(self, event=1):
        return self._add(events.SYNC_EVENT, subject=event)

    def synchronize_stream(self, stream):
        return self._add(events.SYNC_STREAM, stream)

    def synchronize(self, device=0):
        return self._add(events.SYNC_DEVICE, subject=device)

    def detect(self, batch=1000, sweeps=False):
        detector = Detector(self.layouts.__getitem__)
        rows = []
        for site, own in itertools.groupby(self.rows, lambda row: row.site):
            rows += self.replayed.get(site, own)
        for start in range(0, len(rows), batch):
            known = max(row.stream for row in rows[: start + batch]) + 1  # As streams appear.
            detector.feed(events.packed(rows[start : start + batch]), self.devices[:known])
            if sweeps:
                detector.layouts_in_use()
        return detector

    def races(self):
        """The sites of each race's two accesses."""
        return {(race.earlier.site, race.later.site) for race in self.detect().races.values()}
