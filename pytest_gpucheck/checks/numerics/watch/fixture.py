"""What the `watchpoints` fixture gives a test."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

from pytest_gpucheck.checks.numerics.watch.conditions import BadWatchpoint
from pytest_gpucheck.checks.numerics.watch.watchpoint import Hit, Watchpoint

if TYPE_CHECKING:
    import torch

    from pytest_gpucheck.checks.numerics.check import Numerics


class Watchpoints:
    def __init__(self, check: Numerics) -> None:
        self._check = check
        self._watcher = check.watcher()

    def add(
        self,
        target: str | Iterable[str],
        condition: str | int,
        *,
        module: torch.nn.Module | None = None,
        fail: bool = True,
        id: int | None = None,
        **parameters: float | None,
    ) -> Watchpoint:
        """Watches from now on. With `fail=False` the test judges the watchpoint's `hits` itself."""
        __tracebackhide__ = True
        try:
            watchpoint = Watchpoint(target, condition, parameters)
            self._check.add(watchpoint, module=module, fail=fail, id=id)
        except BadWatchpoint as error:
            raise pytest.UsageError(f"gpucheck: {error}") from None
        return watchpoint

    def remove(self, id: int) -> None:
        """Stops watching. The hits so far still count."""
        __tracebackhide__ = True
        try:
            self._watcher.remove(id)
        except BadWatchpoint as error:
            raise pytest.UsageError(f"gpucheck: {error}") from None

    def step(self) -> None:
        """Reads the gradients and starts the next iteration, for a loop that has no optimizer."""
        self._watcher.step()

    @property
    def hits(self) -> list[Hit]:
        """Of all the test's watchpoints, by iteration."""
        hits = [hit for watch in self._watcher.watches for hit in watch.watchpoint.hits]
        return sorted(hits, key=lambda hit: hit.iteration)
