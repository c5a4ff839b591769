"""Workflow commands, which GitHub shows beside the changed lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy.results import Results, by_cause, other_lines, tests_of
from pytest_gpucheck.reporting.checkout import anchor, repository_path
from pytest_gpucheck.reporting.text import one_line, render

_SHOWN_PER_SEVERITY = 10  # GitHub drops any more in one step.


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(one_line(text)).replace(":", "%3A").replace(",", "%2C")


def _command(severity: str, group: Sequence[Finding], root: Path) -> str:
    first = group[0]
    others = f" and {counted(more, 'more test')}" if (more := len(tests_of(group)) - 1) else ""
    place = anchor(first, root)
    file = _property(repository_path(place.path, root))
    title = _property(f"{first.rule} in {first.nodeid}{others}")
    text = render(first, other_lines(group))
    return f"::{severity} file={file},line={max(place.line, 1)},title={title}::{_data(text)}"


def commands(results: Results, root: Path) -> Iterator[str]:
    """One per cause, however many tests meet it."""
    groups, left_out = by_cause(results.findings), 0
    for severity in ("error", "warning"):
        own = [group for group in groups if group[0].severity == severity]
        yield from (_command(severity, group, root) for group in own[:_SHOWN_PER_SEVERITY])
        left_out += len(own[_SHOWN_PER_SEVERITY:])
    if left_out:
        yield f"::notice title=gpucheck::No annotation for {counted(left_out, 'more finding')}: see the log."
    if results.unchecked:
        tests = counted(len(results.not_checked), "test")
        yield f"::notice title=gpucheck::{tests} not checked: see the log."


def print_commands(results: Results, root: Path) -> None:
    """A command counts only at the start of a line, and the user's program may have left one unfinished."""
    print("", *commands(results, root), sep="\n")
