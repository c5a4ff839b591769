"""Adds up the reports of a run's tests, from whatever worker and attempt they come."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import pytest

from pytest_gpucheck.api.findings import Count, Deferred, Finding, Result, Unchecked
from pytest_gpucheck.in_pytest.runner import results_of
from pytest_gpucheck.policy.results import merged
from pytest_gpucheck.policy.suppressions import Suppression

_SETTLED = ("passed", "failed", "skipped")  # Any other outcome, such as "rerun", announces another attempt.


@dataclass
class _Attempt:
    results: list[Result] = field(default_factory=list)
    ran: bool = False
    superseded: bool = False


@dataclass
class Pending:
    """What it takes to judge and report a test's findings at the end of the run."""

    location: tuple[str, int | None, str]
    ignored: list[Suppression] = field(default_factory=list)
    expected: list[Suppression] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # Expected rules that only deferred work can still meet.


class Tally:
    """Of a clean test it keeps only the node id."""

    def __init__(self) -> None:
        self.waiting: dict[str, str] = {}  # Tests with no verdict yet, and why not, should the run end now.
        # The tests that ran under a check, with the checks that saw them run to their end.
        self.ran: dict[str, frozenset[str]] = {}
        self.xfailed: set[str] = set()
        self.pending: dict[str, Pending] = {}
        self.markers: set[Suppression] = set()
        self.deferred: dict[str, list[Deferred]] = {}
        self._findings: list[Finding] = []
        self._unchecked: list[Unchecked] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._attempts: dict[tuple[int, str], _Attempt] = {}  # By worker and test.
        self._last_of_cause: dict[tuple[str, ...], Finding] = {}
        self._check_sets: dict[frozenset[str], frozenset[str]] = {}

    def expect(self, nodeids: Iterable[str]) -> None:
        self.waiting = dict.fromkeys(nodeids, "the run stopped before the end of this test")

    def add_report(self, report: pytest.TestReport, checks: Sequence[str]) -> None:
        """`checks`: those that a crash costs."""
        key = id(getattr(report, "node", None)), report.nodeid
        if report.when == "setup" and key in self._attempts:  # The attempt before it logged no teardown.
            self._attempts[key].superseded = True
            self._settle(self._attempts.pop(key))
        attempt = self._attempts.setdefault(key, _Attempt())
        attempt.results += results_of(report)
        attempt.superseded |= report.outcome not in _SETTLED
        if hasattr(report, "wasxfail"):
            self.xfailed.add(report.nodeid)
        if report.when == "call":
            attempt.ran = not report.skipped or hasattr(report, "wasxfail")
        crashed = report.when not in ("setup", "call", "teardown")  # xdist says "???".
        if crashed:
            attempt.results += [Unchecked("the worker crashed", check, report.nodeid) for check in checks]
        if crashed or report.when == "teardown":
            self._settle(self._attempts.pop(key))
            if not attempt.superseded:
                self._close(report, attempt, crashed)
        for name in ("gpucheck", "gpucheck_test"):  # pytest keeps every report until it exits.
            vars(report).pop(name, None)

    def add(self, results: Iterable[Result]) -> None:
        self._settle(_Attempt(list(results)))

    def end(self, interrupted: Iterable[Result] = ()) -> None:
        """No more reports will come."""
        late = [result for attempt in self._attempts.values() for result in attempt.results]
        self.add([*late, *interrupted])
        self._attempts.clear()
        explained = {entry.nodeid for entry in self._unchecked}
        self.add(Unchecked(why, "all", test) for test, why in self.waiting.items() if test not in explained)
        self.waiting.clear()

    def results(self) -> list[Result]:
        counts = [Count(name, value, check) for (check, name), value in self._counts.items()]
        return [*merged(self._findings, repeated=True), *self._unchecked, *counts]

    def _settle(self, attempt: _Attempt) -> None:
        """Findings and deferred work outlive their attempt: the next may find a warm cache, and neither."""
        self._findings += map(self._shared, merged(r for r in attempt.results if isinstance(r, Finding)))
        earlier = {result.nodeid for result in attempt.results if isinstance(result, Deferred)}
        known = [work for nodeid in earlier for work in self.deferred.get(nodeid, ())]
        for result in attempt.results:
            if isinstance(result, Deferred) and result not in known:
                self.deferred.setdefault(result.nodeid, []).append(result)
            elif isinstance(result, Unchecked) and not attempt.superseded:
                self._unchecked.append(result)
            elif isinstance(result, Count) and not attempt.superseded:
                self._counts[result.check, result.name] += result.value

    def _shared(self, finding: Finding) -> Finding:
        """Thousands of tests can meet one bug, so what their findings have in common is kept once."""
        last = vars(self._last_of_cause.get(finding.cause, finding))
        same = {name: last[name] for name, value in vars(finding).items() if last[name] == value}
        finding = self._last_of_cause[finding.cause] = replace(finding, **same)
        return finding

    def _close(self, report: pytest.TestReport, attempt: _Attempt, crashed: bool) -> None:
        nodeid, text = report.nodeid, getattr(report, "gpucheck_test", None)
        if not (text or crashed):
            if nodeid in self.waiting:
                self.waiting[nodeid] = "the test ran without gpucheck: is it installed on every worker?"
            return
        self.waiting.pop(nodeid, None)
        if not text:
            return
        test = json.loads(text)
        if attempt.ran and test["checks"]:
            checks = frozenset(test["checks"] if test["finished"] else ())
            self.ran[nodeid] = self._check_sets.setdefault(checks, checks)
        ignored, expected = (list(map(Suppression.from_json, test[key])) for key in ("ignored", "expected"))
        if test["finished"] and not any(isinstance(result, Unchecked) for result in attempt.results):
            self.markers.update(ignored)
        if ignored or expected or nodeid in self.deferred:
            self.pending[nodeid] = Pending(report.location, ignored, expected, test["awaited"])
