"""A finding as the text of a test failure."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_gpucheck.findings import Finding, Location


def headline(finding: Finding) -> str:
    times = f" ({finding.count} times)" if finding.count > 1 else ""
    return f"{finding.rule}: {finding.message}{times}"


def _frame(location: Location) -> list[str]:
    lines = [f"    {location} in {location.function}" if location.function else f"    {location}"]
    return [*lines, f"      {location.line} | {location.source}"] if location.source else lines


def _labelled(label: str, text: str) -> list[str]:
    return [f"  {label}: " + text.replace("\n", "\n" + " " * (len(label) + 4))] if text else []


def render(finding: Finding) -> str:
    paragraphs = [[headline(finding)]]
    if not any(finding.location in part.stack for part in finding.evidence):
        paragraphs.append(_frame(finding.location))
    for part in finding.evidence:
        paragraphs.append([f"  {part.title}", *(line for frame in part.stack for line in _frame(frame))])
    paragraphs.append(_labelled("Why", finding.why) + _labelled("Fix", finding.fix))
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def render_all(findings: Iterable[Finding]) -> str:
    return "\n\n".join(map(render, findings))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
