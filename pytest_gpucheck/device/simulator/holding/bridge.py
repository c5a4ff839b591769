"""Connects the schedule to the simulator's streams, allocator and kernels (native/holding.cpp)."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar

from pytest_gpucheck.device.holding import Overtaking
from pytest_gpucheck.device.simulator.holding.effects import Effects
from pytest_gpucheck.device.simulator.holding.schedule import Schedule, Work
from pytest_gpucheck.device.simulator.holding.views import View
from pytest_gpucheck.device.simulator.library import c_function, native
from pytest_gpucheck.device.tap.tap import Tap
from pytest_gpucheck.instrument.dynamo import never_compiled

# A GPU gets on by itself, and a program may rely on that, as when it polls pinned memory.
_IDLE_SECONDS = 20

# As Scheduler in native/holding.cpp.
_CALLBACKS = {
    "record": CFUNCTYPE(None, c_int, c_int64, c_void_p),
    "wait": CFUNCTYPE(None, c_int, c_int64, c_void_p),
    "finish_event": CFUNCTYPE(None, c_void_p),
    "finish_stream": CFUNCTYPE(None, c_int, c_int64),
    "finish_device": CFUNCTYPE(None, c_int),
    "is_needed": CFUNCTYPE(c_bool, c_void_p, c_size_t),
    "kernel": CFUNCTYPE(None, c_void_p, c_int, c_int64, c_bool),
}
_start = c_function("holding_start", None, c_void_p)
_stop = c_function("holding_stop", None)
_set_behind = c_function("holding_set_behind", None, c_void_p, c_size_t)
_prefer = c_function("holding_prefer", None, c_void_p)
_describe = c_function("holding_describe", c_size_t, c_void_p, POINTER(POINTER(c_int64)))
_keep = c_function("holding_keep", c_void_p, c_void_p)
_drop = c_function("holding_drop", None, c_void_p)
_keep_pages = c_function("holding_keep_pages", c_void_p, c_void_p)
_drop_pages = c_function("holding_drop_pages", None, c_void_p)
_fail = c_function("holding_fail", None, c_char_p)
_without_gil = ctypes.CDLL(native.__spec__.origin)
_run = CFUNCTYPE(c_bool, c_void_p)(("gpucheck_holding_run", _without_gil))
_run_later = CFUNCTYPE(None, c_void_p)(("gpucheck_holding_run_later", _without_gil))


def _answer(name: str, *arguments: Any) -> Any:
    """A fault of ours ends the holding, and the test goes on."""
    if not (bridge := Bridge.current):
        return True
    with bridge.entered():
        try:
            return getattr(bridge, f"_{name}")(*arguments)
        except Exception as error:
            bridge.fault = bridge.fault or error
            bridge.schedule.is_held = lambda site: False
            bridge.schedule.finish_all()
        except BaseException as error:  # Such as Ctrl-C, which cannot pass through C++.
            fail_later(error)
    return True


never_compiled(_answer, callees=True)
_callbacks = [kind(functools.partial(_answer, name)) for name, kind in _CALLBACKS.items()]


def fail_later(error: BaseException) -> None:
    """As on a GPU, where a later call reports what went wrong in queued work."""
    _fail(f"{type(error).__name__}: {error}".encode(errors="replace"))


class Bridge:
    # While there is one, work that is not an operator's kernel must go through it too.
    current: ClassVar[Bridge | None] = None

    def __init__(self, tap: Tap, is_held: Callable[[int], bool]) -> None:
        self.fault: Exception | None = None  # One of ours, after which nothing is held back.
        self._tap = tap
        self._effects = Effects(tap)
        self.schedule = Schedule(self._effects, functools.cache(is_held))
        self._lock = threading.RLock()
        self._entries = 0
        self._closed = threading.Event()
        Bridge.current = self
        _start((c_void_p * len(_callbacks))(*(ctypes.cast(one, c_void_p) for one in _callbacks)))
        _thread.start_new_thread(self._get_on_when_idle, ())  # Unknown to `threading.enumerate`.

    def rows(self, batch: bytes) -> None:
        """The tap's, which tell what the host does to pinned memory."""
        self._effects.rows(batch)

    def overtakings(self) -> list[Overtaking]:
        """So far. One is known once the work that was held back has run."""
        return self._effects.overtakings()

    def close(self) -> None:
        """Runs what is left."""
        self._closed.set()
        if Bridge.current is self:
            self.finish_all()
            _stop()
            Bridge.current = None

    # For work that is not an operator's kernel

    @contextlib.contextmanager
    def entered(self) -> Iterator[Schedule]:
        with self._lock:
            self._entries += 1
            try:
                yield self.schedule
            finally:
                numbers = [number for stream in self.schedule.behind() for number in stream]
                _set_behind((c_int64 * len(numbers))(*numbers), len(numbers) // 2)

    def finish_all(self) -> None:
        if Bridge.current is self:
            _answer("finish_all")

    def site(self) -> int:
        return int(self._tap.native.current_site())

    def work(self, stream: tuple[int, int], views: Sequence[View], action: Callable[[], object]) -> Work:
        def run() -> None:
            try:
                action()
            except Exception as error:
                fail_later(error)

        def drop() -> None:
            for one in pages:
                _drop_pages(one)

        pages = [_keep_pages(view.base) for view in views]
        return Work(stream, self.site(), views, run, drop)

    def queue(self, work: Work) -> None:
        for view in work.views if self.schedule.is_held(work.site) else ():
            _prefer(view.base)
        self.schedule.queue(work)

    # For C++

    def _record(self, device: int, stream: int, event: int) -> None:
        self.schedule.record((device, stream), event)

    def _wait(self, device: int, stream: int, event: int) -> None:
        self.schedule.wait((device, stream), event)

    def _finish_event(self, event: int) -> None:
        self.schedule.finish_event(event)

    def _finish_stream(self, device: int, stream: int) -> None:
        self.schedule.finish_stream((device, stream))

    def _finish_device(self, device: int) -> None:
        self.schedule.finish_device(device)

    def _finish_all(self) -> None:
        self.schedule.finish_all()

    def _is_needed(self, start: int, size: int) -> bool:
        return self.schedule.note_allocation(start, size)

    def _kernel(self, call: int, device: int, handle: int, can_wait: bool) -> None:
        schedule, stream, site = self.schedule, (device, handle), self.site()
        views = functools.partial(self._views, call)
        if not (can_wait and schedule.delays(stream, site)):
            if schedule.pending:
                schedule.run_now(Work(stream, site, views(), lambda: _run(call)), views)
            else:
                _run(call)
            return
        with schedule.rehearsal(views()):
            if not _run(call):
                return
            if not (later := _keep(call)):
                raise MemoryError("a kernel's arguments could not be kept")
            work = Work(stream, site, views(), lambda: _run_later(later), lambda: _drop(later))
            work.keep_results()
        self.queue(work)

    def _views(self, call: int) -> list[View]:
        first = POINTER(c_int64)()
        count = _describe(call, first)
        numbers, views = first[:count], []
        while numbers:
            base, start, device, dtype, item_size, reads, writes, rank = numbers[:8]
            sizes, strides = tuple(numbers[8 : 8 + rank]), tuple(numbers[8 + rank : 8 + 2 * rank])
            name = self._tap.native.dtype_name(dtype).decode()
            views.append(
                View(base, start, sizes, strides, item_size, name, device < 0, bool(reads), bool(writes))
            )
            del numbers[: 8 + 2 * rank]
        return views

    def _get_on_when_idle(self) -> None:
        entries = self._entries
        while not self._closed.wait(_IDLE_SECONDS):
            if entries == self._entries:
                self.finish_all()
            entries = self._entries
