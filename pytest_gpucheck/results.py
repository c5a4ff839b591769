"""The results of a whole run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pytest_gpucheck.findings import Count, Deferred, Finding, Result, Unchecked


@dataclass
class Results:
    device: str = ""
    findings: list[Finding] = field(default_factory=list)
    silenced: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    counts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    ran: set[str] = field(default_factory=set)  # The node ids that ran under a check.

    @classmethod
    def of(cls, device: str, ran: Iterable[str], results: Iterable[Result]) -> Results:
        """In an order that does not depend on which worker ran what."""
        total = cls(device, ran=set(ran))
        merged: dict[tuple[object, ...], Finding] = {}
        for result in results:
            if isinstance(result, Finding):
                key = (result.nodeid, result.rule, str(result.location), str(result.related), result.silenced)
                first = merged.get(key)
                merged[key] = replace(first, count=first.count + result.count) if first else result
            elif isinstance(result, Unchecked):
                total.unchecked.append(result)
            elif isinstance(result, Count):
                total.counts[result.check][result.name] += result.value
            else:
                total.deferred.append(result)
        for finding in sorted(
            merged.values(), key=lambda f: (f.nodeid, f.location.path, f.location.line, f.rule)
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
