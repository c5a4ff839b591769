"""The races check, as the engine sees it. Imports no torch until it starts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Finding, Location, Result, Rule, Unchecked
from pytest_gpucheck.device.selection import has_real_gpu
from pytest_gpucheck.reporting.text import counted
from pytest_gpucheck.settings.settings import Setting

if TYPE_CHECKING:
    from pytest_gpucheck.checks.races.watcher import Watcher

MARKER = "no_race"
MARKED_ONLY = Setting(
    "gpucheck_races_marked_only", f"Look for races only in tests marked {MARKER}.", False, "bool"
)
WATCH_NUMPY = Setting(
    "gpucheck_races_numpy",
    "numpy() of a pinned tensor returns an ndarray subclass whose reads and writes are checked.",
    True,
    "bool",
)
_NO_DEVICE = "looking for races needs a GPU, or the simulated one that --gpucheck brings"


class Races(Check):
    name = "races"
    rules = (
        Rule("stream-race", "Two streams use the same memory, one of them writes, and nothing orders them."),
        Rule(
            "reuse-race", "A tensor is freed, and its memory reused, while another stream may still use it."
        ),
        Rule("host-race", "The CPU uses pinned memory before a non_blocking copy is done with it."),
    )
    needs_device = True
    settings = (MARKED_ONLY, WATCH_NUMPY)
    markers = (f"{MARKER}: a race fails this test, whatever gpucheck's settings and baseline say.",)

    _watcher: Watcher | None = None

    def applies_to(self, test: Test) -> bool:
        if test.item is None:
            return self.selected
        runs_code = hasattr(test.item, "fixturenames")  # A scanned source file is an item too.
        return runs_code and (bool(test.markers(MARKER)) or (self.selected and not self.run[MARKED_ONLY]))

    def start(self) -> None:
        self._resources = contextlib.ExitStack()
        if self.run.device != "none" or has_real_gpu():
            from pytest_gpucheck.checks.races.watcher import watching

            self._watcher = self._resources.enter_context(watching(self.run, self.run[WATCH_NUMPY]))

    def stop(self) -> None:
        self._watcher = None
        self._resources.close()

    def begin_test(self, test: Test) -> None:
        if self._watcher:
            self._watcher.begin()

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if not self._watcher:
            if phase == "call":
                yield Unchecked(_NO_DEVICE)
            return
        try:
            for result in self._watcher.results(lambda: self._location_of(test)):
                must_be_clean = bool(test.markers(MARKER))
                yield replace(result, enforced=must_be_clean) if isinstance(result, Finding) else result
        finally:
            streams = self._watcher.end() if phase == "teardown" else 0
        if streams:
            yield Count("used the GPU")
        if streams > 1:
            yield Count("used several streams")

    def summarize(self, counts: Mapping[str, int]) -> str:
        on_gpu, several = counts.get("used the GPU", 0), counts.get("used several streams", 0)
        return f"{counted(on_gpu, 'test')} used the GPU, {several} of them several streams"

    def _location_of(self, test: Test) -> Location:
        path, line, name = test.item.location if test.item else (test.nodeid.partition("::")[0], 0, "")
        return self.run.sources.locate(path, (line or 0) + 1, name)


def pytest_gpucheck_checks() -> list[type[Check]]:
    return [Races]
