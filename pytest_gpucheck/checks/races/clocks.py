"""Happens-before between streams, and between streams and the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import HOST, KIND, STREAM, SUBJECT, TICK, Row

# For each stream, the last tick that has been waited for. Never changed in place, so a record can share it.
Clock = NDArray[np.int64]


class Clocks:
    def __init__(self) -> None:
        self._devices: NDArray[np.int64] = np.array([-1])
        self._idle: Clock = np.zeros(1, np.int64)
        # The host's is not copied into those of the streams, so a synchronize costs one merge.
        self._host: Clock = self._idle
        self._clocks: dict[int, Clock] = {}
        self._events: dict[int, tuple[Row, Clock]] = {}
        self._horizons: dict[int, list[int]] = {}  # A cache.

    def know_streams(self, devices: Sequence[int]) -> None:
        """The device of each stream, the host's place included. The list only ever grows."""
        if more := len(devices) - len(self._devices):
            self._devices, zeros = np.array(devices), np.zeros(more, np.int64)
            self._horizons.clear()
            self._idle, self._host = np.append(self._idle, zeros), np.append(self._host, zeros)
            self._clocks = {stream: np.append(clock, zeros) for stream, clock in self._clocks.items()}
            self._events = {key: (row, np.append(c, zeros)) for key, (row, c) in self._events.items()}

    def horizons(self, waiter: int) -> list[int]:
        """For each stream, the last tick that precedes whatever is queued on `waiter` from now on."""
        horizons = self._horizons.get(waiter)
        if horizons is None:
            horizons = self._horizons[waiter] = np.maximum(self._host, self._clocks.get(waiter, 0)).tolist()
        return horizons

    def apply(self, row: Row) -> Row | None:
        """Takes a row that may order work. For a wait for an event, it returns the record that it was for."""
        kind = row[KIND]
        if kind == events.RECORD:
            self._events[row[SUBJECT]] = row, self._clocks.get(row[STREAM], self._idle)
        elif kind == events.FORGET_EVENT:
            self._events.pop(row[SUBJECT], None)
        elif kind == events.SYNC_STREAM:
            self._advance(HOST, self._clocks.pop(row[STREAM], self._idle), row[STREAM], row[TICK])
        elif kind == events.SYNC_DEVICE:
            self._synchronize_device(row[SUBJECT], row[TICK])
        elif kind in (events.WAIT, events.SYNC_EVENT) and row[SUBJECT] in self._events:
            record, clock = self._events[row[SUBJECT]]
            self._advance(row[STREAM], clock, record[STREAM], record[TICK])
            return record
        return None

    def _synchronize_device(self, device: int, tick: int) -> None:
        on_device = self._devices == device
        host = np.where(on_device, tick, self._host)
        for stream in [stream for stream in self._clocks if on_device[stream]]:
            np.maximum(host, self._clocks.pop(stream), out=host)  # It may have waited for another device.
        self._host = host
        self._horizons.clear()

    def _advance(self, waiter: int, clock: Clock, source: int, tick: int) -> None:
        merged = np.maximum(self._host if waiter == HOST else self._clocks.get(waiter, self._idle), clock)
        if merged.item(source) < tick:
            merged[source] = tick
        if waiter == HOST:
            self._host = merged
            self._horizons.clear()
        else:
            self._clocks[waiter] = merged
            self._horizons.pop(waiter, None)
