"""What the tap cannot see of torch.distributed: which rank is the root, and that the host polls a work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)

_NO_HINT, _ONLY_READS, _HOST_WAITS = range(3)  # As in operators.h.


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
    originals: dict[str, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def hint(value: int) -> Iterator[None]:
        feed.tap.native.hint(value)
        try:
            yield
        finally:
            feed.tap.native.hint(_NO_HINT)

    def host_has_waited(work: Any) -> None:
        """A work's event is private. Waiting for it again changes nothing, and shows it to the tap."""
        if type(work) is work_class:  # A subclass written in Python may do more than wait.
            with hint(_HOST_WAITS), contextlib.suppress(RuntimeError):  # The program asks for errors itself.
                originals["wait"](work)

    # pybind11 takes a Python attribute for a subclass's override, unless the innermost frame has the
    # method's name and `self`. So these call the originals directly, and not through `Patches.wrap`.

    def is_completed(self: Any) -> bool:
        if done := bool(originals["is_completed"](self)):
            feed.attempt(host_has_waited, self)
        return done

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = originals["wait"](self, *args, **kwargs)
        if _wait_blocks(args[0] if args else kwargs.get("timeout")):
            feed.attempt(host_has_waited, self)
        return result

    def broadcast(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with hint(_ONLY_READS if _is_root(self, args, kwargs) else _NO_HINT):
            return originals["broadcast"](self, *args, **kwargs)

    def reduce(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with hint(_NO_HINT if _is_root(self, args, kwargs) else _ONLY_READS):
            return originals["reduce"](self, *args, **kwargs)

    methods: tuple[tuple[Any, Callable[..., Any]], ...] = (
        (work_class, is_completed),
        (work_class, wait),
        (group_class, broadcast),
        (group_class, reduce),
    )
    for owner, method in methods:
        name = method.__name__
        originals[name] = getattr(owner, name)
        patches.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, never_compiled(method))
