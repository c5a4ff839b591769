"""A process group's streams, and the work on them, with the records and waits that ProcessGroupNCCL makes.

A transfer reads its inputs when it is queued, and writes its outputs once something is ordered after it.
So a rank blocks only where it needs a peer's data.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.distributed import calls, methods
from pytest_gpucheck.device.simulator import shadow
from pytest_gpucheck.device.simulator.distributed import host, mailbox
from pytest_gpucheck.device.simulator.distributed.bindings import c10d, replace_method
from pytest_gpucheck.device.simulator.distributed.stalls import Wait
from pytest_gpucheck.device.simulator.distributed.transport import Transfer
from pytest_gpucheck.device.simulator.holding.bridge import Bridge
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C, cuda, replace_bindings
from pytest_gpucheck.device.unobserved import unobserved

_SUCCESS = 0  # Of c10d's WorkResult.
_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()


def is_on_default_stream(device: torch.device) -> bool:
    """If so, we take it that what this stream waits for holds up the rank's later calls too."""
    return not cuda.current_stream(device).cuda_stream


class Lane:
    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self.stream = cuda.Stream(device, priority)
        self._pending: deque[Transfer] = deque()
        self._lock = threading.RLock()
        self.shelves: list[object] = []  # The stashes of works that nobody has waited for.
        _lanes.add(self)

    def follow_caller(self) -> None:
        """The tap takes this wait, the first in the operator, to name the collective's stream."""
        self.stream.wait_event(cuda.current_stream(self.stream.device).record_event())

    def queue(
        self, begin: Callable[[], Transfer], uses: Sequence[Tensor], writes: Sequence[Tensor]
    ) -> Transfer:
        __tracebackhide__ = True
        with host.behind_the_scenes():
            needed = list(map(host.addresses, uses))
            for earlier in list(self._pending):
                if any(a.start < b.stop and b.start < a.stop for a in earlier.writes for b in needed):
                    self.complete(earlier, Wait(is_firm=False))
            with self._lock:
                transfer = begin()
                shadow.define(writes)
                transfer.writes = list(map(host.addresses, writes))
                self._pending.append(transfer)
            self.is_done(transfer)
        return transfer

    def complete(self, last: Transfer | None = None, wait: Wait = Wait()) -> None:  # noqa: B008
        """Up to `last`, or all. Other threads can queue more while this one waits."""
        __tracebackhide__ = True
        while not (last and last.is_over) and (first := self._first()):
            try:
                first.wait(wait._replace(numbers=first.numbers))
                with self._lock, host.behind_the_scenes():
                    if not first.has_arrived() and wait.only_polls:
                        return
                    if not first.is_over:
                        self._pending.popleft().is_over = True
                        first.complete()
            except torch.distributed.DistBackendError as error:
                first.error = str(error)
                self.cancel(first.error)
                raise
        if last and last.error:
            raise torch.distributed.DistBackendError(last.error)

    def is_done(self, transfer: Transfer) -> bool:
        """Completes what needs no waiting."""
        with self._lock:
            while self._pending and self._pending[0].has_arrived():
                self.complete(self._pending[0])
            return transfer.is_over

    def cancel(self, error: str) -> None:
        with self._lock:
            while self._pending:
                transfer = self._pending.popleft()
                transfer.is_over, transfer.error = True, error

    def _first(self) -> Transfer | None:
        with self._lock:
            return self._pending[0] if self._pending else None


class Work(c10d.Work):  # type: ignore[misc,name-defined]
    def __init__(
        self, lane: Lane, transfer: Transfer, stream: Any, outputs: Sequence[Tensor], stash: Sequence[Tensor]
    ) -> None:
        """`stash` is kept from the allocator until someone waits."""
        super().__init__()
        self.numbers: tuple[int, ...] = ()  # Of the calls that a wait for it waits for.
        self._lane, self._transfer, self._stream = lane, transfer, stream
        self._outputs, self._stash = list(outputs), list(stash)
        self._end = stream.record_event()
        self.after_wait: Callable[[], object] = lambda: None
        self._future = torch.futures.Future(devices=[stream.device])  # type: ignore[var-annotated]
        with cuda.stream(stream), host.no_modes():
            self._future.set_result(self._outputs)

    def synchronize(self, timeout: timedelta | None = None) -> None:
        __tracebackhide__ = True
        device = self._stream.device
        current, numbers = cuda.current_stream(device), self.numbers
        current.wait_event(self._end)  # First: it may join a capture.
        waiter = None if numbers and methods.wait_holds_host(timeout) else current
        if numbers and cuda.is_current_stream_capturing():
            native.capture_call(lambda: calls.announce_wait(numbers, waiter), [])
        else:
            calls.announce_wait(numbers, waiter)
        self._lane.complete(self._transfer, Wait((), not waiter or is_on_default_stream(device), timeout))
        if Bridge.current and methods.wait_holds_host(timeout):
            with unobserved():
                self._end.synchronize()
        self._stash.clear()

    block_current_stream = synchronize

    def wait(self, timeout: timedelta | None = None) -> bool:
        __tracebackhide__ = True
        self.synchronize(timeout)
        self.after_wait()
        return True

    def is_completed(self) -> bool:
        with unobserved():  # NCCL's query is not traced either.
            if not self._lane.is_done(self._transfer):
                self._lane.complete(self._transfer, Wait(only_polls=True))
            return self._transfer.is_over and bool(self._end.query())

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return list(self._outputs)

    def get_future(self) -> Any:
        if _asked.only_who:
            _asked.work = self
        else:
            # Callbacks run at once, and so do their kernels. A backward pass waits for them in the end.
            self._lane.complete(self._transfer, Wait(is_firm=C._current_graph_task_id() >= 0))
        return self._future

    def get_future_result(self) -> Any:
        self._lane.complete(self._transfer, Wait(is_firm=False))
        future = torch.futures.Future()  # type: ignore[var-annotated]
        future.set_result(_SUCCESS)
        return future

    def __del__(self) -> None:
        """Where nobody waits, NCCL's watchdog keeps the tensors, and the group's next call frees them."""
        with contextlib.suppress(Exception):  # As the interpreter exits.
            if self._stash:
                keep_for(self._stream, self._stash)
                shelf = C.Future([])  # Like NCCL's, it is native, so a search for leaks blames nobody.
                shelf.set_result(self._stash)
                self._lane.shelves.append(shelf)


def keep_for(stream: Any, tensors: Sequence[Tensor]) -> None:
    with host.no_modes():
        for tensor in tensors:
            tensor.record_stream(stream)


class _Asked(threading.local):
    only_who = False
    work: Work | None = None


_asked = _Asked()


class _Holder(c10d.ProcessGroup):  # type: ignore[misc,name-defined]
    """C++ keeps a Work written in Python alive only if a process group written in Python returned it."""

    work: Work | None = None

    def barrier(self, options: object) -> Work | None:
        work, self.work = self.work, None
        return work


def handle_of(work: Work) -> Any:
    """What the program gets."""
    holder = _Holder(0, 1)
    holder.work = work
    return c10d.ProcessGroup.barrier(holder, c10d.BarrierOptions())


def _behind(handle: Any) -> Work | None:
    """A handle passes on only `wait` and `get_future`, so the latter tells whose it is."""
    if type(handle) is not c10d.Work:
        return None
    _asked.only_who, _asked.work = True, None
    try:
        handle.get_future()
    except RuntimeError:  # Another backend's, which has no future.
        pass
    finally:
        _asked.only_who = False
    work, _asked.work = _asked.work, None
    return work


def _pass_on(name: str) -> None:
    def method(original: Any, handle: Any) -> Any:
        __tracebackhide__ = True
        return getattr(work, name)() if (work := _behind(handle)) else original(handle)

    replace_method(c10d.Work, name, method)


def install() -> None:
    synchronize_device = C._accelerator_synchronizeDevice

    def synchronize(index: int) -> None:
        __tracebackhide__ = True
        if _lanes:
            calls.announce_wait(None, None)
        for lane in list(_lanes):
            if lane.stream.device_index == index:
                lane.complete()
        synchronize_device(index)

    replace_bindings({"_accelerator_synchronizeDevice": synchronize})
    for name in (
        "is_completed",
        "is_success",
        "result",
        "synchronize",
        "block_current_stream",
        "get_future_result",
    ):
        _pass_on(name)
    os.register_at_fork(after_in_child=_lanes.clear)
    os.register_at_fork(after_in_child=mailbox.close_in_fork)
