"""Hears of each hazard in the thread that launched the kernel, and keeps the findings of one phase."""

from __future__ import annotations

from dataclasses import replace

from pytest_gpucheck.api.check import Check, Test
from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.checks.kernels import places, report
from pytest_gpucheck.device.feed import subscribe
from pytest_gpucheck.device.kernel_events import Hazard
from pytest_gpucheck.device.observer import Observer


class Watcher(Observer):
    test: Test

    def __init__(self, check: Check) -> None:
        self._sources = check.run.sources
        self._rules = {rule.name for rule in check.rules}
        self._found: dict[object, Finding] = {}
        self._launches = 0
        subscribe(check, self)

    def kernel(self, title: str) -> None:
        self._launches += 1

    def hazard(self, hazard: Hazard) -> None:
        if hazard.rule not in self._rules or places.is_nvidias_own(hazard):
            return
        launch = self._sources.user_stack() or (self.test.location,)
        lines = [step.lines if step else None for step in (hazard.access, hazard.other)]
        key = (hazard.cause, hazard.kernel, *lines, launch[0])
        known = self._found.get(key)  # Wording a finding is slow, and a loop can launch it very often.
        self._found[key] = (
            replace(known, count=known.count + 1) if known else report.finding(hazard, launch, self._sources)
        )

    def take(self) -> tuple[list[Finding], int]:
        """The findings and the number of launches since the last call."""
        found, self._found = self._found, {}
        launches, self._launches = self._launches, 0
        return list(found.values()), launches
