"""Fails a test whose own reports are already out, such that it still counts once."""

from __future__ import annotations

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_gpucheck.api.files import write_atomically
from pytest_gpucheck.in_pytest.runner import append_to_failure

_COUNTERS = {"failure": "failures", "skipped": "skipped"}


class LateFailures:
    """Each is logged like any report, for --lf and the exit code, and then joined with the earlier one."""

    def __init__(self, config: pytest.Config, reports: list[pytest.TestReport]) -> None:
        self.config, self.reports = config, reports

    def log(self) -> None:
        for report in self.reports:
            self.config.hook.pytest_runtest_logreport(report=report)
        self.config.pluginmanager.register(self)
        if terminal := self.config.pluginmanager.get_plugin("terminalreporter"):
            self._join_in_totals(terminal.stats)

    def _join_in_totals(self, stats: dict[str, list[pytest.TestReport]]) -> None:
        late = {report.nodeid: report for report in self.reports}
        first = {r.nodeid: r for r in stats.get("failed", ()) if late.get(r.nodeid, r) is not r}
        for nodeid, report in first.items():
            append_to_failure(report, str(late[nodeid].longrepr))
        stats["failed"] = [
            r for r in stats.get("failed", ()) if r.nodeid not in first or r is not late[r.nodeid]
        ]
        for outcome in stats.keys() & {"passed", "skipped"}:
            stats[outcome] = [report for report in stats[outcome] if report.nodeid not in late]
            if not stats[outcome]:
                del stats[outcome]

    @pytest.hookimpl(trylast=True)  # After pytest has written the file.
    def pytest_sessionfinish(self) -> None:
        if given := self.config.getoption("xmlpath", default=None):
            path = self.config.invocation_params.dir / Path(os.path.expandvars(given)).expanduser()
            if path.is_file():
                root = ElementTree.parse(path).getroot()
                _join_in_junit(next(root.iter("testsuite")), len(self.reports))
                write_atomically(path, ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _join_in_junit(suite: ElementTree.Element, count: int) -> None:
    """The last `count` test cases are the late ones."""

    def uncount(counter: str) -> None:
        suite.set(counter, str(int(suite.attrib[counter]) - 1))

    cases = suite.findall("testcase")
    earlier = {(case.get("classname"), case.get("name")): case for case in reversed(cases[:-count])}
    for late in cases[-count:]:
        case, failure = earlier.get((late.get("classname"), late.get("name"))), late.find("failure")
        if case is None or failure is None:
            continue
        suite.remove(late)
        uncount("tests")
        for old in [child for child in case if child.tag in _COUNTERS]:
            case.remove(old)
            uncount(_COUNTERS[old.tag])
            if old.tag == "failure":
                old.text, failure = f"{old.text}\n\n{failure.text}", old
        case.append(failure)
