"""The memory check, as the engine sees it. Imports no torch until it starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Result, Rule, Unchecked

if TYPE_CHECKING:
    from pytest_gpucheck.checks.memory.watcher import Watcher

_NO_DEVICE = "checking memory needs a GPU, or the simulated one that --gpucheck brings"
_ON_A_GPU = "ran on a real GPU"


class Memory(Check):
    name = "memory"
    rules = (
        Rule("uninitialized-read", "A value that comes from memory which nothing wrote is used."),
        Rule("stale-graph", "A CUDA graph's memory has been freed, or overwritten by another graph."),
        Rule("undeclared-write", "A custom operator writes an argument that its schema calls constant."),
    )
    needs_device = True
    outside_pytest = True

    _watcher: Watcher | None = None

    def applies_to(self, test: Test) -> bool:
        return self.selected and test.runs_code

    def start(self) -> None:
        if self.run.device != "none":
            from pytest_gpucheck.checks.memory.watcher import Watcher

            self._watcher = Watcher(self)

    def begin_test(self, test: Test) -> None:
        if self._watcher:
            self._watcher.begin()

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if self._watcher:
            yield from self._watcher.results(test)
            if phase == "call" and self.run.device != "sim":
                yield Count(_ON_A_GPU)
        elif phase == "call":
            yield Unchecked(_NO_DEVICE)

    def summarize(self, counts: Mapping[str, int]) -> str:
        if counts.get(_ON_A_GPU):
            return "uninitialized-read did not run, since it needs --gpucheck-device=sim"
        return ""
