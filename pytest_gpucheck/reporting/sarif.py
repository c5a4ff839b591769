"""The SARIF 2.1.0 report, for code scanning."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_gpucheck.api.findings import Finding, Location, Rule
from pytest_gpucheck.policy import baseline
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import manual
from pytest_gpucheck.reporting.checkout import anchor, repository_path
from pytest_gpucheck.reporting.text import one_line

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_LONGEST_DESCRIPTION = 1024  # GitHub's limit.


def _message(*paragraphs: str) -> dict[str, str]:
    """In a message, braces are placeholders and brackets are links."""
    text = re.sub(r"[\\\[\]]", r"\\\g<0>", "\n\n".join(filter(None, paragraphs)))
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _location(location: Location, root: Path) -> dict[str, Any]:
    path = repository_path(location.path, root)
    uri = "file://" * path.startswith("/") + quote(os.fsencode(path))
    region: dict[str, Any] = {"startLine": max(location.line, 1)}
    if location.source:
        region["snippet"] = {"text": location.source}
    logical = {"logicalLocations": [{"name": location.function}]} if location.function else {}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}, **logical}


def _description(summary: str, explanation: str) -> str:
    first = " ".join(explanation.partition("\n\n")[0].split())
    text = _message(summary, re.sub(r"\[(.*?)\]\(.*?\)", r"\1", first))["text"]
    return text if len(text) <= _LONGEST_DESCRIPTION else text[:_LONGEST_DESCRIPTION].rpartition(" ")[0]


def _rule(rule: Rule) -> dict[str, Any]:
    summary = rule.summary or rule.name
    explanation = manual.explanation(rule.check, rule.name)
    described: dict[str, Any] = {
        "id": rule.name,
        "shortDescription": _message(summary),
        "fullDescription": {"text": _description(summary, explanation)},
        "defaultConfiguration": {"level": rule.severity},
        "help": _message(summary, rule.help) | ({"markdown": explanation} if explanation else {}),
    }
    return described | ({"helpUri": rule.help} if re.fullmatch(r"https?://[!-~]+", rule.help) else {})


def _identities(findings: list[Finding]) -> dict[tuple[str, ...], str]:
    """By cause, what stays the same when lines move. Copies of a line in one function are numbered."""
    copies: defaultdict[str, int] = defaultdict(int)
    identities: dict[tuple[str, ...], str] = {}
    for finding in sorted(findings, key=lambda one: (one.location.path, one.location.line, one.cause)):
        if finding.cause not in identities:
            copies[key := baseline.Entry.of(finding).key] += 1
            identities[finding.cause] = f"{key}:{copies[key]}"
    return identities


def _result(finding: Finding, rule_index: int, identity: str, root: Path) -> dict[str, Any]:
    shown = anchor(finding, root)
    titles = {part.stack[0]: part.title for part in reversed(finding.evidence) if part.stack}
    lines = [finding.location, finding.related, *(part.stack[0] for part in finding.evidence if part.stack)]
    others = dict(enumerate(dict.fromkeys(line for line in lines if line and line != shown), 1))
    said = {n: one_line(titles.get(line) or "The other line") for n, line in others.items()}
    why, fix = (finding.why and f"Why: {finding.why}"), (finding.fix and f"Fix: {finding.fix}")
    witness = f"Witness: {finding.witness.result}. {finding.witness.text}" if finding.witness else ""
    message = _message(one_line(finding.message), witness, why, fix, one_line(f"Test: {finding.nodeid}"))
    for n, line in others.items():  # GitHub shows a related location only where the message links to it.
        message["text"] += f"\n\n{_message(said[n])['text']}: [{_message(one_line(str(line)))['text']}]({n})"
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": message,
        "locations": [_location(shown, root)],
        "relatedLocations": [
            {"id": n, **_location(line, root), "message": _message(said[n])} for n, line in others.items()
        ],
        "partialFingerprints": {
            "gpucheck/v1": baseline.fingerprint(finding),
            "primaryLocationLineHash": identity,
        },
        "occurrenceCount": max(finding.count, 1),
        "properties": {"nodeid": finding.nodeid},
    }


def render(results: Results, root: Path) -> str:
    met = {finding.rule: Rule(finding.rule, "", check=finding.check) for finding in results.findings}
    rules = dict(sorted((met | results.rules).items()))
    index = {name: number for number, name in enumerate(rules)}
    identities = _identities(results.findings)
    not_checked = [
        {"level": "warning", "message": _message(f"Not checked: {reason}"), "properties": {"nodeids": tests}}
        for reason, tests in results.tests_by_reason().items()
    ]
    driver = {"name": "pytest-gpucheck", "version": metadata.version("pytest-gpucheck")}
    run = {
        "tool": {"driver": {**driver, "rules": list(map(_rule, rules.values()))}},
        "invocations": [
            {"executionSuccessful": results.is_complete, "toolExecutionNotifications": not_checked}
        ],
        "results": [
            _result(finding, index[finding.rule], identities[finding.cause], root)
            for finding in results.findings
        ],
        "properties": {"device": results.device},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"
