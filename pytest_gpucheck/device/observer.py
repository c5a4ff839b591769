"""What a check can hear from the device. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterable


class Observer:
    """Override what you need: the device does no work for an event that nobody overrides.

    Calls come only while the observer's check watches a test. After one has raised, no more come in that
    test, which counts as not checked.
    """

    watches_numpy = False  # Whether rows should include what NumPy does to pinned memory.

    def rows(self, batch: bytes) -> None:
        """The packed events of `events.py`: late, in order, and from one thread at a time."""

    def layouts_in_use(self) -> Iterable[int]:
        """Those of the rows that you keep. Now and then, even between tests, the tap forgets all others."""
        return ()

    def capture(self, graph: object, stream: int, begins: bool) -> None:
        """A CUDA graph's capture begins or ends. Like all events below, it comes after all earlier rows."""

    def replay(self, graph: object, stream: int, site: int) -> None:
        """A CUDA graph is replayed."""
