"""What it does to the values that later work has passed work that was held back."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pytest_gpucheck.device.events import HOST, ROW, WRITE, WRITE_SOME, Event
from pytest_gpucheck.device.holding import Difference, Effect, Overtaking
from pytest_gpucheck.device.simulator.distributed.host import behind_the_scenes
from pytest_gpucheck.device.simulator.holding.views import Values, View
from pytest_gpucheck.device.tap.tap import Tap

_PASSINGS_PER_SITE = 4  # That one piece of held work remembers.
_MAX_WINDOW_BYTES = 256 << 20
_MAX_HOST_ACCESSES = 100_000


@dataclass(frozen=True)
class Passing:
    site: int
    seen: dict[View, Values]
    left: dict[View, Values]


@dataclass(eq=False)
class Held:
    site: int
    views: Sequence[View]
    queued: int  # The tap's tick.
    results: dict[View, Values]  # What it writes in the program's order, where that is known.
    inputs: dict[View, Values] = field(default_factory=dict)  # As they were before anything passed.
    passings: dict[int, list[Passing]] = field(default_factory=dict)  # By site.
    is_reused: bool = False

    def note(self, passing: Passing) -> None:
        if len(known := self.passings.setdefault(passing.site, [])) < _PASSINGS_PER_SITE:
            known.append(passing)


@dataclass(frozen=True)
class _Window:
    """While a copy was held back, the host was free to use its pinned memory."""

    site: int
    view: View
    ticks: range
    change: tuple[Values, Values] | None  # What the memory held before, and after.


@dataclass(frozen=True)
class _HostAccess:
    event: Event
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int


class Effects:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._found: dict[tuple[int, int, bool], Difference | None] = {}
        self._windows: list[_Window] = []
        self._window_bytes = 0
        self._host_accesses: list[_HostAccess] = []
        self._copies: list[tuple[int, int]] = []  # The tick and the block of each use of pinned memory.

    def hold(self, site: int, views: Sequence[View], results: dict[View, Values]) -> Held:
        # The host passes without a word, so what it may overwrite is kept at once.
        return Held(
            site, views, self._tap.now(), results, {v: v.read() for v in views if v.is_pinned and v.reads}
        )

    @contextlib.contextmanager
    def watching(self, held: Held | None) -> Iterator[None]:
        """Around the work, when it runs at last."""
        if not held:
            yield
            return
        passings = [passing for known in held.passings.values() for passing in known]
        for passing in passings:
            for view, expected in held.inputs.items():
                for other in passing.left:
                    self._compare(held, passing, "earlier reads", view, other, view.read(), expected)
        pinned = {
            view: held.inputs[view] if view.reads else view.read() for view in held.views if view.is_pinned
        }
        yield
        if passings:
            # Another race may have changed this work's inputs, and so hidden what this one does.
            written = {view: view.read() for view in held.results}
            for values in (held.results, written):
                for view, content in values.items():
                    view.write(content)
                self._compare_writes(held, passings)
        for view, before in pinned.items():
            after = view.read()
            differs = not np.array_equal(before, after)
            self._window_bytes += differs * 2 * view.size
            if not differs or self._window_bytes <= _MAX_WINDOW_BYTES or not self._windows:
                ticks = range(held.queued, self._tap.now())
                self._windows.append(_Window(held.site, view, ticks, (before, after) if differs else None))

    def rows(self, batch: bytes) -> None:
        for event in map(Event._make, ROW.iter_unpack(batch)):
            if event.kind <= WRITE_SOME and (layout := self._tap.layout(event.layout)).device < 0:
                if event.stream != HOST:
                    bisect.insort(self._copies, (event.tick, event.subject))
                elif len(self._host_accesses) < _MAX_HOST_ACCESSES and not layout.part:
                    access = _HostAccess(event, layout.sizes, layout.strides, layout.item_size)
                    self._host_accesses.append(access)

    def overtakings(self) -> list[Overtaking]:
        found = dict(self._found)
        accesses = sorted(self._host_accesses, key=lambda access: access.event.tick)
        ticks = [access.event.tick for access in accesses]
        for window in list(self._windows):
            latest = bisect.bisect(self._copies, (window.ticks.start, 0))
            block = self._copies[latest - 1][1] if latest else None
            first, last = (bisect.bisect(ticks, tick) for tick in (window.ticks.start, window.ticks.stop))
            for access in accesses[first:last]:
                key = window.site, access.event.site, False
                if access.event.subject == block and not found.get(key):
                    found[key] = _on_the_host(window, access)
        return [Overtaking(*key, difference) for key, difference in found.items()]

    def _compare_writes(self, held: Held, passings: list[Passing]) -> None:
        for passing in passings:
            self._found.setdefault((held.site, passing.site, held.is_reused), None)
            for written in (view for view in held.views if view.writes):
                for view, seen in passing.seen.items():
                    self._compare(held, passing, "later reads", view, written, seen, None)
                for view, left in passing.left.items():
                    self._compare(held, passing, "earlier leaves", view, written, None, left)

    def _compare(
        self,
        held: Held,
        passing: Passing,
        effect: Effect,
        view: View,
        other: View,
        found: Values | None,
        expected: Values | None,
    ) -> None:
        """None stands for what the view holds now."""
        key = held.site, passing.site, held.is_reused
        if not self._found.get(key) and view.meets(other.low, other.high):
            found, expected = (view.read() if values is None else values for values in (found, expected))
            self._found[key] = _difference(effect, view, other, found, expected)


def _on_the_host(window: _Window, access: _HostAccess) -> Difference | None:
    view, writes = window.view, access.event.kind >= WRITE
    if not window.change or not (writes or view.writes):
        return None
    before, after = window.change
    used = View(view.base, view.base + access.event.start, access.sizes, access.strides, access.item_size)
    if not view.meets(used.low, used.high):
        return None
    if writes:
        return _difference("earlier leaves" if view.writes else "earlier reads", view, used, after, before)
    return _difference("later reads", view, used, before, after)


def _difference(
    effect: Effect, view: View, other: View, found: Values, expected: Values
) -> Difference | None:
    """The first among the elements that the two views share."""
    differs = np.asarray((found != expected).any(-1))
    if not (differs.any() and (differs := differs & view.shared_with(other)).any()):
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(differs), view.sizes)))
    return Difference(
        effect, view.dtype, view.sizes, index, *(_text(one[index], view) for one in (found, expected))
    )


def _text(element: Values, view: View) -> str:
    if view.dtype == "bool" or not hasattr(np, view.dtype):
        with behind_the_scenes(), contextlib.suppress(RuntimeError):  # Some types have no value in Python.
            return str(torch.frombuffer(bytearray(element), dtype=getattr(torch, view.dtype)).item())
        return f"0x{bytes(element)[::-1].hex()}"
    return str(np.frombuffer(bytes(element), view.dtype)[0])
