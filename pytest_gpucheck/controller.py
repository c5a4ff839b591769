"""Gathers the results of all tests, finishes deferred work, and reports. One per run, also under xdist."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_gpucheck.device.selection import describe_device
from pytest_gpucheck.engine import Engine
from pytest_gpucheck.findings import Deferred, Finding, Result, Unchecked
from pytest_gpucheck.reporting import json_report, terminal
from pytest_gpucheck.reporting.text import render_all
from pytest_gpucheck.results import Results
from pytest_gpucheck.runner import failing, results_of
from pytest_gpucheck.settings import ENABLED, JSON_REPORT, STRICT


class Controller:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.run = engine.run
        self._by_phase: dict[tuple[str, str], list[Result]] = {}  # A rerun replaces its earlier attempt.
        self._late: list[Result] = []
        self._ran: set[str] = set()
        self._xfailing: set[str] = set()
        self._locations: dict[str, tuple[str, int | None, str]] = {}
        self._problems: list[str] = []

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        if not self.run[ENABLED]:
            return []
        lines = [f"gpucheck: {', '.join(c.name for c in self.engine.selected)}; {describe_device(self.run)}"]
        if self.run.device == "sim" and config.getoption("--gpu-proof-enable", default=False):
            lines.append("gpucheck: warning: pytest-gpu-proof will take the simulated GPU for a real one")
        return lines

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if results := results_of(report):
            self._by_phase[report.nodeid, "collect"] = results

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        results = results_of(report)
        if report.when == "???":  # How xdist reports a crashed worker.
            results = [Unchecked("the worker crashed", c.name, report.nodeid) for c in self.engine.selected]
        if results:
            self._by_phase[report.nodeid, str(report.when)] = results
        if getattr(report, "gpucheck_checks", None) and (not report.skipped or hasattr(report, "wasxfail")):
            self._ran.add(report.nodeid)
        if hasattr(report, "wasxfail"):
            self._xfailing.add(report.nodeid)
        if any(isinstance(result, Deferred) for result in results):
            self._locations[report.nodeid] = report.location

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        interrupted = False
        try:
            return (yield)
        except KeyboardInterrupt as stop:
            interrupted = type(stop) is KeyboardInterrupt  # pytest and xdist stop with subclasses.
            raise
        finally:
            self._late = self.engine.finish(self._results().deferred, interrupted)
            self._fail_late(session.config)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        results = self._results()
        if (path := self.run[JSON_REPORT]) and (self.run[ENABLED] or results.ran or results.unchecked):
            try:
                json_report.write(results, Path(session.config.invocation_params.dir, path))
            except OSError as error:
                self._problems.append(f"cannot write {path}: {error}")
        if self.run[STRICT] and results.unchecked:
            self._problems.append(f"{STRICT.option} fails the run, since something went unchecked")
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        results = self._results()
        if self.run[ENABLED] or results.ran or results.unchecked:
            phrases = [
                f"{name}: {phrase}"
                for name, check in self.engine.checks.items()
                if (check.selected or name in results.counts)
                and (phrase := check.summarize(results.counts[name]))
            ]
            terminal.write_summary(terminalreporter, results, phrases, self._problems)

    def _results(self) -> Results:
        everything = itertools.chain(*self._by_phase.values(), self._late)
        return Results.of(describe_device(self.run), self._ran, everything)

    def _fail_late(self, config: pytest.Config) -> None:
        by_test: defaultdict[str, list[Finding]] = defaultdict(list)
        for finding in failing(self._late):
            if finding.nodeid not in self._xfailing:  # These reports bypass pytest's own xfail handling.
                by_test[finding.nodeid].append(finding)
        for nodeid, findings in by_test.items():
            location = self._locations.get(nodeid, (nodeid.partition("::")[0], None, nodeid))
            report = pytest.TestReport(nodeid, location, {}, "failed", render_all(findings), "call")
            config.hook.pytest_runtest_logreport(report=report)
