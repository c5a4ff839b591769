"""The parts of the simulator that a check can switch on. Imports no torch until one does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pytest_gpucheck.device import undefined
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.mixing import Operand

if TYPE_CHECKING:
    from pytest_gpucheck.device.simulator.holding.bridge import Bridge
    from pytest_gpucheck.device.tap.tap import Tap


@contextlib.contextmanager
def following_undefined() -> Iterator[None]:
    """Memory that is allocated already counts as defined."""
    from pytest_gpucheck.device.simulator import shadow, shadow_hooks

    with shadow_hooks.installed(feed):
        undefined.shadow = shadow
        try:
            yield
        finally:
            undefined.shadow = None


def hold(tap: Tap, is_held: Callable[[int], bool]) -> Bridge:
    """Until it is closed, the work of these sites, and all that waits for it, runs only when it must."""
    from pytest_gpucheck.device.simulator.holding.bridge import Bridge

    return Bridge(tap, is_held)


class Origins(contextlib.ExitStack):
    """Until it is closed, the simulator remembers where each tensor was made, on the host too."""

    def __init__(self, tap: Tap) -> None:
        from pytest_gpucheck.device.simulator import origins

        super().__init__()
        self._tap, self._native = tap, origins
        self.enter_context(origins.following(tap))

    def refused(self, error: BaseException) -> tuple[str, list[Operand]]:
        """The operator and its tensors, if it was the simulator that raised this error."""
        return self._native.refused(str(error))

    def of(self, name: str, value: object) -> Operand | None:
        """None for anything but a tensor with memory."""
        return self._native.operand(self._tap, name, value)
