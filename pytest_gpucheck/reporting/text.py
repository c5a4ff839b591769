"""A finding as the text of a test failure."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pytest_gpucheck.api.findings import Finding, Location
from pytest_gpucheck.api.wording import counted

_FINDINGS_IN_FULL = 50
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


def render(finding: Finding) -> str:
    paragraphs = [[headline(finding)]]
    if not any(finding.location in part.stack for part in finding.evidence):
        paragraphs.append(_frame(finding.location))
    for part in finding.evidence:
        paragraphs.append(
            [*f"  {part.title}".split("\n"), *(line for frame in part.stack for line in _frame(frame))]
        )
    paragraphs.append(
        _labelled("Why", finding.why) + _labelled("Fix", finding.fix) + _labelled("See", finding.help)
    )
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in paragraphs if lines)


def render_all(findings: Iterable[Finding]) -> str:
    listed = list(findings)
    texts = list(map(render, listed[:_FINDINGS_IN_FULL]))
    if more := len(listed) - len(texts):
        texts.append(f"And {counted(more, 'more finding')}, which --gpucheck-json and --gpucheck-html give.")
    return "\n\n".join(texts)
