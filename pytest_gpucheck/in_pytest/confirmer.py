"""Runs tests again for their findings' witnesses. It waits for the last test, so no outcome can change."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.runner import runtestprotocol

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.device import simulator
from pytest_gpucheck.engine import confirming
from pytest_gpucheck.in_pytest.runner import Runner, results_of

if TYPE_CHECKING:
    from pytest_gpucheck.engine.randomness import Randomness

_CALL = "the call"  # Among the fixtures, which also draw random numbers.
_LONGEST_FAILURE = 300


class TookTooLong(BaseException):
    """The second run did not end."""


@dataclass
class _FirstRun:
    item: pytest.Item
    findings: list[Finding] = field(default_factory=list)
    randomness: dict[object, Randomness] = field(default_factory=dict)
    passed: bool = True
    seconds: float = 0


class Confirmer:
    """A pytest plugin, registered only if witnesses are asked for."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._engine = runner, runner.engine
        self._first_runs: dict[str, _FirstRun] = {}
        self._randomness: dict[object, Randomness] = {}  # When each fixture was last set up.
        self._running: _FirstRun | None = None
        self._outcome: confirming.Outcome | None = None  # During a second run.
        self._is_interrupted = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        first = self._running = _FirstRun(item)
        self._is_interrupted = True
        result = yield
        self._is_interrupted, self._running = False, None
        if first.findings:
            first.randomness = dict(self._randomness)
            self._first_runs[item.nodeid] = first
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        self._same_numbers(fixturedef)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)  # Plugins that seed each test have done so by now.
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._same_numbers(_CALL)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)  # Inside the runner's, which fails a test on a finding.
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._outcome and call.excinfo:
            self._note_error(self._outcome, call.excinfo.value, report.skipped)
        elif self._running and not self._outcome:
            self._running.passed &= report.passed
            self._running.seconds += call.duration
        return report

    @pytest.hookimpl(tryfirst=True)  # The controller takes the results off the report.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._running:
            self._running.findings += confirming.wanting_witness(self._engine, results_of(report))

    def confirmed(self) -> list[Finding]:
        """Call it after the last test."""
        first_runs, self._first_runs = self._first_runs, {}
        findings: list[Finding] = []
        with contextlib.suppress(KeyboardInterrupt):  # The tests have had their verdicts.
            for first in () if self._is_interrupted else first_runs.values():
                again = functools.partial(self._run_again, first)
                findings += confirming.confirm(self._engine, first.findings, again, first.passed)
        return findings

    def _same_numbers(self, key: object) -> None:
        if self._engine.run.device != "sim":
            return
        from pytest_gpucheck.engine.randomness import Randomness

        if not self._outcome:
            self._randomness[key] = Randomness.now()
        elif key in self._randomness:
            self._randomness[key].restore()

    def _run_again(self, first: _FirstRun) -> confirming.Outcome:
        outcome = self._outcome = confirming.Outcome()
        self._randomness, self._runner.second_run = first.randomness, outcome.results
        try:
            with _unreported(first.item.config), _time_limit(confirming.seconds_allowed(first.seconds)):
                runtestprotocol(first.item, log=False, nextitem=None)
        except (Exception, TookTooLong) as error:  # pytest.exit is among them.
            outcome.problem = f"The test could not be run again: {error!r}"
        finally:
            self._outcome = self._runner.second_run = None
            simulator.set_sticky_error(None)  # A wrong value can trip an assert, and so fail later runs too.
        return outcome

    def _note_error(self, outcome: confirming.Outcome, error: BaseException, skipped: bool) -> None:
        if skipped:
            outcome.problem = "The test was skipped in its second run."
        elif isinstance(error, TookTooLong):
            outcome.problem = "The test's second run took too long, and was stopped."
        elif not outcome.failure:
            own = self._engine.run.sources.raised_at(error)
            outcome.failure = (f"at {own[0]}: " if own else "with ") + _in_a_line(error)[:_LONGEST_FAILURE]


def _in_a_line(error: BaseException) -> str:
    text = str(error).strip()
    if "Traceback (most recent call last):" in text:  # That of a child process.
        return confirming.error_after_traceback(text)
    if isinstance(error, AssertionError) and text.startswith("assert "):
        return text.partition("\n")[0]
    start = " ".join([line.strip() for line in text.splitlines() if line.strip()][:2])
    return f"{type(error).__name__}: {start}" if start else type(error).__name__


@contextlib.contextmanager
def _unreported(config: pytest.Config) -> Iterator[None]:
    """A subtest reports by itself, and a failure would open the debugger."""
    hooks: list[Any] = [config.hook.pytest_runtest_logreport, config.hook.pytest_exception_interact]
    before = [hook.get_hookimpls() for hook in hooks]
    for hook in hooks:
        hook._hookimpls.clear()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for hook, implementations in zip(hooks, before, strict=True):
            hook._hookimpls[:] = implementations


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Not by a signal, which the test may use, and which only the main thread gets."""
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TookTooLong)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
