"""Lets the tap leave out views and other composites, for as long as nobody else observes operators.

torch reports an operator to all of its observers or to none. The tap notices a further observer at the next
operator that it does see, which is too late for the composites before that. So we watch for torch's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_gpucheck.instrument.patches import Patches


class _State:
    is_shared = False
    leave_out: Callable[[bool], object] = bool  # The tap's switch, while it sees operators.


def report_all() -> None:
    """Call it before another observer of operators starts. It holds for the rest of the process."""
    _State.is_shared = True
    _State.leave_out(False)


@contextlib.contextmanager
def left_out(switch: Callable[[bool], object]) -> Iterator[None]:
    with Patches() as patches:
        # Every kind of profiler makes its configuration first.
        patches.wrap(torch._C._profiler.ProfilerConfig, "__init__", _before_observer)
        patches.wrap(torch.profiler.ExecutionTraceObserver, "start", _before_observer)
        _State.leave_out = switch
        switch(not _State.is_shared)
        try:
            yield
        finally:
            switch(False)
            _State.leave_out = bool


def _before_observer(original: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    report_all()
    return original(*args, **kwargs)
