"""The user's words for the tap's numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_gpucheck.api.findings import Location
from pytest_gpucheck.api.sources import Sources
from pytest_gpucheck.device.events import Layout

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap


@dataclass(frozen=True)
class Places:
    tap: Tap
    sources: Sources
    test: Location
    is_simulated: bool

    def stack(self, site: int) -> tuple[Location, ...]:
        return tuple(dict.fromkeys(self.tap.stack(site, self.sources)))  # Nested wrappers repeat a line.

    def line(self, site: int) -> Location | None:
        return next(iter(self.stack(site)), None)

    def blamed(self, site: int) -> Location:
        """A thread may have no Python frames."""
        return self.line(site) or self.test

    def operator(self, op: int) -> str:
        return self.tap.operator(op).name

    def tensor(self, layout: Layout) -> str:
        return layout.in_words(self.is_simulated)
