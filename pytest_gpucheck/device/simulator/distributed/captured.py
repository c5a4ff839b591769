"""A collective inside a CUDA graph: its capture moves no data, and each replay does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pytest_gpucheck.device.simulator.distributed import held, host
from pytest_gpucheck.device.simulator.distributed.lanes import Lane
from pytest_gpucheck.device.simulator.distributed.transport import Transfer
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import cuda


def queue(
    lane: Lane,
    stream: Any,
    begin: Callable[..., Transfer],
    arguments: list[Any],
    uses: Sequence[Tensor],
    writes: Sequence[Tensor],
) -> Transfer:
    """As `Lane.queue`. A replay starts the transfer here, and completes it where the capture waits for it."""
    storages = [tensor.untyped_storage() for tensor in uses]
    # A graph keeps no tensor alive: the allocator may hand its block out again.
    same_arguments, same_uses, same_writes = host.all_by_address(arguments, list(uses), list(writes))
    latest: list[Transfer] = []

    def start() -> None:
        held.before_transfer(lane)
        latest[:] = [lane.queue(lambda: begin(*same_arguments), same_uses, same_writes)]

    with cuda.stream(stream):
        native.capture_call(start, [storage._cdata for storage in storages])

    def stand_in() -> Transfer:
        # The kernels captured next do run, and must not index with uninitialised memory. It is undone later.
        for output in writes:
            host.alias(output).zero_()
        return Transfer(
            lambda: native.capture_call(lambda: lane.complete(next(iter(latest), None)), []), lambda: False
        )

    return lane.queue(stand_in, uses, writes)
