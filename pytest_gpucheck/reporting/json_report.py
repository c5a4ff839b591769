"""The JSON report. Its format is versioned: every later release reads what this one writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.files import BadFile, read_versioned, write_atomically
from pytest_gpucheck.api.findings import Count, Finding, Result, Rule, Unchecked, from_fields
from pytest_gpucheck.policy.results import Results, merged
from pytest_gpucheck.policy.suppressions import Suppression
from pytest_gpucheck.reporting import terminal, text

VERSION = 1


def _finding(finding: Finding) -> dict[str, Any]:
    data = finding.to_json()
    # JSON has no NaN or Infinity, and other readers refuse Python's way of writing them.
    return {**data, "details": json.loads(json.dumps(data["details"]), parse_constant=str)}


def render(results: Results) -> str:
    report = {
        "version": VERSION,
        **({"merged": True} if results.is_merged else {}),
        "device": results.device,
        "findings": list(map(_finding, results.findings)),
        "silenced": list(map(_finding, results.silenced)),
        "unchecked": [{"reason": e.reason, "check": e.check, "nodeid": e.nodeid} for e in results.unchecked],
        "checked": sorted(results.checked),
        "xfailed": sorted(results.xfailed),
        "counts": {check: dict(sorted(counts.items())) for check, counts in sorted(results.counts.items())},
        "rules": [asdict(rule) for _, rule in sorted(results.rules.items())],
        "unused_suppressions": list(map(asdict, results.unused)),
        "fixed": dict(sorted(results.fixed.items())),
    }
    return json.dumps(report, indent=1) + "\n"


def write(results: Results, path: Path) -> None:
    write_atomically(path, render(results))


def read(path: Path) -> Results:
    data = read_versioned(path, "report", VERSION)
    try:
        listed: list[Result] = list(map(Finding.from_json, [*data["findings"], *data.get("silenced", ())]))
        listed += [from_fields(Unchecked, entry) for entry in data["unchecked"]]
        for check, counts in data.get("counts", {}).items():
            listed += [Count(name, value, check) for name, value in counts.items()]
        results = Results.of(data.get("device", ""), data.get("checked", ()), listed)
        results.xfailed = set(data.get("xfailed", ()))
        results.rules = {rule["name"]: from_fields(Rule, rule) for rule in data.get("rules", ())}
        results.unused = list(map(Suppression.from_json, data.get("unused_suppressions", ())))
        results.fixed = dict(data.get("fixed", {}))
        # What would trip a report over a value of the wrong type trips these now, while the file is known.
        list(terminal.summary(merge([results]), verbose=True))
        list(map(text.render, results.findings))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise BadFile(f"{path} is not a gpucheck report, or is corrupt: {cause}.") from None
    return results


def merge(shards: Sequence[Results]) -> Results:
    """As one run of all their tests would have given it."""
    findings = [finding for shard in shards for finding in (*shard.findings, *shard.silenced)]
    unchecked = [entry for shard in shards for entry in shard.unchecked]
    device = "; ".join(sorted({device for shard in shards for device in shard.device.split("; ")}))
    ran = [nodeid for shard in shards for nodeid in shard.ran]
    total = Results.of(device, ran, [*merged(findings, repeated=True), *unchecked])
    for shard in shards:
        for check, counts in shard.counts.items():
            total.counts[check].update(counts)
        total.rules |= shard.rules
        for key, tests in shard.fixed.items():
            total.fixed[key] = sorted({*total.fixed.get(key, ()), *tests})
    failed = {error.nodeid for shard in shards for error in shard.errors if error.nodeid not in shard.xfailed}
    total.xfailed = {nodeid for shard in shards for nodeid in shard.xfailed} - failed
    total.note_unused(unused for shard in shards for unused in shard.unused)
    return total
