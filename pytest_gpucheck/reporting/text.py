"""A finding as the text of a test failure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from pytest_gpucheck.api.findings import Evidence, Finding, Location
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.policy.results import by_cause, other_lines

_FINDINGS_IN_FULL = 50
_OTHER_LINES = 10
_LONGEST_SOURCE = 300
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# What GitHub's runner obeys in a log: `::name ...::` at the start of a line, and `##[name]` anywhere.
_COMMAND = re.compile(r"^(\s*:)(?=:[\w-]+(?: .*)?::)|(##)(?=\[)")


def one_line(text: str) -> str:
    """The user's text, so that it can neither end the line nor steer a terminal or a CI runner."""
    text = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return _COMMAND.sub(lambda found: found[0] + "\\", text)


def headline(finding: Finding) -> str:
    times = f" ({finding.count} times)" if finding.count > 1 else ""
    return one_line(f"{finding.rule}: {finding.message}{times}")


def _frame(location: Location) -> list[str]:
    lines = [f"    {location} in {location.function}" if location.function else f"    {location}"]
    source = location.source[:_LONGEST_SOURCE] + "..." * (len(location.source) > _LONGEST_SOURCE)
    return [*lines, f"      {location.line} | {source}"] if source else lines


def _labelled(label: str, text: str) -> list[str]:
    indented = f"  {label}: " + text.replace("\n", "\n" + " " * (len(label) + 4))
    return indented.split("\n") if text else []


def _witness(finding: Finding) -> list[str]:
    return (
        _labelled("Witness", f"{finding.witness.result}\n{finding.witness.text}") if finding.witness else []
    )


def _join(paragraphs: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def render(finding: Finding, others: Sequence[Location] = ()) -> str:
    """`others`: the further lines that the same fix mends."""
    paragraphs = [[headline(finding)]]
    if not any(finding.location in part.stack for part in finding.evidence):
        paragraphs.append(_frame(finding.location))
    parts = list(finding.evidence)
    if others:
        more = f", of which the first {_OTHER_LINES}" * (len(others) > _OTHER_LINES)
        parts.append(
            Evidence(
                f"The same fix mends {counted(len(others), 'more line')}{more}", tuple(others[:_OTHER_LINES])
            )
        )
    if finding.fix_at and not any(finding.fix_at in part.stack for part in parts):
        parts.append(Evidence("The line to mend", (finding.fix_at,)))
    for part in parts:
        paragraphs.append(
            [*f"  {part.title}".split("\n"), *(line for frame in part.stack for line in _frame(frame))]
        )
    paragraphs.append(_witness(finding))
    paragraphs.append(
        _labelled("Why", finding.why) + _labelled("Fix", finding.fix) + _labelled("See", finding.help)
    )
    return _join(paragraphs)


def render_all(
    findings: Iterable[Finding], shown_in: Mapping[tuple[str, str, str], str] | None = None
) -> str:
    """Each bug once. `shown_in` names, by bug, the test whose failure has its whole text."""
    groups, texts = by_cause(findings), []
    for group in groups[:_FINDINGS_IN_FULL]:
        first = group[0]
        if (test := (shown_in or {}).get(first.bug, first.nodeid)) == first.nodeid:
            texts.append(render(first, other_lines(group)))
        else:
            pointer = f"  The fix at {first.bug[1]} mends this too. It is shown under {test}."
            witness = _labelled("Witness", first.witness.result if first.witness else "")
            texts.append(_join([[headline(first), pointer, *witness]]))
    if more := sum(map(len, groups[_FINDINGS_IN_FULL:])):
        texts.append(f"And {counted(more, 'more finding')}, which --gpucheck-json and --gpucheck-html give.")
    return "\n\n".join(texts)
