"""What the tap cannot see of torch.distributed: which rank is the root, and when the host waits."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from pytest_gpucheck.device.distributed import calls, methods
from pytest_gpucheck.device.events import HOST, RECORD, SYNC_EVENT, SYNC_STREAM, WAIT, Hint
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.tap.tap import Tap
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def _only_reads(name: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name not in ("broadcast", "reduce"):
        return False
    root = args[1] if len(args) > 1 else kwargs.get("opts", kwargs.get("root", 0))  # The options, or a rank.
    return bool(getattr(root, "rootRank", root) == group.rank()) == (name == "broadcast")


class _WorkEvents:
    """Events of our own that stand in for those of the works, with a backend that hides its waits.

    Since torch 2.16, a wait for a work that is done already calls nothing that the tap hears.
    """

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._devices: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By work.
        self._latest_stream = HOST

    def after_call(self, name: str, group: Any, work: Any, stream: int) -> None:
        """`stream` is that of an asynchronous collective, or HOST."""
        if stream != HOST:
            self._latest_stream = stream
        if name != "barrier" or not calls.is_nccl(group):
            self._record(work, stream)
        elif work:
            self._record(work, self._tap.current_stream())
        else:
            self._tap.log(SYNC_STREAM, self._tap.current_stream())

    def after_batch(self, work: Any) -> None:
        self._record(work, self._latest_stream)

    def wait(self, work: Any, holds_host: bool) -> None:
        if work in self._devices and holds_host:
            self._tap.log(SYNC_EVENT, HOST, id(work))
        elif work in self._devices:
            self._tap.log(WAIT, self._tap.stream_id(torch.cuda.current_stream(self._devices[work])), id(work))

    def _record(self, work: Any, stream: int) -> None:
        if work and stream != HOST:
            self._tap.log(RECORD, stream, id(work))
            self._devices[work] = self._tap.stream(stream).device


class _Hooks:
    def __init__(self, feed: Feed, patches: Patches) -> None:
        self._feed, self._patches = feed, patches
        self._barriers: weakref.WeakSet[Any] = weakref.WeakSet()  # Their works.
        self._streams: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()  # By group.
        self._works: weakref.WeakKeyDictionary[Any, Any] | None = None  # By the future of their result.
        backend = getattr(torch.distributed, "ProcessGroupNCCL", object)
        self._hides_waits = not feed.simulated and backend.__name__ == "ProcessGroupNCCL2"
        self._events = _WorkEvents(feed.tap)

    def install(self) -> None:
        group_class, work_class = torch.distributed.ProcessGroup, torch.distributed.Work
        for name in methods.call_names(group_class):
            methods.watch(self._patches, group_class, name, functools.partial(self._call, name))
        methods.watch(self._patches, group_class, "shutdown", self._shutdown)
        methods.watch(self._patches, work_class, "wait", self._wait)
        methods.watch(self._patches, work_class, "is_completed", self._is_completed)
        methods.watch(self._patches, work_class, "get_future_result", self._get_future_result)
        if self._hides_waits:
            self._feed.tap.native.nccl_hides_waits()
            methods.watch(self._patches, group_class, "_end_coalescing", self._end_batch)

    @contextlib.contextmanager
    def _hint(self, value: Hint) -> Iterator[None]:
        self._feed.tap.native.hint(value)
        try:
            yield
        finally:
            self._feed.tap.native.hint(Hint.NO_HINT)

    def _call(self, name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        take_stream = self._feed.tap.native.take_collective_stream
        take_stream()
        with self._hint(Hint.ONLY_READS if _only_reads(name, group, args, kwargs) else Hint.FROM_PYTHON):
            work = original(*args, **kwargs)
        if (stream := take_stream()) != HOST:
            self._streams.setdefault(group, set()).add(stream)
        if name == "barrier" and work:
            self._barriers.add(work)
        if self._hides_waits:
            self._feed.attempt(self._events.after_call, name, group, work, stream)
        return work

    def _end_batch(self, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        work = original(*args, **kwargs)
        self._feed.attempt(self._events.after_batch, work)
        return work

    def _shutdown(self, original: Any, group: Any) -> None:
        """NCCL waits for the group's collectives, on no stream or event of torch's."""
        __tracebackhide__ = True
        original()
        for stream in self._streams.pop(group, ()):
            self._feed.tap.log(SYNC_STREAM, stream)

    def _wait(self, original: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Where it holds the host, it only polls the work's event."""
        __tracebackhide__ = True
        holds_host = work in self._barriers or methods.wait_holds_host(*args, **kwargs)
        with self._hint(Hint.HOST_WAITS) if holds_host else contextlib.nullcontext():
            answer = original(*args, **kwargs)
        self._feed.attempt(self._events.wait, work, holds_host)
        return answer

    def _is_completed(self, original: Any, work: Any) -> bool:
        __tracebackhide__ = True
        if is_completed := bool(original()):
            self._feed.attempt(self._host_has_waited, work)
        return is_completed

    def _get_future_result(self, original: Any, work: Any) -> Any:
        __tracebackhide__ = True
        future = original()
        if self._works is None:  # Few programs get here, and the others' futures stay as they are.
            self._works = weakref.WeakKeyDictionary()
            for name in ("wait", "done"):
                self._patches.wrap(torch._C.Future, name, self._ask_future)
        self._works[future] = work
        return future

    def _ask_future(self, original: Any, future: Any) -> Any:
        __tracebackhide__ = True
        answer = original(future)
        if answer is not False and self._works and (work := self._works.pop(future, None)):
            self._feed.attempt(self._host_has_waited, work)
        return answer

    def _host_has_waited(self, work: Any) -> None:
        """A work's event is private. Waiting for it again shows it to the tap."""
        self._events.wait(work, holds_host=True)
        with contextlib.suppress(RuntimeError):  # The program asks for errors itself.
            work.get_future()  # Gloo's sends and receives have none, and each wait takes a further message.
            with self._hint(Hint.HOST_WAITS):
                work.wait()


def install(feed: Feed, patches: Patches) -> None:
    if torch.distributed.is_available():
        _Hooks(feed, patches).install()
