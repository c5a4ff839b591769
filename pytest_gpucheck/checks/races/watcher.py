"""Connects the tap, the hooks for what it cannot see, and the analysis of the running test."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from pytest_gpucheck.api.check import CannotStart, Run
from pytest_gpucheck.api.findings import Finding, Location, Unchecked
from pytest_gpucheck.checks.races import report
from pytest_gpucheck.checks.races.analysis import Analysis
from pytest_gpucheck.checks.races.captures import Graph
from pytest_gpucheck.checks.races.names import Names
from pytest_gpucheck.device import hooks
from pytest_gpucheck.device.tap import Tap, open_tap, self_test
from pytest_gpucheck.instrument import versions
from pytest_gpucheck.instrument.dynamo import never_compiled

T = TypeVar("T")


class Watcher:
    def __init__(self, tap: Tap, run: Run) -> None:
        self.tap = tap
        self.analysis: Analysis | None = None
        self.graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()
        self.simulated = run.device == "sim"
        self.lasting_problems: list[str] = []  # No test after one of these counts as checked.
        self._run = run
        self._needs_self_test = not versions.is_tested()

    def begin(self) -> None:
        self.end()  # Ctrl-C can cost a test its teardown.
        if not self.graphs:
            self.tap.forget_layouts()
        self.analysis = Analysis(self.tap)
        self.tap.start_log(self.analysis.consume)

    def end(self) -> int:
        """Returns how many streams the test used."""
        analysis, self.analysis = self.analysis, None
        self.tap.stop_log()
        return analysis.stream_count if analysis else 0

    def results(self, test_location: Callable[[], Location]) -> Iterator[Finding | Unchecked]:
        analysis = self.analysis
        assert analysis
        with self.tap.drained():
            races, problems = analysis.take_results()
        # A child also asks from a thread, while its program goes on.
        is_at_rest = threading.get_ident() == threading.main_thread().ident
        if self._needs_self_test and is_at_rest and torch.cuda.is_initialized():
            self._test_on_device(analysis)
        yield from map(Unchecked, filter(None, [*problems, self.tap.problem(), *self.lasting_problems]))
        if races:
            names = Names(self.tap, self._run.sources, analysis.streams, analysis.began, self.simulated)
            yield from (report.finding(race, names, test_location()) for race in races)

    def attempt(self, action: Callable[..., T], *arguments: Any) -> T | None:
        """Runs a hook's own part, if a test is being watched. A fault in it stays out of the test."""
        if analysis := self.analysis:
            try:
                return action(*arguments)
            except Exception as error:
                analysis.fail(error)
        return None

    def note(self, problem: str) -> None:
        if self.analysis:
            self.analysis.note(problem)

    def _test_on_device(self, analysis: Analysis) -> None:
        """Not at the start, since initialising CUDA would break tests that fork."""
        self._needs_self_test = False
        self.tap.stop_log()
        try:
            self_test.on_device(self.tap)
        except CannotStart as error:
            self.lasting_problems.append(str(error))
        finally:
            self.tap.start_log(analysis.consume)


never_compiled(Watcher.attempt, callees=True)


@contextlib.contextmanager
def watching(run: Run, watch_numpy: bool) -> Iterator[Watcher]:
    with open_tap() as tap:
        watcher = Watcher(tap, run)
        with hooks.installed(watcher, watch_numpy):
            try:
                yield watcher
            finally:
                watcher.end()
