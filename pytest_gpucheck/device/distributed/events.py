"""The events of `Observer.distributed`, as plain data. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, NamedTuple

NOBODY: Final = -1  # In the place of a root or peer.
HOST: Final = -1  # In the place of a stream.


class Group(NamedTuple):
    name: str
    members: tuple[int, ...]  # Global ranks, in the group's order.


class Arguments(NamedTuple):
    """What NCCL is told about one call. It knows no shapes."""

    kind: str
    dtype: str = ""
    elements: int = 0  # Where each member has a part, those of one part.
    peer: int = NOBODY  # The root or peer, as a rank within the group.
    operation: str = ""
    # The elements for and from each member, unless all are `elements`.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()

    @property
    def is_to_one_peer(self) -> bool:
        return self.kind in ("send", "recv")


class Request(NamedTuple):
    """All that stays the same when a loop repeats a call."""

    group: Group
    arguments: Arguments
    gpu: str  # The physical one.
    has_own_stream: bool  # It is queued on a stream for its peer, and not on the group's.
    stream: int  # The current one, which it follows.
    holds_stream: bool  # The current stream also waits for it.
    thread: int


class Joined(NamedTuple):
    """The default group has been made."""

    meeting_place: str  # The store's file or port; "" if it has neither.
    rank: int
    size: int


class Left(NamedTuple):
    group: Group | None  # None for all groups.
    site: int
    gives_up: bool = False  # It aborts the group, and so cancels the calls that are open.


class Issued(NamedTuple):
    """An NCCL call, before it moves any data. A graph's replay repeats the numbers of its capture."""

    number: int  # Unique in the process, and never 0.
    batch: int  # The number of the first call of its batch, or 0.
    request: Request
    site: int
    captured: bool = False  # It runs at each replay of the graph that is being captured, and not now.


class Attempted(NamedTuple):
    """Real NCCL has been asked for these calls, and may never return. Empty once it has refused them."""

    calls: tuple[Issued, ...]
    thread: int


class Waited(NamedTuple):
    numbers: tuple[int, ...] | None  # None for all calls so far.
    stream: int
    thread: int
    captured: bool = False


@dataclass
class Stalled:
    """A thread on the simulator has waited a while for its peers. An observer may end that with a verdict."""

    numbers: tuple[int, ...]  # The calls that it waits for.
    # The same for each waiting thread, if no other thread could make a call; else empty.
    all_waits: tuple[tuple[int, ...], ...]
    is_firm: bool  # On a GPU too, these waits would hold up the rank's later calls.
    verdict: str = ""
    blames_simulator: bool = False


class Replicated(NamedTuple):
    """A DistributedDataParallel has been made."""

    model: int
    group: Group
    site: int


class Stepped(NamedTuple):
    """An optimizer's step on a model's parameters is over."""

    model: int
    names: tuple[str, ...]  # Of the parameters that should be equal on all ranks.
    digests: tuple[int, ...]  # One for each name.
    owned: tuple[int, ...]  # The positions of the optimizer's own parameters.
    site: int


Event = Joined | Left | Issued | Attempted | Waited | Stalled | Replicated | Stepped
