"""Moves bytes between the ranks of one group, over gloo on the loopback interface."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pytest_gpucheck.device.simulator.distributed import host
from pytest_gpucheck.device.simulator.distributed.bindings import c10d


@dataclass(eq=False)
class Transfer:
    """Its inputs have been read. `complete` waits for those of the peers, and writes the outputs."""

    complete: Callable[[], object] = lambda: None
    has_arrived: Callable[[], bool] = lambda: True
    writes: Sequence[range] = ()  # Addresses.


def gloo_options(timeout: timedelta, lazy: bool = False) -> Any:
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=lazy)]
    options._threads, options._timeout = 1, timeout
    return options


def _bytes(values: Tensor) -> Tensor:
    return values.reshape(-1).contiguous().view(torch.uint8) if values.numel() else _buffer(0)


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=host.CPU)


class _Waiter(threading.Thread):
    """Gloo's sends and receives cannot be polled, and are cancelled when their work is dropped."""

    def __init__(self, begin: Callable[[], Any], daemon: bool) -> None:
        super().__init__(name="gpucheck-nccl", daemon=daemon)
        self._begin = begin
        self.error: RuntimeError | None = None
        self.start()

    def run(self) -> None:
        try:
            self._begin().wait()
        except RuntimeError as error:
            self.error = error


class Transport:
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._store = store
        self._connections: dict[int | None, Any] = {}
        self._connecting = {peer: threading.Lock() for peer in (None, *range(size))}
        self._messages: Counter[tuple[str, int]] = Counter()
        self._to_self: deque[Tensor] = deque()

    def _connection(self, peer: int | None = None) -> Any:
        """To one peer, or to all. As with NCCL it is made at first use, and that waits for the others."""
        with self._connecting[peer]:
            if peer not in self._connections:
                ranks = list(range(self.size)) if peer is None else sorted((self.rank, peer))
                # A TCPStore serves one thread at a time, and connections to several peers wait in it.
                store = self._store if peer is None else self._store.clone()
                store = c10d.PrefixStore(f"gpucheck {'all' if peer is None else ranks}", store)
                options = gloo_options(self.timeout)
                self._connections[peer] = c10d.ProcessGroupGloo(
                    store, ranks.index(self.rank), len(ranks), options
                )
            return self._connections[peer]

    def exchange(
        self, parts: Sequence[Tensor | None], sizes: Sequence[int], deliver: Callable[[list[Tensor]], object]
    ) -> Transfer:
        """Sends each rank its part. `deliver` gets the bytes from each rank, whose numbers are `sizes`."""
        outgoing = [_buffer(0) if part is None else _bytes(part) for part in parts]
        sent, received = torch.cat(outgoing), _buffer(sum(sizes))
        if self.size == 1:
            return Transfer(lambda: deliver([sent]))
        lengths = [part.numel() for part in outgoing]
        work = self._connection().alltoall_base(received, sent, list(sizes), lengths, c10d.AllToAllOptions())

        def complete() -> None:
            work.wait()
            deliver(list(received.split(list(sizes))))

        return Transfer(complete, work.is_completed)

    def send(self, values: Tensor, peer: int) -> Transfer:
        """The message is buffered, so two ranks may both send first. The process stays until it is taken."""
        message, tag = _bytes(values).clone(), self._tag("to", peer)
        if peer == self.rank:
            self._to_self.append(message)
        else:
            _Waiter(lambda: self._connection(peer).send([message], int(peer > self.rank), tag), daemon=False)
        return Transfer()

    def receive(self, size: int, peer: int, deliver: Callable[[Tensor], object]) -> Transfer:
        if peer == self.rank:
            return Transfer(lambda: deliver(self._to_self.popleft()), lambda: bool(self._to_self))
        message, tag = _buffer(size), self._tag("from", peer)
        waiter = _Waiter(
            lambda: self._connection(peer).recv([message], int(peer > self.rank), tag), daemon=True
        )

        def complete() -> None:
            waiter.join()
            if waiter.error:
                raise waiter.error
            deliver(message)

        return Transfer(complete, lambda: not waiter.is_alive())

    def _tag(self, direction: str, peer: int) -> int:
        """NCCL has no tags: messages match by their order."""
        if not 0 <= peer < self.size:
            raise ValueError(f"invalid peer rank: {peer}")
        self._messages[direction, peer] += 1
        return self._messages[direction, peer]
