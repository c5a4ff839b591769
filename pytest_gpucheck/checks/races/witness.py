"""In a test's second run: holds the earlier accesses back, and says what that did to each race's values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_gpucheck.api.findings import Finding, Witness
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.device.holding import Difference, Overtaking
from pytest_gpucheck.device.simulation import hold

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap


class SecondRun:
    def __init__(self, tap: Tap, sources: Sources, lines: Collection[str]) -> None:
        self._tap, self._sources = tap, sources
        self._findings: dict[tuple[str, ...], Finding] = {}
        self._lines = lines
        self.hold = hold(tap, lambda site: self._line(site) in lines)

    def results(self, findings: Iterable[Finding], is_last: bool) -> Iterator[Finding]:
        """A finding comes again whenever more is known of it, since a child may not live to the end."""
        if is_last:
            self.hold.close()
        for finding in findings:
            if str(finding.related) in self._lines:
                self._findings.setdefault(finding.cause, finding)
        overtakings = self.hold.overtakings() if self._findings else []
        for cause, finding in self._findings.items():
            witness = self._witness(finding, [one for one in overtakings if self._is_of(one, finding)])
            if witness != finding.witness:
                self._findings[cause] = replace(finding, witness=witness)
                yield self._findings[cause]

    def _line(self, site: int) -> str:
        return str(next(iter(self._tap.stack(site, self._sources)), ""))

    def _is_of(self, overtaking: Overtaking, finding: Finding) -> bool:
        if self._line(overtaking.earlier) != str(finding.related):
            return False
        if finding.rule == "reuse-race":
            return overtaking.is_reuse
        return self._line(overtaking.later) in (str(finding.location), "")

    def _witness(self, finding: Finding, overtakings: list[Overtaking]) -> Witness:
        if self.hold.fault:
            return Witness("not-tried", f"A fault in gpucheck, not in the test: {self.hold.fault!r}")
        held = f"With the {finding.details['earlier']['access']} at {finding.related} held back"
        for one in overtakings:
            if one.difference:
                effect = _effect(one.difference, self._line(one.later) or "the later access", finding)
                return Witness("value-differs", f"{held},\n{effect}.")
        if overtakings:
            return Witness(
                "no-effect", f"{held}, the other access came first, and changed no value this time."
            )
        if finding.rule == "reuse-race":
            return Witness("not-tried", f"{held}, no new tensor was written into the freed memory in time.")
        return Witness("not-tried", f"The simulator could not hold {finding.related} back for long enough.")


def _effect(difference: Difference, later: str, finding: Finding) -> str:
    tensor = f"the {difference.dtype}{list(difference.sizes)} tensor"
    place = f"at {list(difference.index)} of {tensor}" if difference.index else f"in {tensor}"
    values = f"{difference.found} instead of {difference.expected} {place}"
    if difference.effect == "later reads":
        return f"{later} read {values}"
    writer = (
        f"{later} had written a new tensor there" if finding.rule == "reuse-race" else f"{later} came first"
    )
    return f"it {'read' if difference.effect == 'earlier reads' else 'left'} {values}, since {writer}"
