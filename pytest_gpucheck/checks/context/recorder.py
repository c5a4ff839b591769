"""Takes snapshots of the switches, and hears the calls that change them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import BuiltinFunctionType, FrameType
from typing import Any, cast

import torch

from pytest_gpucheck.check import CannotStart
from pytest_gpucheck.checks.context.changes import History, Site, Snapshot, Switch
from pytest_gpucheck.device import simulator
from pytest_gpucheck.device.build import build
from pytest_gpucheck.device.dynamo import never_compiled
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.sources import origin_of

_USER_FRAMES = 6
_FRAMES_TO_EXIT = 6  # From a setter to the `__exit__` that called it, through torch's wrappers.


@functools.cache
def load_listener() -> Any:
    library = build("listener", Path(__file__).with_name("native"))
    spec = importlib.util.spec_from_file_location("gpucheck_listen", library)
    assert spec is not None
    return importlib.util.module_from_spec(spec).listen


def _builtin(dotted: str) -> BuiltinFunctionType | None:
    """None also for the simulator's stand-ins, which end in another of the built-in setters."""
    if dotted == "_cuda_set_sync_debug_mode" and simulator.is_installed():  # But for this one.
        from pytest_gpucheck.device.simulator.library import native

        return cast(BuiltinFunctionType, native.set_sync_debug_mode)
    found: Any = torch._C
    for name in dotted.split("."):
        found = getattr(found, name, None)
    found = getattr(found, "__func__", found)
    return found if isinstance(found, BuiltinFunctionType) else None


def site_of(frame: FrameType | None) -> Site:
    frames: list[tuple[str, int, str]] = []
    while frame and len(frames) < _USER_FRAMES:
        code = frame.f_code
        origin = origin_of(code.co_filename)
        if origin == "user":
            frames.append((code.co_filename, frame.f_lineno, code.co_name))
        elif origin == "runner" and (frames or "pluggy" in code.co_filename):
            break
        frame = frame.f_back
    return tuple(frames)


class Recorder:
    def __init__(self, switches: Sequence[Switch]) -> None:
        self.switches = switches
        self.histories = {switch: History() for switch in switches}
        self._getters = [switch.get for switch in switches]
        self._thread = threading.get_ident()
        self._deaf = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        by_function: dict[BuiltinFunctionType, list[Switch]] = {}
        try:
            listen = load_listener()
        except CannotStart:  # With no compiler leaks are still found, and blamed on the test as a whole.
            yield
            return
        for switch in self.switches:
            for function in filter(None, map(_builtin, switch.setters)):
                by_function.setdefault(function, []).append(switch)
        for function, switches in by_function.items():
            listen(function, functools.partial(self._hear, switches))
        try:
            yield
        finally:
            for function in by_function:
                listen(function, None)

    def snapshot(self) -> Snapshot:
        return dict(zip(self.switches, [get() for get in self._getters], strict=True))

    def begin(self) -> Snapshot:
        """Forgets the calls so far, and follows the calling thread from now on."""
        self._thread = threading.get_ident()
        snapshot = self.snapshot()
        for switch, value in snapshot.items():
            self.histories[switch].entries = [(value, ())]
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        with self.unheard():
            for switch, value in snapshot.items():
                if switch.get() != value:
                    switch.set(value)

    @contextlib.contextmanager
    def unheard(self) -> Iterator[None]:
        """For our own use of the device."""
        self._deaf = True
        try:
            with unobserved():
                yield
        finally:
            self._deaf = False

    def _hear(self, switches: Sequence[Switch]) -> None:
        if self._deaf:
            return
        try:
            for switch in switches:
                if switch.per_thread and threading.get_ident() != self._thread:
                    continue
                history, value = self.histories[switch], switch.get()
                if not history.is_at(value):
                    frame = sys._getframe(1)
                    if not (_ends_block(frame) and history.go_back_to(value)):
                        history.add(value, site_of(frame))
        except (RuntimeError, ValueError):  # The setter has worked; at worst we cannot name its line.
            pass


def _ends_block(frame: FrameType | None) -> bool:
    for _ in range(_FRAMES_TO_EXIT):
        if not frame:
            break
        if frame.f_code.co_name == "__exit__":
            return True
        frame = frame.f_back
    return False


never_compiled(Recorder._hear, callees=True)
