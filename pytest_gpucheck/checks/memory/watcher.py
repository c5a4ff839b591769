"""Hands the device's events to the rules."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_gpucheck.api.check import Check, Test
from pytest_gpucheck.api.findings import Finding, Unchecked
from pytest_gpucheck.checks.memory import uninitialized
from pytest_gpucheck.checks.memory.places import Places
from pytest_gpucheck.device import undefined
from pytest_gpucheck.device.feed import feed, subscribe
from pytest_gpucheck.device.observer import Observer


class Watcher(Observer):
    def __init__(self, check: Check) -> None:
        self._run = check.run
        self._is_simulated = check.run.device == "sim"
        self.subscription = subscribe(check, self)
        self._tap = self.subscription.tap
        if self._is_simulated:
            self.subscription.enter_context(undefined.follow(feed))

    def begin(self) -> None:
        if self._is_simulated:
            undefined.take_uses()  # They belong to no test.

    def rows(self, batch: bytes) -> None:
        pass

    def results(self, test: Test) -> Iterator[Finding | Unchecked]:
        if self._is_simulated and (uses := undefined.take_uses()):
            yield from uninitialized.results(uses, Places(self._tap, self._run.sources, test.location))
