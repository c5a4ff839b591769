"""The queues of the streams. Work that is held back, or that waits for such work, runs only when it must.

Whatever runs, all that it is ordered after has run before it. So each schedule is one that a GPU may take.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_gpucheck.device.simulator.holding.effects import Effects, Held, Passing
from pytest_gpucheck.device.simulator.holding.views import Values, View, stretch

Stream = tuple[int, int]  # The device and the handle.
Clock = dict[Stream, int]  # For each stream, the number of the last piece of work that comes before.
MAX_PENDING = 512  # With more, the oldest runs. A GPU's queues are not endless either.
MAX_BYTES = 1 << 30  # Of what pending work uses, since some of that is copied.
_UNWRITTEN = 0xFF  # As in native/holding.h.


@dataclass(eq=False)
class Work:
    stream: Stream
    site: int
    views: Sequence[View]
    run: Callable[[], object]
    drop: Callable[[], object] = lambda: None  # Until then its pages stay mapped.
    number: int = 0
    held: Held | None = None
    results: dict[View, Values | int] = field(default_factory=dict)  # What it wrote in its rehearsal.

    def keep_results(self) -> None:
        self.results = {view: view.read() for view in self.views if view.writes}


class Schedule:
    def __init__(self, effects: Effects, is_held: Callable[[int], bool]) -> None:
        self.pending: list[Work] = []
        self.is_held = is_held
        self._effects = effects
        self._count = self._bytes = 0
        self._clocks: defaultdict[Stream, Clock] = defaultdict(dict)
        self._events: dict[Hashable, Clock] = {}
        self._overwritten: list[tuple[View, Values | int]] | None = None  # During a rehearsal.

    # Order

    def record(self, stream: Stream, event: Hashable) -> None:
        self._events[event] = dict(self._clocks[stream])

    def wait(self, stream: Stream, event: Hashable) -> None:
        clock = self._clocks[stream]
        for other, number in self._events.get(event, {}).items():
            clock[other] = max(clock.get(other, 0), number)

    def finish_event(self, event: Hashable) -> None:
        self._finish(self._events.get(event, {}))

    def finish_stream(self, stream: Stream) -> None:
        self._finish(self._clocks[stream])

    def finish_device(self, device: int) -> None:
        for stream in [stream for stream in self._clocks if stream[0] == device]:
            self.finish_stream(stream)

    def finish_all(self) -> None:
        while self.pending:
            self._run_pending(self.pending[0])

    def behind(self) -> list[Stream]:
        """The streams that come after some pending work."""
        oldest = {work.stream: work for work in reversed(self.pending)}.values()
        return [one for one, clock in self._clocks.items() if any(_precedes(work, clock) for work in oldest)]

    # Work

    def delays(self, stream: Stream, site: int) -> bool:
        clock = self._clocks[stream]
        return self.is_held(site) or any(_precedes(work, clock) for work in self.pending)

    def run_now(self, work: Work, views_after: Callable[[], Sequence[View]] | None = None) -> None:
        """`views_after` includes its results, which have no address before it has run."""
        self.finish_stream(work.stream)
        work.number = self._count + 1
        self._run(work, views_after)

    @contextlib.contextmanager
    def rehearsal(self, views: Sequence[View]) -> Iterator[None]:
        """Inside, these views hold what they would if nothing had been held back. All writes are undone.

        The host needs the shapes of a kernel's results at once, and only running it tells them.
        """
        self._overwritten = []
        try:
            self.rehearse_with(views)
            yield
        finally:
            for view, values in reversed(self._overwritten):
                view.write(values)
            self._overwritten = None

    def rehearse_with(self, views: Sequence[View]) -> None:
        """For views that only the rehearsal itself brings to light."""
        assert self._overwritten is not None
        latest: dict[View, Values | int] = {}
        for work in self.pending:
            for written, values in work.results.items():
                if any(view.reads and view.meets(written.low, written.high) for view in views):
                    latest.pop(written, None)
                    latest[written] = values
        for view in dict.fromkeys([*latest, *(view for view in views if view.writes)]):
            self._overwritten.append((view, view.read()))
        for view, values in latest.items():
            view.write(values)

    def queue(self, work: Work) -> None:
        if self.is_held(work.site):
            known = {view: values for view, values in work.results.items() if not isinstance(values, int)}
            work.held = self._effects.hold(work.site, work.views, known)
        clock = self._clocks[work.stream]
        self._count += 1
        work.number = clock[work.stream] = self._count
        unordered = [one for one in self.pending if one.held and not _precedes(one, clock)]
        self.pending.append(work)
        self._bytes += _size(work)
        if any(_conflict(one, work) for one in unordered):  # This is its chance to come first.
            self._finish(clock)
        while len(self.pending) > MAX_PENDING or (self._bytes > MAX_BYTES and len(self.pending) > 1):
            self._run_pending(self.pending[0])

    def note_allocation(self, start: int, size: int) -> bool:
        """Returns whether pending work still uses these bytes."""
        users = [work for work in self.pending if any(v.meets(start, start + size) for v in work.views)]
        if self._overwritten is not None:
            block = stretch(start, size)
            self._overwritten.append((block, block.read() if users else _UNWRITTEN))
        for work in users:
            if work.held:
                work.held.is_reused = True
                self._keep_inputs(work, start, start + size)
        return bool(users)

    def _finish(self, clock: Clock) -> None:
        for work in [work for work in self.pending if _precedes(work, clock)]:
            self._run_pending(work)

    def _run_pending(self, work: Work) -> None:
        self.pending.remove(work)
        self._bytes -= _size(work)
        try:
            self._run(work)
        finally:
            work.drop()

    def _run(self, work: Work, views_after: Callable[[], Sequence[View]] | None = None) -> None:
        passed = [one for one in self.pending if one.held and one.number < work.number]
        seen = {}
        for view in work.views if passed else ():
            for one in passed if view.writes else ():
                self._keep_inputs(one, view.low, view.high)
            if view.reads and any(
                other.writes and other.conflicts(view) for one in passed for other in one.views
            ):
                seen[view] = view.read()
        with self._effects.watching(work.held):
            work.run()
        if passed and views_after:
            work.views = views_after()
        if passed := [one for one in passed if _conflict(one, work)]:
            passing = Passing(work.site, seen, {view: view.read() for view in work.views if view.writes})
            for one in passed:
                assert one.held
                one.held.note(passing)

    def _keep_inputs(self, work: Work, low: int, high: int) -> None:
        """Before something else writes there. An input that is still to be written has nothing to lose."""
        assert work.held
        for view in work.views:
            if view.reads and view.meets(low, high) and view not in work.held.inputs:
                to_write = (v for one in self.pending if one.number < work.number for v in one.results)
                if not any(view.conflicts(other) for other in to_write):
                    work.held.inputs[view] = view.read()


def _conflict(one: Work, other: Work) -> bool:
    return any(first.conflicts(second) for first in one.views for second in other.views)


def _precedes(work: Work, clock: Clock) -> bool:
    return work.number <= clock.get(work.stream, 0)


def _size(work: Work) -> int:
    return sum(view.size for view in work.views)
