"""What the tap cannot see of torch.distributed: which rank is the root, and that the host polls a work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from pytest_gpucheck.device.events import Hint
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches, as_override

SERVES = (Observer.rows,)


def _wait_blocks(timeout: object) -> bool:
    flag = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return bool(timeout) or flag.lower() in ("1", "y", "yes", "t", "true")


def _is_root(group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The second argument is the options, or the root's rank."""
    root = args[1] if len(args) > 1 else kwargs.get("opts", kwargs.get("root", 0))
    return bool(getattr(root, "rootRank", root) == group.rank())


def install(feed: Feed, patches: Patches) -> None:
    if not torch.distributed.is_available():
        return
    group_class: Any = torch.distributed.ProcessGroup
    work_class: Any = torch.distributed.Work
    wait_for = as_override("wait", work_class.wait)

    @contextlib.contextmanager
    def hint(value: int) -> Iterator[None]:
        feed.tap.native.hint(value)
        try:
            yield
        finally:
            feed.tap.native.hint(Hint.NO_HINT)

    def host_has_waited(work: Any) -> None:
        """A work's event is private. Waiting for it again changes nothing, and shows it to the tap."""
        if type(work) is work_class:  # A subclass written in Python may do more than wait.
            with (
                hint(Hint.HOST_WAITS),
                contextlib.suppress(RuntimeError),
            ):  # The program asks for errors itself.
                wait_for(work)

    def is_completed(original: Any, work: Any) -> bool:
        if done := bool(original(work)):
            feed.attempt(host_has_waited, work)
        return done

    def wait(original: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = original(work, *args, **kwargs)
        if _wait_blocks(args[0] if args else kwargs.get("timeout")):
            feed.attempt(host_has_waited, work)
        return result

    def broadcast(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with hint(Hint.ONLY_READS if _is_root(group, args, kwargs) else Hint.NO_HINT):
            return original(group, *args, **kwargs)

    def reduce(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with hint(Hint.NO_HINT if _is_root(group, args, kwargs) else Hint.ONLY_READS):
            return original(group, *args, **kwargs)

    patches.wrap(work_class, "is_completed", is_completed)
    patches.wrap(work_class, "wait", wait)
    patches.wrap(group_class, "broadcast", broadcast)
    patches.wrap(group_class, "reduce", reduce)
