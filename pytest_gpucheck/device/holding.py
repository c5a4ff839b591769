"""Holds work back on the simulator, as far as CUDA allows, to see what a race does. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap

Effect = Literal["later reads", "earlier reads", "earlier leaves"]


@dataclass(frozen=True)
class Difference:
    """One element that is not what it is when the work runs in the program's order."""

    effect: Effect  # Which of the two accesses saw or left it.
    dtype: str
    sizes: tuple[int, ...]
    index: tuple[int, ...]
    found: str
    expected: str


@dataclass(frozen=True)
class Overtaking:
    """Two lines used the same memory in the opposite order to the program's. Sites are the tap's."""

    earlier: int
    later: int
    is_reuse: bool  # The memory had been freed, and allocated again.
    difference: Difference | None


class Hold(Protocol):
    fault: Exception | None  # One of ours, after which nothing is held back.

    def rows(self, batch: bytes) -> None:
        """The tap's, which tell what the host does to pinned memory."""

    def overtakings(self) -> list[Overtaking]:
        """So far. One is known once the work that was held back has run."""

    def close(self) -> None:
        """Runs what is left."""


def hold(tap: Tap, is_held: Callable[[int], bool]) -> Hold:
    """Until it is closed, the work of these sites, and all that waits for it, runs only when it must."""
    from pytest_gpucheck.device.simulator.holding.bridge import Bridge

    return Bridge(tap, is_held)


def mend_context() -> None:
    """A wrong value can trip a device-side assert, which would fail every later run too."""
    from pytest_gpucheck.device.simulator.library import native

    native.set_sticky_error(None)
