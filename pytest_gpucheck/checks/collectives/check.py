"""The collectives check. Each rank keeps a log, and the process that runs the test judges them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Test
from pytest_gpucheck.api.findings import Count, Result, Rule, Unchecked
from pytest_gpucheck.api.wording import counted

if TYPE_CHECKING:
    from pytest_gpucheck.checks.collectives.logbook import Logbook
    from pytest_gpucheck.checks.collectives.recorder import Recorder

_MATCHED, _ON_REAL_GPU = "calls matched", "tests on a real GPU"


class Collectives(Check):
    name = "collectives"
    rules = (
        Rule("collective-mismatch", "The ranks of an NCCL group meet in calls that disagree."),
        Rule("collective-deadlock", "An NCCL call can never complete."),
        Rule("shared-device", "Two ranks of one NCCL group use the same GPU."),
        Rule("replica-drift", "After a step, DDP's parameters differ between its ranks.", "warning"),
    )
    needs_device = True
    outside_pytest = True

    _recorder: Recorder | None = None

    def applies_to(self, test: Test) -> bool:
        return self.selected and test.runs_code

    def start(self) -> None:
        self._logbooks: dict[Path, Logbook] = {}
        if self.run.device != "none":
            from pytest_gpucheck.checks.collectives.recorder import Recorder

            self._recorder = Recorder(self)

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        is_over = phase == "teardown"
        if not self._recorder:
            if phase == "call":
                yield Unchecked("following collectives needs a GPU, or the simulated one")
        elif self.run.in_child:
            if is_over:
                self._recorder.end_process()
        elif (folder := self.run.shared_folder) and phase != "setup":
            if is_over and self.run.device == "cuda":
                yield Count(_ON_REAL_GPU)
            if names := os.listdir(folder):  # noqa: PTH208  # Most tests pay only for this.
                yield from self._judge(folder, names, test, is_over)

    def summarize(self, counts: Mapping[str, int]) -> str:
        phrases = (
            [f"{counted(counts[_MATCHED], 'call')} matched across ranks"] if counts.get(_MATCHED) else []
        )
        if counts.get(_ON_REAL_GPU):
            phrases.append("replica-drift does not run on a real GPU")
        return "; ".join(phrases)

    def _judge(self, folder: Path, names: list[str], test: Test, is_over: bool) -> Iterator[Result]:
        from pytest_gpucheck.checks.collectives import log
        from pytest_gpucheck.checks.collectives.logbook import Logbook
        from pytest_gpucheck.checks.collectives.report import Reporter

        for path in sorted(folder / name for name in names if name.startswith(log.PREFIX)):
            # After a fault it is not put back, and is read from its start again.
            logbook = self._logbooks.pop(path, None) or Logbook(path)
            if not is_over:
                logbook.catch_up()
            if not (is_over and logbook.conclude()):
                self._logbooks[path] = logbook
            reporter = Reporter(self.run.sources, test.location, self.run.device == "sim")
            yield from map(reporter.result, logbook.take_problems())
            if matched := logbook.take_matched():
                yield Count(_MATCHED, matched)
            logbook.forget_finished()
