"""Moves bytes between the ranks of one group. As in NCCL, messages match by their order alone."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.api.wording import numbered
from pytest_gpucheck.device.simulator.distributed import host, stalls
from pytest_gpucheck.device.simulator.distributed.mailbox import Label, Mailbox
from pytest_gpucheck.device.simulator.distributed.stalls import Wait

_COLLECTIVE, _TO_ONE_PEER = range(2)  # Channels.
_PATIENCE = 0.25  # Seconds between two looks at whether a wait can end. It decides no verdict.
_STORE_POLL = 0.01
_CLOSED = "the group has been destroyed or aborted"


def _nothing(*arguments: object) -> None:
    pass


@dataclass(eq=False)
class Transfer:
    """Its inputs have been read. `start` sends them, and `complete` writes the outputs."""

    complete: Callable[[], object] = _nothing
    has_arrived: Callable[[], bool] = lambda: True
    start: Callable[[Wait], object] = _nothing
    wait: Callable[[Wait], object] = _nothing  # Until it has arrived. Without this, `complete` waits.
    writes: Sequence[range] = ()  # Addresses.
    numbers: tuple[int, ...] = ()
    is_over: bool = False
    error: str = ""  # Why it will never be complete.


def _bytes(values: Tensor | None) -> bytes:
    if values is None or not values.numel():
        return b""
    values = values.contiguous()
    return bytes((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def _tensor(data: bytearray) -> Tensor:
    return (
        torch.frombuffer(data, dtype=torch.uint8)
        if data
        else torch.empty(0, dtype=torch.uint8, device=host.CPU)
    )


class Transport:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta, members: Sequence[int]) -> None:
        """Groups of different `members` have one name if some rank has left out a `new_group`."""
        self.rank, self.size, self.timeout = rank, size, timeout
        self._members = list(members) or list(range(size))
        self._mailbox = Mailbox(rank)
        self.close = weakref.finalize(self, self._mailbox.close)
        self.close.atexit = False  # The program's own handlers may still communicate.
        self._expected: Counter[tuple[int, int]] = Counter()
        self._store, self._prefix = store, f"gpucheck/{self._members}"
        self._last_poll = time.monotonic()
        if size > 1:
            try:
                self._prefix += f"/{store.add(f'{self._prefix}/uses of {rank}', 1)}"  # A name can return.
                store.set(f"{self._prefix}/{rank}", self._mailbox.listen())
            except (
                torch.distributed.DistError
            ):  # Its host has ended. NCCL would notice only at the first call.
                self._store = None

    def exchange(
        self, parts: Sequence[Tensor | None], sizes: Sequence[int], deliver: Callable[[list[Tensor]], object]
    ) -> Transfer:
        """Sends each rank its part. `deliver` gets the bytes from each rank, whose numbers are `sizes`."""
        read = {key: _bytes(part) for key, part in {id(part): part for part in parts}.items()}
        outgoing = {peer: read[id(part)] for peer, part in enumerate(parts)}
        return self._transfer(_COLLECTIVE, outgoing, dict(enumerate(sizes)), deliver)

    def send(self, values: Tensor, peer: int) -> Transfer:
        """The message is buffered, so two ranks may both send first."""
        return self._transfer(_TO_ONE_PEER, {self._checked(peer): _bytes(values)}, {}, _nothing)

    def receive(self, size: int, peer: int, deliver: Callable[[Tensor], object]) -> Transfer:
        return self._transfer(_TO_ONE_PEER, {}, {self._checked(peer): size}, lambda parts: deliver(*parts))

    def _checked(self, peer: int) -> int:
        if not 0 <= peer < self.size:
            raise ValueError(f"invalid peer rank: {peer}")
        return peer

    def _transfer(
        self,
        channel: int,
        outgoing: dict[int, bytes],
        sizes: Mapping[int, int],
        deliver: Callable[[list[Tensor]], object],
    ) -> Transfer:
        mailbox = self._mailbox
        labels: list[Label] = []

        def start(wait: Wait) -> None:
            if mailbox.is_closed:
                raise stalls.error(_CLOSED)
            labels.extend(Label(peer, channel, self._expected[peer, channel]) for peer in sizes)
            self._expected.update((peer, channel) for peer in sizes)
            if not all(map(mailbox.knows, outgoing)):
                self._wait(lambda seconds: self._unknown(outgoing, seconds), wait, needs_store=True)
            while outgoing:
                peer, data = outgoing.popitem()
                mailbox.send(peer, channel, data)

        def await_messages(wait: Wait) -> None:
            self._wait(lambda seconds: [label.sender for label in mailbox.lacks(labels, seconds)], wait)

        def complete() -> None:
            messages = list(map(mailbox.take, labels))
            for (peer, size), message in zip(sizes.items(), messages, strict=True):
                if len(message) != size:
                    sender = self._members[peer]
                    raise stalls.error(
                        f"rank {sender} sent {len(message)} bytes, where this call expects {size}"
                    )
            deliver(list(map(_tensor, messages)))

        return Transfer(complete, lambda: not mailbox.lacks(labels), start, await_messages)

    def _unknown(self, peers: Collection[int], seconds: float = 0) -> list[int]:
        """Connects to these for that long. Returns those that have not made the group yet."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                for peer in peers:
                    key = f"{self._prefix}/{peer}"
                    if self._store and not self._mailbox.knows(peer) and self._store.check([key]):
                        self._mailbox.connect(peer, self._store.get(key).decode())
            except torch.distributed.DistError:
                self._store = None
            unknown = [peer for peer in peers if not self._mailbox.knows(peer)]
            if not unknown or time.monotonic() >= deadline:
                return unknown
            time.sleep(_STORE_POLL)

    def _wait(self, lacking: Callable[[float], list[int]], wait: Wait, needs_store: bool = False) -> None:
        """`lacking` waits for some seconds at most, and returns the peers that it still waits for."""
        __tracebackhide__ = True
        if not lacking(0):
            return
        if wait.only_polls:
            if time.monotonic() > self._last_poll + _PATIENCE:
                self._last_poll = time.monotonic()
                self._give_up_if_hopeless(lacking, wait)
            return
        limit = (wait.timeout or self.timeout).total_seconds()
        deadline = time.monotonic() + limit
        with stalls.waiting(wait):
            while peers := lacking(min(_PATIENCE, limit)):
                trouble = "the store's host has ended" if needs_store and not self._store else ""
                if time.monotonic() > deadline:
                    trouble = f"timed out after {limit:g} s of waiting for {self._names(peers)}"
                self._give_up_if_hopeless(lacking, wait, trouble)

    def _give_up_if_hopeless(
        self, lacking: Callable[[float], list[int]], wait: Wait, trouble: str = ""
    ) -> None:
        __tracebackhide__ = True
        self._unknown(lacking(0))  # Only a connection shows that a peer has gone.
        if gone := set(self._mailbox.gone).intersection(lacking(0)):
            trouble = f"{self._names(gone)} ended, or left the group, before this call was complete"
        verdict = stalls.verdict(wait)
        if verdict or (trouble := _CLOSED if self._mailbox.is_closed else trouble):
            self.close()  # As NCCL's watchdog does. The peers then stop waiting for us.
            raise verdict or stalls.error(trouble)

    def _names(self, peers: Collection[int]) -> str:
        return numbered("rank", [self._members[peer] for peer in peers])
