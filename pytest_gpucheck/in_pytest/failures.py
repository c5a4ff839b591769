"""Rewrites the failures that the terminal is about to show, with what only the end of the run knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pytest

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.in_pytest.runner import failing, results_of
from pytest_gpucheck.policy.results import by_cause, merged
from pytest_gpucheck.reporting.text import render_all


class Failures:
    """JUnit's entries are written by then, so each of those stays whole."""

    def __init__(self, has_witnesses: bool) -> None:
        self._has_witnesses = has_witnesses
        self._reports: list[tuple[pytest.TestReport, list[Finding]]] = []

    def add(self, report: pytest.TestReport) -> None:
        errors = merged(failing(results_of(report))) if report.failed else []
        if errors and (self._has_witnesses or any(error.fix_at for error in errors)):
            self._reports.append((report, errors))

    def rewrite(self, findings: Sequence[Finding]) -> None:
        """Each finding gains its witness, and a bug that one fix mends is told in full only once."""
        witnesses = {(finding.nodeid, finding.cause): finding.witness for finding in findings}
        shown = {(error.nodeid, error.cause) for _, errors in self._reports for error in errors}
        mended = (one for one in findings if one.fix_at and one.fails and (one.nodeid, one.cause) in shown)
        shown_in = {group[0].bug: group[0].nodeid for group in by_cause(mended)}
        for report, errors in self._reports:
            new = [replace(error, witness=witnesses.get((error.nodeid, error.cause))) for error in errors]
            _replace(report, render_all(errors), render_all(new, shown_in))


def _replace(report: pytest.TestReport, old: str, new: str) -> None:
    if isinstance(report.longrepr, str):
        report.longrepr = report.longrepr.replace(old, new)
    elif sections := getattr(report.longrepr, "sections", None):
        sections[:] = [(name, text.replace(old, new), *rest) for name, text, *rest in sections]
