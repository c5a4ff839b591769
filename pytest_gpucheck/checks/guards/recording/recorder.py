"""Installs each hook when torch imports the module that it needs, so that other tests pay nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from pytest_gpucheck.checks.guards.graphs import Graph
from pytest_gpucheck.instrument.imports import ImportWatcher

if TYPE_CHECKING:
    from pytest_gpucheck.checks.guards.recording.hooks import Hooks

_WATCHED = {
    "torch.fx.experimental.symbolic_shapes": "watch_shapes",
    "torch._dynamo.output_graph": "watch_graphs",
    "torch._dynamo.guards": "watch_guards",
    "torch._inductor.sizevars": "watch_inductor",
    "torch.export._trace": "watch_export",
}


class Recorder:
    """Calls `deliver` for each compiled frame and exported program, and `complain` about what it misses."""

    def __init__(self, deliver: Callable[[Graph], None], complain: Callable[[str], None]) -> None:
        self.broken = ""  # Why this torch cannot be watched.
        self._callbacks = deliver, complain
        self._hooks: Hooks | None = None
        self._imports = ImportWatcher(
            {module: functools.partial(self._watch, method) for module, method in _WATCHED.items()}
        )

    def start(self) -> None:
        self._imports.start()

    def stop(self) -> None:
        self._imports.stop()
        if self._hooks:
            self._hooks.close()
            self._hooks = None

    def _watch(self, method: str, module: ModuleType) -> None:
        if self.broken:
            return
        try:
            from pytest_gpucheck.checks.guards.recording.hooks import Hooks

            self._hooks = self._hooks or Hooks(*self._callbacks)
            getattr(self._hooks, method)(module)
        except Exception as error:  # The user's import must go on.
            self.broken = f"the guards check does not support this version of torch: {error!r}"
            self.stop()
