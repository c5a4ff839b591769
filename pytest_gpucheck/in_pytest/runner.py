"""Runs the checks around each test, in the process that runs it, and fails the test on a finding."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass, field

import pytest

from pytest_gpucheck.api.check import Phase, Test
from pytest_gpucheck.api.findings import Deferred, Finding, Result, Unchecked, decode, encode
from pytest_gpucheck.api.in_pytest import AnyCheck
from pytest_gpucheck.engine.engine import Engine
from pytest_gpucheck.in_pytest import markers
from pytest_gpucheck.in_pytest.options import EXPECT_MARKER, IGNORE_MARKER
from pytest_gpucheck.policy.policy import Judge, Policy
from pytest_gpucheck.policy.results import merged
from pytest_gpucheck.reporting.text import headline, one_line, render_all
from pytest_gpucheck.settings.settings import ENABLED, BadSetting

_EARLIER_FINDINGS = pytest.StashKey[dict[str, list[Finding]]]()


def results_of(report: pytest.TestReport | pytest.CollectReport) -> list[Result]:
    return [decode(json.loads(text)) for text in getattr(report, "gpucheck", ())]


def add_results(report: pytest.TestReport | pytest.CollectReport, results: list[Result]) -> None:
    """Attributes of a report reach the xdist controller, even if the worker crashes later."""
    if results:  # As JSON text, since xdist can send neither subclasses of its types nor lone surrogates.
        vars(report).setdefault("gpucheck", []).extend(json.dumps(encode(result)) for result in results)


def failing(results: Iterable[Result]) -> list[Finding]:
    return [result for result in results if isinstance(result, Finding) and result.fails]


def append_to_failure(report: pytest.TestReport, text: str) -> None:
    # Not `report.sections`, which --show-capture=no hides.
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("gpucheck", text)  # type: ignore[union-attr]
    else:
        report.longrepr = f"{report.longrepr}\n\n{text}"


def skip(report: pytest.TestReport, item: pytest.Item, reason: str) -> None:
    line = (item.location[1] or 0) + 1
    report.outcome, report.longrepr = "skipped", (str(item.path), line, f"Skipped: {reason}")


@dataclass
class _Attempt:
    """One run of one test."""

    test: Test
    judge: Judge
    in_call: bool = False
    results: list[Result] = field(default_factory=list)
    called: bool = False
    cut_short: bool = False  # It failed or skipped by itself, so it may not have reached all its code.


class Runner:
    policy: Policy  # Set once pytest is configured.

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.second_run: list[Result] | None = None  # While it is set, results go here, and fail nothing.
        self._attempt: _Attempt | None = None

    def begin(self, item: pytest.Item) -> None:
        test = Test(item.nodeid, item, self.engine.run.sources)
        self._attempt = _Attempt(test, Judge(self.policy))
        self.engine.begin_test(test)

    def check(self, cls: type[AnyCheck], start: bool) -> AnyCheck:
        check = self.engine.get(cls)
        if start and self._attempt:
            self.engine.join_test(check, self._attempt.test)
        return check

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        self.begin(item)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        if not (attempt := self._attempt):
            return (yield)
        attempt.called = attempt.in_call = True
        try:
            return (yield)
        finally:
            attempt.in_call = False

    @pytest.hookimpl(wrapper=True, trylast=True)  # Innermost, so that xfail and reruns see our verdict.
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (attempt := self._attempt) or attempt.test.item is not item or call.when == "collect":
            return report
        attempt.cut_short |= not report.passed
        # A subtest's findings wait for its parent: otherwise the parent passes and --lf forgets it.
        if attempt.in_call:
            return report
        if self.second_run is not None:
            self.second_run += self.engine.after_phase(attempt.test, call.when)
            if call.when == "teardown":
                self._attempt = self.engine.run.confirming = None
            return report
        complaints = self._read_markers(item, attempt.judge) if call.when == "setup" else []
        try:
            found = self.engine.after_phase(attempt.test, call.when)
        except pytest.fail.Exception as error:  # pytest-timeout's signal arrives wherever the process is.
            found = self._not_checked(attempt, f"stopped while the checks ran: {error}")
            complaints.append(str(error))
        # The baseline must not turn a test that xfails strictly for this finding into a failure.
        results = attempt.judge.apply(found, use_baseline=not _must_fail(item, report))
        results += _earlier_errors(item, call.when, failing(results))
        attempt.results += results
        add_results(report, results)
        if errors := failing(results):
            complaints.append(render_all(merged(errors)))
        elif void := next((one for one in results if isinstance(one, Unchecked) and one.skips), None):
            if call.when == "teardown":  # Too late to skip, but its error means nothing.
                report.outcome, report.longrepr = "passed", None
            else:
                skip(report, item, void.reason)
        if call.when == "teardown":
            complaints += self._close(attempt, report)
        if complaints:
            _fail(report, call, "\n\n".join(complaints))
        return report

    def interrupted(self) -> list[Result]:
        """What the checks have seen of the test that Ctrl-C stopped, for which pytest makes no report."""
        attempt, self._attempt = self._attempt, None
        if not attempt:
            return []
        # Never as "teardown": the fixtures still stand, and would look like leaks.
        found = self.engine.after_phase(attempt.test, "call" if attempt.called else "setup")
        return attempt.judge.apply(found) + self._not_checked(attempt, "the test was interrupted")

    def _not_checked(self, attempt: _Attempt, reason: str) -> list[Result]:
        return [Unchecked(reason, check.name, attempt.test.nodeid) for check in self.engine.active]

    def _read_markers(self, item: pytest.Item, judge: Judge) -> list[str]:
        if self.engine.active:
            try:
                judge.ignored = markers.read(item, IGNORE_MARKER, self.engine.rules)
                judge.expected = markers.read(item, EXPECT_MARKER, self.engine.rules)
            except BadSetting as error:
                return [str(error)]
        return []

    def _close(self, attempt: _Attempt, report: pytest.TestReport) -> list[str]:
        """Tells the controller how the test went. Returns the complaint about expected findings, if any."""
        self._attempt = None
        checks = [check.name for check in self.engine.active]
        finished = attempt.called and not attempt.cut_short
        unsure = {result.check for result in attempt.results if isinstance(result, Unchecked)}
        later = {result.check for result in attempt.results if isinstance(result, Deferred)}
        sure = set(checks) - unsure if finished else set()
        missing = [rule for rule in attempt.judge.rules_missing() if self.engine.rules[rule].check in sure]
        awaited = [rule for rule in missing if self.engine.rules[rule].check in later]
        if self.engine.run[ENABLED] or checks:
            vars(report)["gpucheck_test"] = json.dumps(
                {
                    "checks": checks,
                    "finished": finished,
                    "ignored": [asdict(marker) for marker in attempt.judge.ignored],
                    "expected": [asdict(marker) for marker in attempt.judge.expected],
                    "awaited": awaited,
                }
            )
        report.user_properties += _junit_properties(attempt.results)
        unmet = [rule for rule in missing if rule not in awaited]
        return [markers.unmet(unmet)] if unmet else []


def _must_fail(item: pytest.Item, report: pytest.TestReport) -> bool:
    from _pytest.skipping import xfailed_key  # The marker's conditions are evaluated nowhere public.

    xfail = item.stash.get(xfailed_key, None)
    return bool(xfail and xfail.strict and not xfail.raises and report.when == "call" and report.passed)


def _earlier_errors(item: pytest.Item, phase: Phase, errors: list[Finding]) -> list[Finding]:
    """A finding stands on a rerun: a clean second attempt must not give exit code 0."""
    if not errors:
        return item.stash.get(_EARLIER_FINDINGS, {}).get(phase, [])
    item.stash.setdefault(_EARLIER_FINDINGS, {})[phase] = errors
    return []


def _junit_properties(results: Iterable[Result]) -> list[tuple[str, object]]:
    """What a passing test's entry would otherwise not show."""
    properties: dict[tuple[str, object], None] = {}
    for result in results:
        if isinstance(result, Unchecked):
            properties["gpucheck-not-checked", one_line(f"{result.check}: {result.reason}")] = None
        elif isinstance(result, Finding) and not result.silenced and not result.fails:
            properties["gpucheck-warning", headline(result)] = None
    return list(properties)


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
