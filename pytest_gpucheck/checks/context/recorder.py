"""Takes snapshots of the switches, and hears the calls that change them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.api.sources import user_frames
from pytest_gpucheck.checks.context import extension
from pytest_gpucheck.checks.context.changes import Change, History, Site, Snapshot, Switch
from pytest_gpucheck.device.selection import sync_debug_setter
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.build import torch_folder
from pytest_gpucheck.instrument.dynamo import never_compiled

_TORCH = str(torch_folder()) + os.sep
_FRAMES_TO_EXIT = 7  # From a setter to the `__exit__` that called it, through torch's wrappers.


def _builtin(dotted: str) -> BuiltinFunctionType | None:
    """None also for the simulator's stand-ins, which end in another of the built-in setters."""
    found: Any = torch._C
    for name in dotted.split("."):
        found = getattr(found, name, None)
    found = (
        sync_debug_setter() if dotted == "_cuda_set_sync_debug_mode" else getattr(found, "__func__", found)
    )
    return found if isinstance(found, BuiltinFunctionType) else None


def site_of(frame: FrameType | None) -> Site:
    return user_frames(frame, also_stop_in="pluggy")


class Recorder:
    def __init__(self, switches: Sequence[Switch]) -> None:
        self.switches = switches
        self._histories: dict[Switch, History] = {}
        self._start: Snapshot = {}
        self._getters = [switch.get for switch in switches]
        self._thread = threading.get_ident()
        self._deaf = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        by_function: dict[BuiltinFunctionType, list[Switch]] = {}
        try:
            listen = extension.load("listener").listen
        except CannotStart:  # With no compiler leaks are still found, and blamed on the test as a whole.
            yield
            return
        for switch in self.switches:
            for function in filter(None, map(_builtin, switch.setters)):
                by_function.setdefault(function, []).append(switch)
        for function, switches in by_function.items():
            hear = self._hear_grad_mode if function is torch._C._set_grad_enabled else self._hear
            listen(function, functools.partial(hear, switches))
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
        self._start, self._histories = self.snapshot(), {}
        return dict(self._start)

    def site_of(self, change: Change) -> Site:
        return self._histories.get(change.switch, History()).site_of(change.after)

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

    def _hear_grad_mode(self, switches: Sequence[Switch]) -> None:
        """Torch's own `no_grad` blocks, of which a training step has dozens, always end."""
        try:
            if all(sys._getframe(depth).f_code.co_filename.startswith(_TORCH) for depth in (4, 3, 2)):
                return
        except ValueError:  # The stack is not that deep.
            pass
        self._hear(switches)

    def _hear(self, switches: Sequence[Switch]) -> None:
        if self._deaf:
            return
        try:
            for switch in switches:
                if switch.per_thread and threading.get_ident() != self._thread:
                    continue
                if not (history := self._histories.get(switch)):
                    history = self._histories[switch] = History([(self._start.get(switch), ())])
                if not history.is_at(value := switch.get()):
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
never_compiled(Recorder._hear_grad_mode, callees=True)
