"""The kernels check, as the engine sees it. Imports no torch until it starts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Result, Rule, Unchecked
from pytest_gpucheck.api.probes import Probe
from pytest_gpucheck.api.wording import counted
from pytest_gpucheck.settings.settings import DEVICE

if TYPE_CHECKING:
    from pytest_gpucheck.checks.kernels.watcher import Watcher

_NO_DEVICE = "looking inside kernels needs the simulated GPU"
_WATCHED, _LAUNCHES = "tests", "kernels launched"


class Kernels(Check):
    name = "kernels"
    rules = (
        Rule("out-of-bounds", "A kernel reaches outside the tensor or array that its pointer came from."),
        Rule(
            "kernel-race", "Two threads of a launch use the same memory, one writes, and nothing orders them."
        ),
        Rule("barrier-divergence", "Threads that must meet wait in different places, or some never come."),
        Rule("misaligned-access", "An address is no multiple of the size of the access."),
        Rule("uninitialized-shared", "A kernel uses shared memory that its block never wrote."),
        Rule("wrong-device", "A kernel uses the memory of another GPU than the one it runs on."),
        Rule("autotune-mutation", "The autotuner's trial runs change a Triton kernel's result."),
    )
    needs_device = True
    outside_pytest = True

    _watcher: Watcher | None = None

    def applies_to(self, test: Test) -> bool:
        """On a real GPU it sees nothing, so it claims no test. The summary says so."""
        return self.selected and test.runs_code and self.run.device != "cuda"

    def start(self) -> None:
        if self.run.device == "sim":
            from pytest_gpucheck.checks.kernels.watcher import Watcher

            self._watcher = Watcher(self)

    def begin_test(self, test: Test) -> None:
        if self._watcher:
            self._watcher.test = test

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        if self._watcher:
            findings, launches = self._watcher.take()
            yield from findings
            if launches:
                yield Count(_LAUNCHES, launches)
            if phase == "call":
                yield Count(_WATCHED)
        elif phase == "call":
            yield Unchecked(_NO_DEVICE)

    def summarize(self, counts: Mapping[str, int]) -> str:
        # The xdist controller opens no device, so it goes by whether any worker has watched a test.
        if self.run.device != "sim" and not counts.get(_WATCHED):
            return (
                "these rules did not run, since only the simulator sees inside a kernel. "
                f"{DEVICE.option}=sim runs them"
            )
        launches = counts.get(_LAUNCHES, 0)
        return f"{counted(launches, 'launch')} of CUDA or Triton kernels checked" if launches else ""

    def probes(self) -> Iterator[Probe]:
        from pytest_gpucheck.checks.kernels.probes import probes

        return probes(self.run)
