"""The context check."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pytest_gpucheck.api.check import Check, Phase, Run, Test
from pytest_gpucheck.api.findings import Result, Rule
from pytest_gpucheck.api.probes import Probe, require
from pytest_gpucheck.checks.context import options
from pytest_gpucheck.instrument.versions import import_torch

if TYPE_CHECKING:
    from pytest_gpucheck.checks.context.inspector import Inspector
    from pytest_gpucheck.checks.context.scope import Scope

_SHOWN_NOTES = 5


class Context(Check):
    name = "context"
    rules = (
        Rule("stream-leak", "A test leaves another stream current.", "warning"),
        Rule("device-leak", "A test leaves another device current.", "warning"),
        Rule(
            "memory-leak",
            "Device memory that a test allocated outlives it, and no fixture owns it.",
            "warning",
        ),
        Rule("state-leak", "A test leaves one of torch's global settings changed.", "warning"),
        Rule("sticky-error", "A test leaves the CUDA context unusable."),
        Rule("capture-leak", "A test leaves a CUDA graph capture open."),
        Rule("mixed-devices", "A test fails because an operator gets tensors from two devices."),
    )
    needs_device = True

    def __init__(self, run: Run, selected: bool) -> None:
        super().__init__(run, selected)
        self._inspector: Inspector | None = None
        self._scope: Scope | None = None
        self._undo = contextlib.ExitStack()

    def applies_to(self, test: Test) -> bool:
        """A script or a child process leaves nothing for later tests, and a scanned file runs no code."""
        return self.selected and test.item is not None and test.runs_code

    def start(self) -> None:
        if not self.run.config:
            return
        import_torch()
        from pytest_gpucheck.checks.context.inspector import Inspector
        from pytest_gpucheck.checks.context.scope import Scope

        with contextlib.ExitStack() as undo:
            inspector = Inspector(self, undo)
            self._scope = Scope(inspector)
            self.run.config.pluginmanager.register(self._scope, "gpucheck-context")
            self._inspector, self._undo = inspector, undo.pop_all()

    def begin_test(self, test: Test) -> None:
        assert self._inspector and self._scope and test.item
        self._inspector.begin_test(test)
        self._scope.begin(test.item)

    def after_phase(self, test: Test, phase: Phase) -> Iterator[Result]:
        inspector = self._inspector
        assert inspector
        inspector.guarded(inspector.after_phase, phase)
        results, inspector.results = inspector.results, []
        yield from results

    def summarize(self, counts: Mapping[str, int]) -> str:
        notes = sorted(name.removeprefix(options.NOTE) for name in counts if name.startswith(options.NOTE))
        if len(notes) > _SHOWN_NOTES:
            notes[_SHOWN_NOTES:] = [f"and {len(notes) - _SHOWN_NOTES} more"]
        return "; ".join(notes)

    def build(self) -> None:
        from pytest_gpucheck.checks.context import extension

        extension.load("listener")
        extension.load("walker")

    def probes(self) -> Iterator[Probe]:
        yield Probe("the listener hears a change of torch's settings", _try_listener)

    def stop(self) -> None:
        self._undo.close()


def _try_listener() -> None:
    torch = import_torch()
    from pytest_gpucheck.checks.context import extension

    heard: list[bool] = []
    extension.load("listener").listen(
        torch._C._set_grad_enabled, lambda: heard.append(torch.is_grad_enabled())
    )
    try:
        with torch.no_grad():
            pass
    finally:
        extension.load("listener").listen(torch._C._set_grad_enabled, None)
    require(heard[:1] == [False], "leaks will be blamed on whole tests, with no line")
