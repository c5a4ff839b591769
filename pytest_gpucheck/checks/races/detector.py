"""Finds races in a sequence of events. It knows only numbers, and so serves real and simulated GPUs.

The native part finds the pairs that nothing orders. Here each is judged, and becomes a race or a doubt.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from pytest_gpucheck.checks.races import library
from pytest_gpucheck.checks.races.library import ANY, MAX_VIEWS, Judge
from pytest_gpucheck.checks.races.race import Doubt, Race, RuleName, Wait
from pytest_gpucheck.device import events, footprints
from pytest_gpucheck.device.events import HOST, ROW, Event, Layout
from pytest_gpucheck.device.footprints import Shape

MAX_RACES = 100  # With different lines, per test.
_MAX_DOUBTS = 10
_SURROUNDINGS = 400 * ROW.size
_PARTLY, _UNSEEN = (events.READ_SOME, events.WRITE_SOME), (events.UNSEEN_READ, events.UNSEEN)


def _event_at(address: int) -> Event:
    return Event._make(ROW.unpack(ctypes.string_at(address, ROW.size)))


class Detector:
    def __init__(self, layout_of: Callable[[int], Layout]) -> None:
        self.races: dict[tuple[object, ...], Race] = {}
        self.doubts: dict[tuple[int, int], Doubt] = {}
        self.undecided: set[str] = set()
        self.blind_spots: set[int] = set()  # Each is an operator's number.
        self.streams: set[int] = set()  # Those that used memory, and HOST if it used pinned memory.
        self._shape = functools.lru_cache(maxsize=1 << 16)(lambda layout: Shape.of(layout_of(layout)))
        self._library = library.load()
        self._native = self._library.new(_JUDGE, self)
        weakref.finalize(self, self._library.delete, self._native).atexit = False
        self._recent = b""  # The end of the earlier batches.
        self._first = 0  # The address of the batch that is being read.
        self._faults: list[BaseException] = []

    def feed(self, batch: bytes, devices: Sequence[int]) -> None:
        """`batch` holds packed rows, and `devices` the device of each stream in them."""
        count = len(devices)
        known, used = (ctypes.c_int32 * count)(*devices), (ctypes.c_bool * count)()
        self._library.prepare(self._native, known, used, count)
        self._first = position = ctypes.c_void_p.from_buffer(ctypes.c_char_p(batch)).value or 0
        while notice := self._library.feed(self._native, position, self._first + len(batch)):
            self._take_notice(_event_at(notice))
            position = notice + ROW.size
        self.streams.update(itertools.compress(range(count), used))
        self._recent = (self._recent + batch[-_SURROUNDINGS:])[-_SURROUNDINGS:]
        if self._faults:
            raise self._faults.pop()

    def layouts_in_use(self) -> list[int]:
        self._shape.cache_clear()
        numbers = library.Numbers()
        count = self._library.layouts(self._native, numbers)
        pairs: list[Race | Doubt] = [*self.races.values(), *self.doubts.values()]
        return [*numbers[:count], *(row.layout for pair in pairs for row in (pair.earlier, pair.later))]

    def _answer(self, *arguments: Any, question: str) -> object:
        """An error cannot pass through native code, so `feed` raises it afterwards."""
        try:
            return 0 if self._faults else getattr(self, f"_{question}")(*arguments)
        except BaseException as error:
            self._faults.append(error)
            return 0

    def _take_notice(self, notice: Event) -> None:
        def is_withdrawn(row: Event) -> bool:
            is_same_user = row.subject == notice.subject and row.stream == notice.stream
            return row.kind in _UNSEEN and is_same_user and row.tick >= notice.start

        if notice.kind == events.BLIND_SPOT:
            self.blind_spots.add(notice.op)
        else:
            self.doubts = {key: pair for key, pair in self.doubts.items() if not any(map(is_withdrawn, pair))}

    # Pairs

    def _conflict(self, earlier_at: int, later_at: int) -> bool:
        earlier, later = _event_at(earlier_at), _event_at(later_at)
        if not self._may_share_a_byte(earlier, later):
            return False
        if not (is_sure := self._surely_share_a_byte(earlier, later)):
            self._doubt(earlier, later)
        return is_sure

    def _span_of(self, layout: int) -> int:
        return self._shape(layout).span

    def _footprint(self, row: Event) -> tuple[int, Shape]:
        return row.start, self._shape(row.layout)

    def _may_share_a_byte(self, first: Event, second: Event) -> bool:
        if first.kind == second.kind == events.ATOMIC:
            return False
        try:
            return footprints.overlap(*self._footprint(first), *self._footprint(second))
        except footprints.TooHard:
            self.undecided.add("two views on different streams have strides too intricate to compare")
            return False

    def _surely_share_a_byte(self, first: Event, second: Event) -> bool:
        """For two that may."""
        if first.kind in _UNSEEN or second.kind in _UNSEEN:
            return False
        part, other = (first, second) if first.kind in _PARTLY else (second, first)
        if part.kind not in _PARTLY:
            return True
        return other.kind not in _PARTLY and footprints.covers(
            *self._footprint(other), *self._footprint(part)
        )

    def _forgot(self) -> None:
        self.undecided.add(f"a stream used over {MAX_VIEWS} views of a shared tensor between two waits")

    # Results

    def _race(self, earlier_at: int, later_at: int, free_at: int | None, kept_for: Any, count: int) -> None:
        earlier, later = _event_at(earlier_at), _event_at(later_at)
        free = _event_at(free_at) if free_at else None
        rule: RuleName = "host-race" if later.stream == HOST and not free else "stream-race"
        blamed = later
        if free and later.kind == events.ALLOCATE:
            rule, blamed = "reuse-race", free
        key = (rule, blamed.site, earlier.site)
        if earlier.kind in _UNSEEN or later.kind in _UNSEEN:
            self._doubt(earlier, blamed)
        elif key in self.races:
            self.races[key].count += 1
        elif len(self.races) < MAX_RACES:
            race = self.races[key] = Race(rule, earlier, later, free, tuple(kept_for[:count]))
            race.stale_wait = self._last_wait(later.stream, earlier.stream)
            race.reversed_wait = self._last_wait(earlier.stream, later.stream, earlier.tick)
            race.other_wait = self._last_wait(later.stream, ANY, earlier.tick)
            race.host_wait = self._last_wait(HOST, ANY, earlier.tick)
            before = self._recent + ctypes.string_at(self._first, later_at + ROW.size - self._first)
            race.surroundings = list(map(Event._make, ROW.iter_unpack(before[-_SURROUNDINGS:])))
        else:
            self.undecided.add(f"only the first {MAX_RACES} different races of a test are reported")

    def _doubt(self, earlier: Event, later: Event) -> None:
        key = earlier.site, later.site
        if key not in self.doubts and len(self.doubts) < _MAX_DOUBTS:
            self.doubts[key] = Doubt(earlier, later)

    def _last_wait(self, waiter: int, source: int, after: int = 0) -> Wait | None:
        if not (address := self._library.last_wait(self._native, waiter, source)):
            return None
        wait, record = _event_at(address), _event_at(address + ROW.size)
        return Wait(wait, record if record.tick else None) if wait.tick > after else None


_JUDGE = Judge(
    *(kind(functools.partial(Detector._answer, question=name)) for name, kind, *_ in Judge._fields_)
)
