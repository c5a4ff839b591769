"""Decides what a finding means for its test: severities, suppressions and the baseline. Imports no pytest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from pytest_gpucheck.api.check import Check, Run
from pytest_gpucheck.api.findings import Finding, Result, Rule, Severity
from pytest_gpucheck.policy import baseline, suppressions
from pytest_gpucheck.policy.baseline import Baseline
from pytest_gpucheck.policy.options import BASELINE, DEFAULT_BASELINE, IGNORE, SEVERITY
from pytest_gpucheck.policy.scopes import with_scopes
from pytest_gpucheck.policy.suppressions import Suppression
from pytest_gpucheck.settings.settings import BadSetting, unknown_name


def baseline_path(run: Run) -> Path:
    return Path(run[BASELINE] or run.root / DEFAULT_BASELINE)


class Policy:
    def __init__(
        self, run: Run, rules: Mapping[str, Rule], checks: Mapping[str, Check], updating: bool = False
    ) -> None:
        """`updating`: the baseline is being written, so it covers every finding."""
        self.run, self.rules, self._checks = run, rules, checks  # A conftest may still add to them.
        self.updating = updating
        self.baseline_path = baseline_path(run)
        self.baseline = Baseline()
        self.allowances: Mapping[str, int] = {}  # What a worker needs of the baseline.
        self.ignored = [one for line in run[IGNORE] for one in suppressions.parse_ini_line(IGNORE.key, line)]
        self._severities = dict(entry.split("=") for entry in run[SEVERITY])

    def read_baseline(self) -> None:
        self.baseline = Baseline.read(self.baseline_path)
        self.allowances = self.baseline.allowances()

    def refuse_unknown_rules(self) -> None:
        in_ignores = [rule for suppression in self.ignored for rule in suppression.rules]
        for setting, listed in ((SEVERITY, list(self._severities)), (IGNORE, in_ignores)):
            for name in listed:
                if name not in ("all", *self.rules, *self._checks):
                    raise BadSetting(f"{setting.key}: {unknown_name('rule', name, self.rules)}")

    def severity(self, rule: str) -> str:
        """A rule's own setting wins over its check's, and that over 'all'."""
        known = self.rules.get(rule) or Rule(rule, "")
        given = (self._severities.get(scope) for scope in (rule, known.check, "all"))
        return next(filter(None, given), known.severity)

    def could_have_silenced(self, suppression: Suppression) -> bool:
        """Whether this run says anything of the suppression: it does not if one of its rules is not on."""
        return all(
            self._checks[rule.check].selected and self.severity(rule.name) != "off"
            for rule in self.rules.values()
            if {rule.name, rule.check} & set(suppression.rules)
        )


@dataclass
class Judge:
    """Applies the policy to the findings of one test."""

    policy: Policy
    ignored: Sequence[Suppression] = ()  # By the test's markers.
    expected: Sequence[Suppression] = ()
    rules_met: set[str] = field(default_factory=set)
    _baselined: defaultdict[str, set[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(set))

    def apply(self, results: Iterable[Result], use_baseline: bool = True) -> list[Result]:
        judged = (self._judge(r, use_baseline) if isinstance(r, Finding) else r for r in results)
        return [result for result in judged if result is not None]

    def rules_missing(self) -> list[str]:
        return [rule for marker in self.expected for rule in marker.rules if rule not in self.rules_met]

    def _judge(self, finding: Finding, use_baseline: bool) -> Finding | None:
        self.rules_met.add(finding.rule)
        finding = with_scopes(finding, self.policy.run.root)
        if finding.enforced:
            return replace(finding, severity="error", silenced="", silenced_reason="")
        expecting = next((marker for marker in self.expected if marker.applies_to(finding)), None)
        severity = self.policy.severity(finding.rule)
        if severity == "off":
            return expecting.silence(finding) if expecting else None
        finding = replace(finding, severity=cast(Severity, severity))
        if finding.silenced:
            return finding
        if expecting:
            return expecting.silence(finding)
        for location in filter(None, (finding.location, finding.related)):
            if comment := suppressions.comment_on(
                self.policy.run.root, location, finding.rule, finding.check
            ):
                return comment.silence(finding)
        for suppression in (*self.ignored, *self.policy.ignored):
            if suppression.applies_to(finding):
                return suppression.silence(finding)
        if use_baseline and self._in_baseline(finding):
            return replace(finding, silenced=baseline.SILENCED)
        return finding

    def _in_baseline(self, finding: Finding) -> bool:
        """A further copy of a known line is new, so each entry covers only so many different lines."""
        entry = baseline.Entry.of(finding)
        for key in (entry.key, entry.fingerprint):
            lines = self._baselined[key]
            if (
                finding.cause in lines
                or self.policy.updating
                or len(lines) < self.policy.allowances.get(key, 0)
            ):
                lines.add(finding.cause)
                return True
        return False
