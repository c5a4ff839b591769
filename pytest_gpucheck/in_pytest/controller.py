"""Gathers the results of all tests, finishes deferred work, and reports. One per run, also under xdist."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_gpucheck.api.findings import Finding, Result, Unchecked
from pytest_gpucheck.device.selection import describe_device
from pytest_gpucheck.engine.confirming import with_witnesses
from pytest_gpucheck.in_pytest import markers
from pytest_gpucheck.in_pytest.failures import Failures
from pytest_gpucheck.in_pytest.late_failures import LateFailures
from pytest_gpucheck.in_pytest.runner import Runner, failing
from pytest_gpucheck.in_pytest.survey import WORKER_KEY, Survey, Surveyor, covers_the_suite
from pytest_gpucheck.in_pytest.tally import Pending, Tally
from pytest_gpucheck.policy.options import UPDATE_OPTION
from pytest_gpucheck.policy.policy import Judge, Policy
from pytest_gpucheck.policy.results import Results, merged
from pytest_gpucheck.policy.upkeep import Extent, review
from pytest_gpucheck.reporting import github, outputs, terminal
from pytest_gpucheck.reporting.options import ANNOTATIONS
from pytest_gpucheck.reporting.text import render_all
from pytest_gpucheck.settings.settings import CONFIRM, ENABLED, STRICT

_FAILURES_THAT_CALL_FOR_A_BASELINE = 5


class Controller:
    def __init__(self, policy: Policy, runner: Runner, surveyor: Surveyor, device: str = "") -> None:
        """`device` describes it where this process has opened none."""
        self.policy, self.runner, self.surveyor = policy, runner, surveyor
        self.engine = runner.engine
        self.run = policy.run
        self._device = device
        self._tally = Tally()
        self._failures = Failures(self.run[CONFIRM])
        self._surveys: list[Survey] = []
        self._collected: Sequence[str] = ()
        self._ended = False
        self._all_ran = False
        self._interrupted: set[str] = set()  # Tests that have errors, but no failure to show them in.
        self._results: Results | None = None
        self._notes: list[str] = []
        self._problems: list[str] = []

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        if not self.run[ENABLED]:
            return []
        # A conftest in a subfolder may still add one that is named.
        checks = ", ".join(check.name for check in self.engine.selected) or "the project's own checks"
        lines = [f"gpucheck: {checks}; {self._device or describe_device(self.run)}"]
        if self.run.device == "sim" and config.getoption("--gpu-proof-enable", default=False):
            lines.append("gpucheck: warning: pytest-gpu-proof will take the simulated GPU for a real one")
        return lines

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if self.run[ENABLED] and not self._collected:
            self._collected = ids
            self._tally.expect(ids)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if text := getattr(node, "workeroutput", {}).get(WORKER_KEY):
            self._surveys.append(Survey.from_text(text))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._ended:  # After that come only our own late failures.
            self._failures.add(report)
            known = [check.name for check in self.engine.selected]
            self._tally.add_report(report, known or ["all"] * self.run[ENABLED])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if session.config.option.collectonly:
            return (yield)
        interrupted = False
        try:
            return (yield)
        except KeyboardInterrupt as stop:
            # pytest and xdist stop with subclasses, but a worker may be the first to see Ctrl-C.
            interrupted = type(stop) is KeyboardInterrupt or "keyboard-interrupt" in str(stop)
            raise
        finally:
            self._end(session.config, interrupted)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._tally.ran and not self._ended:  # A fixture woke the plugin, when the loop had begun.
            self._end(session.config, exitstatus == pytest.ExitCode.INTERRUPTED)
        config, tally, looped = session.config, self._tally, self._ended
        # As --fixtures does, for one.
        only_listed = config.option.collectonly or (exitstatus == pytest.ExitCode.OK and not looped)
        if only_listed or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        tally.end()
        if self.run[ENABLED] and (exitstatus == pytest.ExitCode.INTERNAL_ERROR or not looped):
            # Or a merge would take this run's report for a clean one.
            tally.add([Unchecked("pytest stopped before it had run all tests", "all")])
        confirmed = [one for survey in self._surveys for one in survey.confirmed if isinstance(one, Finding)]
        results = Results.of("", tally.ran, with_witnesses(self.engine, tally.results(), confirmed))
        self._failures.rewrite(results.findings)
        if not (self.run[ENABLED] or results.ran or results.unchecked or results.findings):
            return
        self._results = results
        surveys = self._surveys or [Survey(self._device or describe_device(self.run))]
        results.device = "; ".join(sorted({survey.device for survey in surveys}))
        results.rules = {**self.engine.rules, **{rule.name: rule for s in surveys for rule in s.rules}}
        results.xfailed = tally.xfailed & {finding.nodeid for finding in results.errors}
        if looped and self.run[ENABLED]:
            whole_files = self._all_ran and not any(survey.narrowed for survey in surveys)
            extent = Extent(tally.ran, self._collected, whole_files, whole_files and covers_the_suite(config))
            declared = [*tally.markers, *(comment for survey in surveys for comment in survey.comments)]
            self._notes, problems = review(self.policy, results, extent, declared)
            self._problems += problems
        self._problems += outputs.write_all(results, self.run.values, self.run.root)
        if self.run[STRICT] and results.unchecked:
            self._problems.append(f"{STRICT.option} fails the run, since something went unchecked")
        elif self.run[STRICT] and self.run[ENABLED] and not (self.engine.selected or results.ran):
            self._problems.append(f"{STRICT.option} fails the run, since no check is selected")
        if self._problems and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (results := self._results):
            return
        notes = [*self.engine.phrases(results.counts), *self._notes]
        failed = {finding.nodeid for finding in results.errors if not finding.enforced} - results.xfailed
        if len(failed) >= _FAILURES_THAT_CALL_FOR_A_BASELINE and not self.policy.baseline_path.exists():
            notes.append(f"To accept these findings and fail only on new ones, run once with {UPDATE_OPTION}")
        terminalreporter.section("gpucheck")
        verbose = terminalreporter.verbosity > 0
        for text, colour in terminal.summary(results, notes, self._problems, verbose, self._interrupted):
            terminalreporter.line(text, **({colour: True} if colour else {}))
        if self.run[ANNOTATIONS]:
            for command in github.commands(results, self.run.root):
                terminalreporter.line(command)

    def _end(self, config: pytest.Config, interrupted: bool) -> None:
        tally, self._ended = self._tally, True
        if not config.pluginmanager.has_plugin("dsession"):
            self._surveys.append(self.surveyor.survey())
        # Each worker collects it all.
        of_collection = self._surveys[0].of_collection if self._surveys else []
        self._all_ran = not tally.waiting and not any(isinstance(r, Unchecked) for r in of_collection)
        tally.add(of_collection)
        cut_off = self.runner.interrupted()
        self._interrupted = {finding.nodeid for finding in failing(cut_off)}
        outside = [result for survey in self._surveys for result in survey.outside_tests]
        tally.end([*cut_off, *(result for result in outside if not isinstance(result, Finding))])
        deferred = [work for nodeid in sorted(tally.deferred) for work in tally.deferred[nodeid]]
        try:
            late = self.engine.finish(deferred, interrupted)
        except KeyboardInterrupt:
            tally.add(Unchecked("the run was interrupted", work.check, work.nodeid) for work in deferred)
            raise
        by_test: defaultdict[str, list[Result]] = defaultdict(list)
        # Each worker imports every module, and meets the same findings there.
        for result in (*late, *merged((one for one in outside if isinstance(one, Finding)), repeated=True)):
            by_test[getattr(result, "nodeid", "")].append(result)
        awaiting = [nodeid for nodeid, pending in tally.pending.items() if pending.awaited]
        settled = [self._settle_late(nodeid, by_test[nodeid]) for nodeid in sorted({*by_test, *awaiting})]
        if failures := [report for report in settled if report]:
            LateFailures(config, failures).log()

    def _settle_late(self, nodeid: str, results: list[Result]) -> pytest.TestReport | None:
        test = self._tally.pending.get(nodeid) or Pending((nodeid.partition("::")[0], None, nodeid))
        judge = Judge(self.policy, test.ignored, test.expected)
        results = judge.apply(results)
        self._tally.add(results)
        complaints = [render_all(merged(errors))] if (errors := failing(results)) else []
        unmet = [rule for rule in test.awaited if rule not in judge.rules_met]
        if unmet and not any(isinstance(result, Unchecked) for result in results):
            complaints.append(markers.unmet(unmet))
        if not complaints or nodeid in self._tally.xfailed:  # The report bypasses pytest's handling of xfail.
            return None
        return pytest.TestReport(nodeid, test.location, {}, "failed", "\n\n".join(complaints), "call")
