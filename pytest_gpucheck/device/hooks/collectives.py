"""What the tap cannot see of torch.distributed: which rank is the root, and when the host waits."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from pytest_gpucheck.device.distributed import methods
from pytest_gpucheck.device.events import HOST, SYNC_STREAM, Hint
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def _only_reads(name: str, group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name not in ("broadcast", "reduce"):
        return False
    root = args[1] if len(args) > 1 else kwargs.get("opts", kwargs.get("root", 0))  # The options, or a rank.
    return bool(getattr(root, "rootRank", root) == group.rank()) == (name == "broadcast")


class _Hooks:
    def __init__(self, feed: Feed, patches: Patches) -> None:
        self._feed, self._patches = feed, patches
        self._barriers: weakref.WeakSet[Any] = weakref.WeakSet()  # Their works.
        self._streams: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()  # By group.
        self._works: weakref.WeakKeyDictionary[Any, Any] | None = None  # By the future of their result.

    def install(self) -> None:
        group_class, work_class = torch.distributed.ProcessGroup, torch.distributed.Work
        for name in methods.call_names(group_class):
            methods.watch(self._patches, group_class, name, functools.partial(self._call, name))
        methods.watch(self._patches, group_class, "shutdown", self._shutdown)
        methods.watch(self._patches, work_class, "wait", self._wait)
        methods.watch(self._patches, work_class, "is_completed", self._is_completed)
        methods.watch(self._patches, work_class, "get_future_result", self._get_future_result)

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
        with (
            self._hint(Hint.ONLY_READS)
            if _only_reads(name, group, args, kwargs)
            else contextlib.nullcontext()
        ):
            work = original(*args, **kwargs)
        if (stream := take_stream()) != HOST:
            self._streams.setdefault(group, set()).add(stream)
        if name == "barrier" and work:
            self._barriers.add(work)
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
        if not (work in self._barriers or methods.wait_holds_host(*args, **kwargs)):
            return original(*args, **kwargs)
        with self._hint(Hint.HOST_WAITS):
            return original(*args, **kwargs)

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
        with contextlib.suppress(RuntimeError):  # The program asks for errors itself.
            work.get_future()  # Gloo's sends and receives have none, and each wait takes a further message.
            with self._hint(Hint.HOST_WAITS):
                work.wait()


def install(feed: Feed, patches: Patches) -> None:
    if torch.distributed.is_available():
        _Hooks(feed, patches).install()
