"""Runs the checks around each test, in the process that runs it, and fails the test on a finding."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from pytest_gpucheck.check import Phase, Test
from pytest_gpucheck.engine import Engine
from pytest_gpucheck.findings import Finding, Result, decode, encode
from pytest_gpucheck.reporting.text import render_all

_EARLIER_FINDINGS = pytest.StashKey[dict[str, list[Finding]]]()


def results_of(report: pytest.TestReport | pytest.CollectReport) -> list[Result]:
    return [decode(encoded) for encoded in getattr(report, "gpucheck", ())]


def add_results(report: pytest.TestReport | pytest.CollectReport, results: list[Result]) -> None:
    """Attributes of a report reach the xdist controller, even if the worker crashes later."""
    if results:
        vars(report).setdefault("gpucheck", []).extend(map(encode, results))


def failing(results: list[Result]) -> list[Finding]:
    return [r for r in results if isinstance(r, Finding) and r.severity == "error" and not r.silenced]


def append_to_failure(report: pytest.TestReport, text: str) -> None:
    # Not `report.sections`, which --show-capture=no hides.
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("gpucheck", text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n\n{text}"


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self.engine.begin_test(Test(item.nodeid, item))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, trylast=True)  # Innermost, so that xfail and reruns see our verdict.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A subtest's findings wait for its parent: otherwise the parent passes and --lf forgets it.
        if self._in_call or call.when == "collect":
            return report
        results = self._results(item, call.when)
        add_results(report, results)
        if call.when == "call" and self.engine.active:
            vars(report)["gpucheck_checks"] = [check.name for check in self.engine.active]
        if errors := failing(results):
            _fail(report, call, render_all(errors))
        return report

    def _results(self, item: pytest.Item, phase: Phase) -> list[Result]:
        results = self.engine.after_phase(Test(item.nodeid, item), phase)
        # A finding stands on a rerun: a clean second attempt must not give exit code 0.
        if errors := failing(results):
            item.stash.setdefault(_EARLIER_FINDINGS, {})[phase] = errors
        else:
            results += item.stash.get(_EARLIER_FINDINGS, {}).get(phase, ())
        return results


def _fail(report: pytest.TestReport, call: pytest.CallInfo[None], text: str) -> None:
    if report.failed:
        append_to_failure(report, text)
        return
    report.outcome, report.longrepr = "failed", text
    if call.excinfo is None:  # xfail looks at the exception, not at the outcome.
        try:
            pytest.fail(text, pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
