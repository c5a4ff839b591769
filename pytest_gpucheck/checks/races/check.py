"""The races check, as the engine sees it. Imports no torch until it starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import USED_GPU, Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Result, Rule, Unchecked
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.checks.races.options import MARKED_ONLY, MARKER
from pytest_gpucheck.device.selection import has_real_gpu

if TYPE_CHECKING:
    from pytest_gpucheck.checks.races.watcher import Watcher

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
    outside_pytest = True
    enforcing_marker = MARKER
    confirms = True
    counts_gpu_use = True

    _watcher: Watcher | None = None

    def applies_to(self, test: Test) -> bool:
        if test.item is None and not self.run.config:
            return self.selected
        return test.runs_code and (
            bool(test.markers(MARKER)) or (self.selected and not self.run[MARKED_ONLY])
        )

    def start(self) -> None:
        if self.run.device != "none" or has_real_gpu():  # With the plugin off, a marker opens no device.
            from pytest_gpucheck.checks.races.watcher import Watcher

            self._watcher = Watcher(self)

    def build(self) -> None:
        from pytest_gpucheck.checks.races import library

        library.load()

    def begin_test(self, test: Test) -> None:
        if self._watcher:
            self._watcher.begin()

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if not self._watcher:
            if phase == "call":
                yield Unchecked(_NO_DEVICE)
            return
        try:
            yield from self._watcher.results(test, phase)
        finally:
            streams = self._watcher.end() if phase == "teardown" else 0
        if streams:
            yield Count(USED_GPU)
        if streams > 1:
            yield Count("used several streams")

    def summarize(self, counts: Mapping[str, int]) -> str:
        on_gpu, several = counts.get(USED_GPU, 0), counts.get("used several streams", 0)
        return f"{counted(on_gpu, 'test')} used the GPU, {several} of them several streams"
