"""Streams that take turns cannot race, and telling that takes a look at only a few of their events."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_gpucheck.checks.races.clocks import Clocks
from pytest_gpucheck.device.events import ALLOCATE, BLIND_SPOT, HOST, RECORD, ROW, Event

ROWS = np.dtype(list(zip(Event._fields, ROW.format, strict=True)))  # NumPy's view of packed events.


class Turns:
    def __init__(self) -> None:
        self._clocks = Clocks()
        self._last_access: dict[int, int] = {}  # Each stream's tick.

    def are_kept(self, batch: bytes | bytearray, devices: Sequence[int]) -> bool:
        """Whether every access and allocation follows all earlier accesses. Give it each row once."""
        self._clocks.know_streams(devices)
        rows = np.frombuffer(batch, ROWS)
        kinds = rows["kind"]
        (uses,) = (kinds <= ALLOCATE).nonzero()
        (begins,) = np.diff(rows["stream"][uses], prepend=-1).nonzero()
        ticks = np.where(kinds[uses] < ALLOCATE, rows["tick"][uses], 0)
        # By the first row of each turn: its last tick.
        turns = dict(zip(uses[begins].tolist(), np.maximum.reduceat(ticks, begins).tolist(), strict=True))
        for index in sorted([*turns, *(kinds >= RECORD).nonzero()[0].tolist()]):
            row = Event._make(ROW.unpack_from(batch, index * ROW.size))
            if row.kind == BLIND_SPOT:
                return False
            if index not in turns:
                self._clocks.apply(row)
            elif not self._takes_turn(row.stream, turns[index]):
                return False
        return True

    def _takes_turn(self, stream: int, last_tick: int) -> bool:
        horizons = self._clocks.horizons(stream)
        if stream != HOST:
            self._last_access[stream] = max(self._last_access.get(stream, 0), last_tick)
        return all(tick <= horizons[other] or other == stream for other, tick in self._last_access.items())
