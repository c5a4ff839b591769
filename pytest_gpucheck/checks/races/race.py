"""What the detector finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_gpucheck.device.events import Event

RuleName = Literal["stream-race", "reuse-race", "host-race"]


@dataclass(frozen=True)
class Wait:
    wait: Event  # A stream's wait, or the host's synchronize.
    record: Event | None  # What it waited for, unless that is a whole stream or device.


class Doubt(NamedTuple):
    """Two unordered uses of a block, which race or not by what we could not see."""

    earlier: Event
    later: Event  # An access, or a free.


@dataclass
class Race:
    rule: RuleName
    earlier: Event
    later: Event  # In a reuse-race, the owner's next allocation.
    # The free that blames a reuse-race, or that made `earlier`'s block available to `later`.
    free: Event | None = None
    kept_for: tuple[int, ...] = ()  # The streams that were given to record_stream.
    count: int = 1
    # The near misses: the last wait by either side for the other, and by the later side for anything.
    stale_wait: Wait | None = None
    reversed_wait: Wait | None = None
    other_wait: Wait | None = None
    host_wait: Wait | None = None
    surroundings: list[Event] = field(default_factory=list)  # What was queued just before, in order.
