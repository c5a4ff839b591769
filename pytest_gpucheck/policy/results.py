"""The results of a whole run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from pytest_gpucheck.api.findings import (
    Count,
    Deferred,
    Finding,
    Location,
    Result,
    Rule,
    Unchecked,
    WitnessResult,
)
from pytest_gpucheck.policy.suppressions import Suppression


def _weakness(finding: Finding) -> int:
    results = get_args(WitnessResult)
    return (
        results.index(finding.witness.result)
        if finding.witness and finding.witness.result in results
        else len(results)
    )


def merged(findings: Iterable[Finding], repeated: bool = False) -> list[Finding]:
    """One per test and cause. `repeated`: they come from several runs of a test, so counts do not add up."""
    by_key: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        key = (finding.nodeid, finding.cause, finding.silenced)
        if first := by_key.get(key):
            count = max(first.count, finding.count) if repeated else first.count + finding.count
            # Two jobs may differ in their severities, and the stricter one counts.
            stricter = max(first, finding, key=lambda one: (one.fails, one.enforced))
            finding = replace(stricter, count=count, witness=min(first, finding, key=_weakness).witness)
        by_key[key] = finding
    return list(by_key.values())


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """One list per bug, with the finding that tells it best in front. Errors come first."""
    groups: defaultdict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.bug, finding.severity, finding.silenced].append(finding)
    for group in groups.values():
        group.sort(key=lambda one: (_weakness(one), bool(one.fix_at)))
    return sorted(groups.values(), key=lambda group: group[0].severity != "error")


def tests_of(findings: Iterable[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.nodeid for finding in findings))


def other_lines(group: Sequence[Finding]) -> list[Location]:
    """Those that share the bug of the first finding."""
    lines = {str(finding.location): finding.location for finding in group}
    return [line for name, line in lines.items() if name != str(group[0].location)]


@dataclass
class Results:
    device: str = ""
    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    counts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    ran: set[str] = field(default_factory=set)  # The node ids that ran under a check.
    xfailed: set[str] = field(default_factory=set)  # Those whose errors did not fail the run.
    rules: dict[str, Rule] = field(default_factory=dict)
    unused: list[Suppression] = field(default_factory=list)
    # Unused, but perhaps not by tests that did not run.
    needed_elsewhere: set[str] = field(default_factory=set)
    fixed: dict[str, list[str]] = field(default_factory=dict)  # See `Baseline.fixed`.
    is_merged: bool = False

    @classmethod
    def of(cls, device: str, ran: Iterable[str], results: Iterable[Result]) -> Results:
        """In an order that does not depend on which worker ran what."""
        total = cls(device, ran=set(ran))
        findings = []
        for result in results:
            if isinstance(result, Finding):
                findings.append(result)
            elif isinstance(result, Unchecked):
                total.unchecked.append(result)
            elif isinstance(result, Count):
                total.counts[result.check][result.name] += result.value
            else:
                total.deferred.append(result)
        for finding in sorted(
            merged(findings), key=lambda f: (f.nodeid, f.location.path, f.location.line, f.cause)
        ):
            (total.silenced if finding.silenced else total.findings).append(finding)
        total.unchecked = sorted(set(total.unchecked), key=lambda u: (u.nodeid, u.check, u.reason))
        return total

    @property
    def not_checked(self) -> set[str]:
        return {entry.nodeid for entry in self.unchecked}

    @property
    def checked(self) -> set[str]:
        return self.ran - self.not_checked

    @property
    def is_complete(self) -> bool:
        """Whether the run reached all its tests."""
        return all(entry.check != "all" for entry in self.unchecked)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]

    def tests_by_reason(self) -> dict[str, list[str]]:
        """Of those that were not checked."""
        tests: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for entry in self.unchecked:
            tests[entry.reason][entry.nodeid] = None
        return {reason: list(filter(None, nodeids)) for reason, nodeids in tests.items()}

    def note_unused(self, suppressions: Iterable[Suppression]) -> None:
        used = {finding.silenced for finding in self.silenced}
        self.unused = sorted({one.name: one for one in suppressions if one.name not in used}.values())
