"""Writes the events of a program by hand, for testing the race detector with no torch."""

import itertools

from pytest_gpucheck.checks.races.detector import Detector
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import HOST, Event, Layout

WHOLE = (0, (16,), (1,))  # A view of a block: first byte, sizes, strides.


class Program:
    """Streams are numbered from 1. Every call has a site of its own, which it returns."""

    def __init__(self, devices=(0,) * 12):
        self.devices = [-1, *devices]
        self.rows, self.layouts = [], []
        self._ticks, self._events = itertools.count(1), itertools.count(1000)

    def _add(self, kind, stream=HOST, subject=0):
        tick = next(self._ticks)
        self.rows.append(Event(kind, stream=stream, subject=subject, site=tick, tick=tick))
        return tick

    def run(self, stream, *accesses):
        """One operator. Each access is (kind, block, view)."""
        tick = next(self._ticks)
        for kind, block, (start, sizes, strides) in accesses:
            if (layout := Layout(sizes, strides, 1)) not in self.layouts:
                self.layouts.append(layout)
            self.rows.append(Event(kind, self.layouts.index(layout), start, stream, tick, block, tick))
        return tick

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

    def detect(self, batch=1000):
        detector = Detector(self.layouts.__getitem__)
        for start in range(0, len(self.rows), batch):
            rows = self.rows[start : start + batch]
            known = max(row.stream for row in self.rows[: start + batch]) + 1  # As streams appear.
            detector.clocks.know_streams(self.devices[:known])
            detector.feed(rows)
        return detector

    def races(self):
        """The sites of each race's two accesses."""
        return {(race.earlier.site, race.later.site) for race in self.detect().races.values()}
