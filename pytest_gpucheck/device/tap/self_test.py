"""The tap relies on internals of CPython and torch. If one changes, we say so and pass nothing as clean."""

from __future__ import annotations

import functools
import platform

import torch

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import events
from pytest_gpucheck.device.events import ROW, Event
from pytest_gpucheck.device.tap.tap import Tap


def _refuse(what: str) -> CannotStart:
    return CannotStart(
        f"the tap does not see {what} on torch {torch.__version__} and Python {platform.python_version()}. "
        "Install a newer pytest-gpucheck, or an older torch."
    )


@functools.cache
def the_tap() -> Tap:
    """The process's one, once it has passed the test on the host."""
    tap = Tap()
    _on_host(tap)
    return tap


def _on_host(tap: Tap) -> None:
    """Leaves CUDA uninitialised, since a test may want to fork."""
    tap.acquire()
    try:
        site = eval(compile("\n\nsite()", "self-test", "eval"), {"site": tap.native.current_site})
        if next(tap.frames(site), None) != ("self-test", 3, "<module>"):
            raise _refuse("Python's frames")
        before = tap.now()
        torch.ones(1, device="cpu")
        if tap.now() == before + 1:
            raise _refuse("operators")
    finally:
        tap.release()


def on_device(tap: Tap) -> None:
    """The tap must be open, and not logging."""
    batches: list[bytes] = []
    tap.start_log(batches.append)
    try:
        stream = torch.cuda.current_stream()
        torch.ones(1, device="cuda").neg()
        event = stream.record_event()
        stream.wait_event(event)
        event.synchronize()
        stream.synchronize()
        tap.drain()
    finally:
        tap.stop_log()
    seen = {Event(*row).kind for row in ROW.iter_unpack(b"".join(batches))}
    needed = {
        "accesses": {events.READ, events.WRITE},
        "allocations": {events.ALLOCATE, events.FREE},
        "waits": {events.RECORD, events.WAIT, events.SYNC_EVENT, events.SYNC_STREAM},
    }
    for what, kinds in needed.items():
        if not kinds <= seen:
            raise _refuse(what)
