"""Compares the state before and after each test, leaving out what wider fixtures and imports do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from pytest_gpucheck.api.check import Check, Phase, Test, describe_fault
from pytest_gpucheck.api.findings import Count, Location, Result, Unchecked
from pytest_gpucheck.checks.context import breakage, changes, mixed, options
from pytest_gpucheck.checks.context.changes import Change, Snapshot, Switch
from pytest_gpucheck.checks.context.health import Capture, Health, is_cuda_error
from pytest_gpucheck.checks.context.memory import Holdings, Memory
from pytest_gpucheck.checks.context.recorder import Recorder
from pytest_gpucheck.checks.context.switches import all_switches
from pytest_gpucheck.device import mixing
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulation import Origins
from pytest_gpucheck.instrument.patches import Patches

if TYPE_CHECKING:
    import pytest

T = TypeVar("T")


@dataclass(eq=False)
class WiderFixture:
    description: str
    # Since it last began to run, in its setup or its teardown.
    snapshot: Snapshot | None
    tick: int
    found: Snapshot = field(default_factory=dict)  # The first value of each switch that it has changed.
    left: Snapshot = field(default_factory=dict)


class Inspector:
    def __init__(self, check: Check, undo: contextlib.ExitStack) -> None:
        self.results: list[Result] = []
        self.has_failed = False
        self.current_call: pytest.CallInfo[None] | None = None
        self._check = check
        run = self._run = check.run
        self._sources = run.sources
        devices = torch.cuda.device_count() if run.device != "none" else 0
        self._recorder = Recorder(all_switches(devices))
        undo.enter_context(self._recorder.listening())
        self._health = self._memory = self._tap = None
        if devices:
            self._health = Health(devices, self._recorder.unheard)
            self._health.follow_captures(undo.enter_context(Patches()))
            self._tap = undo.enter_context(subscribe(check, Observer())).tap
            self._memory = Memory(self._tap, run.sources, run[options.THRESHOLD])
        self._origins = undo.enter_context(Origins(self._tap)) if self._tap and run.device == "sim" else None
        self._test: Test | None = None
        self._baseline = self._recorder.begin()
        self._foreign_captures: list[Capture] = []
        self._broken_by = self._broken_how = ""
        self._allocations = 0
        self._ran_since_verdict = True  # Code that may have used the device.

    def guarded(self, function: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return function(*arguments)
        except Exception as error:
            if not self._broken_how:  # Once the context is broken, anything may fail.
                self._run.not_checked(self._check, describe_fault(self._check.name, error))
            return None

    def begin_test(self, test: Test) -> None:
        is_first, self._test, self.has_failed = self._test is None, test, False
        self._ran_since_verdict = True
        if self._broken_how:
            self._allocations = self._health.allocations() if self._health else 0
            self._baseline = self.guarded(self._recorder.begin) or {}
            return
        if is_first:
            self._note_imports(changes.differences(self._baseline, self._recorder.snapshot()))
            self.look_for_sticky_error("an import")
        self._baseline = self._recorder.begin()
        if self._memory and self._health:
            self._memory.begin()
            self._foreign_captures = list(self._health.open_captures())

    def end_test(self, holdings: Callable[[], Holdings]) -> None:
        self._ran_since_verdict = False
        if self._end_captures() or self.look_for_sticky_error():
            return
        leaks = []
        for change in changes.differences(self._baseline, self._recorder.snapshot()):
            site = self._recorder.site_of(change)
            if changes.is_import(site) and self._test and self._test.item:
                self._note_imports([change])
                self._baseline[change.switch] = change.after
            elif change.is_leak:
                leaks.append((change, self._sources.stack(site)))
        if leaks:
            self.results += changes.findings(leaks, self._line_of_test())
            if self._run[options.RESTORE]:
                self._recorder.restore(self._baseline)
        # The traceback of a failed test holds its variables.
        if self._memory and not (self.has_failed or self._broken_how):
            self.results += self._memory.judge(holdings, self._line_of_test)

    def enter_fixture(self, name: str, scope: str) -> WiderFixture:
        fixture = WiderFixture(f"the {scope} fixture {name}", None, 0)
        self.resume_fixture(fixture)
        return fixture

    def resume_fixture(self, fixture: WiderFixture) -> None:
        self._ran_since_verdict = True
        fixture.snapshot, fixture.tick = self._recorder.snapshot(), self._tap.now() if self._tap else 0

    def leave_fixture(self, fixture: WiderFixture) -> None:
        before, fixture.snapshot = fixture.snapshot, None
        for switch, old, new in changes.differences(before, self._recorder.snapshot()) if before else ():
            fixture.found.setdefault(switch, old)
            fixture.left[switch] = self._baseline[switch] = new
        if before and self._memory and self._health:
            self._memory.leave_out(fixture.tick)
            self._foreign_captures = list(self._health.open_captures())

    def close_fixture(self, fixture: WiderFixture) -> None:
        changed_in_setup: set[Switch] = set(fixture.found)
        self.leave_fixture(fixture)
        for switch, value in fixture.left.items():
            # A change in teardown alone is its job: it cleans up after the tests.
            if switch in changed_in_setup and switch.get() == value != fixture.found[switch]:
                self._note(f"{fixture.description} leaves {Change(switch, fixture.found[switch], value)}")

    def after_phase(self, phase: Phase) -> None:
        if phase == "call" or (phase == "teardown" and self._ran_since_verdict):
            self.look_for_sticky_error()
        if self._health and self._health.met_unknown_capture:
            self._health.met_unknown_capture = False
            self.results.append(Unchecked("a graph capture is open whose start was not seen"))
        excinfo = self.current_call.excinfo if self.current_call else None
        if reason := self._reason_to_skip(excinfo.value if excinfo else None, phase == "teardown"):
            self.results.append(Unchecked(reason, skips=True))
        elif excinfo and mixing.is_refusal(excinfo.value):
            test = self._line_of_test()
            self.results.append(mixed.finding(excinfo.value, self._origins, self._tap, self._sources, test))

    def look_for_sticky_error(self, culprit: str = "") -> bool:
        if self._broken_how or not self._health or not (text := self._health.sticky_error()):
            return False
        excinfo = self.current_call.excinfo if self.current_call else None
        stack = self._sources.raised_at(excinfo.value) if excinfo and is_cuda_error(excinfo.value) else ()
        self.results.append(breakage.sticky_error(text, stack, self._line_of_test(), culprit))
        self._break(f"left the CUDA context unusable ({text})", culprit)
        return True

    def _reason_to_skip(self, error: BaseException | None, in_teardown: bool) -> str:
        """For a later test that has used CUDA: whatever came of it means nothing."""
        if not (self._broken_how and self._health and self._test):
            return ""
        if self._test.nodeid == self._broken_by and not in_teardown:
            return ""
        allocations, before = self._health.allocations(), self._allocations
        self._allocations = allocations
        used = is_cuda_error(error) or (allocations != before and not in_teardown)
        return f"{self._broken_by} {self._broken_how}" if used else ""

    def _end_captures(self) -> bool:
        if not self._health or self._broken_how:
            return False
        leaked = [
            capture for capture in self._health.open_captures() if capture not in self._foreign_captures
        ]
        for capture in leaked:
            self.results.append(
                breakage.capture_leak(self._sources.stack(capture.site), self._line_of_test())
            )
            self._break("left a CUDA graph capture unfinished")
            self._health.end_capture(capture)
        return bool(leaked)

    def _break(self, how: str, culprit: str = "") -> None:
        self._broken_by, self._broken_how = culprit or (self._test.nodeid if self._test else ""), how

    def _note_imports(self, found: Iterable[Change]) -> None:
        for change in found:
            stack = self._sources.stack(self._recorder.site_of(change))
            self._note(f"an import{f' at {stack[0]}' if stack else ''} leaves {change}")

    def _note(self, text: str) -> None:
        self.results.append(Count(options.NOTE + text))

    def _line_of_test(self) -> Location:
        return self._test.location if self._test else Location("", 1)
