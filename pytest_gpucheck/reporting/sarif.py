"""The SARIF 2.1.0 report, for code scanning."""

from __future__ import annotations

import json
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_gpucheck.api.files import repository_path
from pytest_gpucheck.api.findings import Finding, Location, Rule
from pytest_gpucheck.policy import baseline
from pytest_gpucheck.policy.results import Results
from pytest_gpucheck.reporting import manual
from pytest_gpucheck.reporting.text import one_line

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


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


def _rule(rule: Rule) -> dict[str, Any]:
    summary = rule.summary or rule.name
    explanation = manual.explanation(rule.check, rule.name)
    described: dict[str, Any] = {
        "id": rule.name,
        "shortDescription": _message(summary),
        "defaultConfiguration": {"level": rule.severity},
        "help": _message(summary, rule.help) | ({"markdown": explanation} if explanation else {}),
    }
    return described | ({"helpUri": rule.help} if re.fullmatch(r"https?://[!-~]+", rule.help) else {})


def _result(finding: Finding, rule_index: int, root: Path) -> dict[str, Any]:
    places = {part.stack[0]: part.title for part in reversed(finding.evidence) if part.stack}
    others = [*filter(None, [finding.related]), *(part.stack[0] for part in finding.evidence if part.stack)]
    related = [
        {"id": number, **_location(place, root), "message": _message(places.get(place) or "The other line")}
        for number, place in enumerate(dict.fromkeys(o for o in others if o != finding.location), 1)
    ]
    why, fix = (finding.why and f"Why: {finding.why}"), (finding.fix and f"Fix: {finding.fix}")
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message(one_line(finding.message), why, fix, one_line(f"Test: {finding.nodeid}")),
        "locations": [_location(finding.location, root)],
        "relatedLocations": related,
        "partialFingerprints": {"gpucheck/v1": baseline.fingerprint(finding)},
        "occurrenceCount": max(finding.count, 1),
        "properties": {"nodeid": finding.nodeid},
    }


def render(results: Results, root: Path) -> str:
    met = {finding.rule: Rule(finding.rule, "", check=finding.check) for finding in results.findings}
    rules = dict(sorted((met | results.rules).items()))
    index = {name: number for number, name in enumerate(rules)}
    not_checked = [
        {"level": "warning", "message": _message(f"Not checked: {reason}"), "properties": {"nodeids": tests}}
        for reason, tests in results.tests_by_reason().items()
    ]
    driver = {"name": "pytest-gpucheck", "version": metadata.version("pytest-gpucheck")}
    run = {
        "tool": {"driver": {**driver, "rules": list(map(_rule, rules.values()))}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": not_checked}],
        "results": [_result(finding, index[finding.rule], root) for finding in results.findings],
        "properties": {"device": results.device},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"
