"""What a check can hear from the device. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpucheck.device.graphs import Graph
    from pytest_gpucheck.device.kernel_events import Hazard, NonFiniteResult

from pytest_gpucheck.device.distributed.events import Event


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

    def capture(self, graph: Graph, stream: int, begins: bool) -> None:
        """A CUDA graph's capture begins or ends. Like all events below, it comes after all earlier rows."""

    def replay(self, graph: Graph | None, stream: int, site: int) -> None:
        """A CUDA graph is replayed. It is None if no checked test has seen its capture."""

    def kernel(self, title: str) -> None:
        """The simulator has run one of the user's own kernels."""

    def non_finite(self, result: NonFiniteResult) -> None:
        """That kernel has stored NaN or Inf."""

    def hazard(self, hazard: Hazard) -> None:
        """That kernel did something wrong. The call comes from the thread that launched it."""

    def distributed(self, event: Event) -> None:
        """This process does something as a rank of `torch.distributed`, on the calling thread."""
