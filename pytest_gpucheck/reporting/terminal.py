"""The summary at the end of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy.results import Results, by_cause, other_lines, tests_of
from pytest_gpucheck.policy.suppressions import Suppression
from pytest_gpucheck.reporting.text import headline, one_line, render
from pytest_gpucheck.settings.settings import suggestion

Line = tuple[str, Literal["", "red", "yellow"]]

_TESTS_NAMED_PER_REASON = 3
_LONGEST_LIST = 50


def totals(results: Results, unit: str = "test") -> str:
    errors = len(results.errors)
    parts = [f"{counted(len(results.checked), unit)} checked", f"{len(results.not_checked)} not checked"]
    parts.append(counted(errors, "error"))
    if warnings := len(results.findings) - errors:
        parts.append(counted(warnings, "warning"))
    if results.silenced:
        parts.append(f"{len(results.silenced)} silenced")
    return ", ".join(parts)


def misspelling(suppression: Suppression, results: Results) -> str:
    """Only a comment can get this far with an unknown rule."""
    known = ["all", *results.rules, *(rule.check for rule in results.rules.values())]
    unknown = [rule for rule in suppression.rules if rule not in known]
    return f"unknown rule '{unknown[0]}'.{suggestion(unknown[0], results.rules)}" if unknown else ""


def summary(
    results: Results,
    notes: Sequence[str] = (),
    problems: Sequence[str] = (),
    verbose: bool = False,
    in_full: Collection[str] = (),
    unit: str = "test",
) -> Iterator[Line]:
    """An error's full text is in its test's failure, unless the test is listed in `in_full`."""
    limit = None if verbose else _LONGEST_LIST
    groups = [[finding] for finding in results.findings] if verbose else by_cause(results.findings)
    for group in groups[:limit]:
        yield from _finding(group, results.xfailed, in_full)
    yield from _left_out(len(groups), limit, "")
    reasons = results.tests_by_reason()
    for reason, tests in list(reasons.items())[:limit]:
        yield one_line(f"not checked: {reason}"), "yellow"
        named = None if verbose else _TESTS_NAMED_PER_REASON
        yield from ((one_line(f"  {nodeid}"), "") for nodeid in tests[:named])
        yield from _left_out(len(tests), named, "  ")
    yield from _left_out(len(reasons), limit, "")
    yield from _unused(results, limit)
    if verbose:
        for by, number in sorted(Counter(finding.silenced for finding in results.silenced).items()):
            yield one_line(f"{counted(number, 'finding')} silenced by {by}"), ""
    yield one_line(f"{totals(results, unit)}; {results.device}"), ""
    yield from ((one_line(line), "") for note in notes for line in note.split("\n"))
    yield from ((one_line(f"gpucheck: {problem}"), "red") for problem in problems)


def _finding(group: Sequence[Finding], xfailed: Collection[str], in_full: Collection[str]) -> Iterator[Line]:
    first = next((finding for finding in group if finding.nodeid not in xfailed), group[0])
    test = first.nodeid + " (xfailed)" * (first.nodeid in xfailed)
    test += f" and {counted(more, 'more test')}" if (more := len(tests_of(group)) - 1) else ""
    others = other_lines([first, *group])
    if first.nodeid in in_full or not first.fails:
        yield one_line(f"{first.severity} in {test}"), "red" if first.fails else "yellow"
        yield render(first, others) + "\n", ""
    else:
        yield one_line(f"{test}: {headline(first)}"), "red"
        if others:
            yield one_line(f"  and {counted(len(others), 'more line')}, with one fix at {first.bug[1]}"), ""
        if first.witness:
            yield one_line(f"  witness: {first.witness.result}"), ""


def _unused(results: Results, limit: int | None) -> Iterator[Line]:
    lines = []
    for unused in results.unused:
        unsure = unused.name in results.needed_elsewhere
        if mistake := misspelling(unused, results):
            lines.append(f"{unused.name}: {mistake}")
        elif not unsure or limit is None:
            reason = f" ({unused.reason})" if unused.reason else ""
            lines.append(f"unused{' in this partial run' * unsure}: {unused.name}{reason}")
    yield from ((one_line(line), "yellow") for line in lines[:limit])
    yield from _left_out(len(lines), limit, "")


def _left_out(number: int, limit: int | None, indent: str) -> Iterator[Line]:
    if limit is not None and number > limit:
        yield f"{indent}and {number - limit} more (-v lists them)", ""
