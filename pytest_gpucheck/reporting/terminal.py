"""The summary at the end of a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytest_gpucheck.reporting.text import counted, headline, render
from pytest_gpucheck.results import Results

if TYPE_CHECKING:
    import pytest

_TESTS_NAMED_PER_REASON = 3


def totals(results: Results) -> str:
    errors = sum(finding.severity == "error" for finding in results.findings)
    parts = [f"{counted(len(results.checked), 'test')} checked", f"{len(results.not_checked)} not checked"]
    parts.append(counted(errors, "error"))
    if warnings := len(results.findings) - errors:
        parts.append(counted(warnings, "warning"))
    if results.silenced:
        parts.append(f"{len(results.silenced)} silenced")
    return ", ".join(parts)


def write_summary(
    terminal: pytest.TerminalReporter, results: Results, phrases: Sequence[str], problems: Sequence[str]
) -> None:
    terminal.section("gpucheck")
    for finding in results.findings:
        # An error's full text is in its test's failure; a warning has no other place.
        if finding.severity == "warning":
            terminal.line(f"warning in {finding.nodeid}", yellow=True)
            terminal.line(render(finding) + "\n")
        else:
            terminal.line(f"{finding.nodeid}: {headline(finding)}", red=True)
    tests_by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for entry in results.unchecked:
        tests_by_reason[entry.reason][entry.nodeid] = None
    for reason, tests in tests_by_reason.items():
        terminal.line(f"not checked: {reason}", yellow=True)
        shown = list(tests)[: None if terminal.verbosity > 0 else _TESTS_NAMED_PER_REASON]
        for nodeid in filter(None, shown):
            terminal.line(f"  {nodeid}")
        if hidden := len(tests) - len(shown):
            terminal.line(f"  and {hidden} more (-v lists them)")
    terminal.line(f"{totals(results)}; {results.device}")
    for phrase in phrases:
        terminal.line(phrase)
    for problem in problems:
        terminal.line(f"gpucheck: {problem}", red=True)
