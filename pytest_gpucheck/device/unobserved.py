"""Hides our own use of the device from the tap. Imports no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

# Set by the tap while it runs: changes the calling thread's depth of hiding.
adjust_depth: Callable[[int], object] | None = None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Operators, waits and allocations of this thread do not count: reading a value then hides no race."""
    adjust = adjust_depth or int
    adjust(1)
    try:
        yield
    finally:
        adjust(-1)
