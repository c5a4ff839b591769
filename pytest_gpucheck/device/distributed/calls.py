"""Numbers a rank's NCCL calls, and tells the observers of them and of the waits for them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from pytest_gpucheck.device.distributed import arguments, gpus
from pytest_gpucheck.device.distributed.events import HOST, Group, Issued, Request, Waited
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.observer import Observer

_UNKNOWN_GROUP = "an NCCL group was made without init_process_group, so its ranks are not known"
_numbers = itertools.count(1)


class _Batch(threading.local):
    """Like ncclGroupStart, it belongs to the thread, whatever the groups."""

    def __init__(self) -> None:
        self.depth = 0
        self.numbers: list[int] = []


_batch = _Batch()


def begin_batch() -> None:
    _batch.depth += 1


def end_batch() -> tuple[int, ...]:
    """Returns the numbers of its calls."""
    numbers = tuple(_batch.numbers)
    _batch.depth = max(_batch.depth - 1, 0)
    if not _batch.depth:
        _batch.numbers.clear()
    return numbers


def in_batch() -> bool:
    return bool(_batch.depth)


def backend_of(process_group: Any, device_type: str = "cuda") -> Any:
    """None if the group has none for this device."""
    if not any(known.type == device_type for known in process_group._device_types):
        return None
    return unwrapped(torch.distributed.ProcessGroup._get_backend(process_group, torch.device(device_type)))


def unwrapped(backend: Any) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each.


def is_nccl(process_group: Any) -> bool:
    return isinstance(backend_of(process_group), getattr(torch.distributed, "ProcessGroupNCCL", ()))


def group_of(process_group: Any) -> Group | None:
    """None for one that `torch.distributed` has not registered."""
    ranks = torch.distributed.distributed_c10d._world.pg_group_ranks.get(process_group)
    return Group(process_group.group_name, tuple(sorted(ranks, key=ranks.__getitem__))) if ranks else None


def describe(
    name: str, values: Mapping[str, Any], group: Group | None, device: int, is_lazy: bool
) -> tuple[Issued, ...]:
    """The calls that one c10d operator makes. `is_lazy`: the group is bound to no device."""
    if group is None:
        feed.not_checked(_UNKNOWN_GROUP, missed=Observer.distributed)
        return ()
    stream, site = feed.tap.stream_id(torch.cuda.current_stream(device)), feed.tap.native.current_site()
    holds_stream, thread = not values.get("async_op", True), threading.get_ident()
    described = list(arguments.describe(name, values, len(group.members)))
    numbers = [next(_numbers) for _ in described]
    if _batch.depth:
        _batch.numbers += numbers
    batch = next(iter(_batch.numbers or numbers * (len(numbers) > 1)), 0)
    calls = []
    for number, one in zip(numbers, described, strict=True):
        has_own_stream = one.is_to_one_peer and is_lazy and not _batch.depth
        request = Request(group, one, gpus.physical(device), has_own_stream, stream, holds_stream, thread)
        calls.append(Issued(number, batch, request, site))
    return tuple(calls)


def announce(calls: Iterable[Issued]) -> None:
    for call in calls:
        feed.tell(Observer.distributed, call)


def announce_wait(
    numbers: Sequence[int] | None, stream: torch.cuda.Stream | None, captured: bool = False
) -> None:
    """With no `numbers`, for all calls; with no `stream`, by the host."""
    if (numbers or numbers is None) and feed.wants(Observer.distributed):
        waiter = HOST if stream is None else feed.tap.stream_id(stream)
        listed = None if numbers is None else tuple(numbers)
        feed.tell(Observer.distributed, Waited(listed, waiter, threading.get_ident(), captured))
