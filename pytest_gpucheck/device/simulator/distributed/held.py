"""Collectives while work is held back. See `holding`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pytest_gpucheck.device.simulator.distributed import host
from pytest_gpucheck.device.simulator.distributed.lanes import Lane
from pytest_gpucheck.device.simulator.distributed.transport import Transfer
from pytest_gpucheck.device.simulator.holding.bridge import Bridge
from pytest_gpucheck.device.simulator.holding.views import View
from pytest_gpucheck.device.simulator.patching import cuda

# Like an event that each collective records and the next waits for: peers expect them in the program's order.
_IN_ORDER = object()
_IN_PLACE = ("allreduce", "reduce_", "broadcast")


def before_transfer(lane: Lane) -> None:
    """For one that is not held back: whatever it comes after runs first."""
    if not (bridge := Bridge.current):
        return
    with bridge.entered() as schedule:
        schedule.finish_event(_IN_ORDER)
        for stream in (cuda.current_stream(lane.stream.device), lane.stream):
            schedule.finish_stream((stream.device_index, stream.cuda_stream))


def is_concerned() -> bool:
    if not (bridge := Bridge.current):
        return False
    with bridge.entered() as schedule:
        return bool(schedule.pending) or schedule.is_held(bridge.site())


def queue(
    name: str,
    lane: Lane,
    stream: Any,
    begin: Callable[..., Transfer],
    arguments: list[Any],
    uses: Sequence[Tensor],
    writes: Sequence[Tensor],
) -> Transfer:
    """As `Lane.queue`, but the whole collective is one piece of the stream's work."""
    bridge = Bridge.current
    assert bridge
    in_place = name.startswith(_IN_PLACE) and not name.startswith("reduce_scatter")
    same_arguments, same_uses, same_writes = host.all_by_address(arguments, list(uses), list(writes))
    with host.behind_the_scenes():
        # The outputs come first among the tensors.
        views = [
            _view(tensor, reads=in_place or number >= len(writes), writes=number < len(writes))
            for number, tensor in enumerate(uses)
            if tensor.numel()
        ]

    def run() -> None:
        lane.complete(lane.queue(lambda: begin(*same_arguments), same_uses, same_writes))

    key = stream.device_index, stream.cuda_stream
    with bridge.entered() as schedule:
        schedule.wait(key, _IN_ORDER)
        work = bridge.work(key, views, run)
        work.results = {view: 0 for view in views if view.writes}  # Only the peers know better.
        bridge.queue(work)
        schedule.record(key, _IN_ORDER)
    return Transfer(is_over=True)


def _view(tensor: Tensor, reads: bool, writes: bool) -> View:
    size, dtype = tensor.element_size(), str(tensor.dtype).removeprefix("torch.")
    strides = tuple(stride * size for stride in tensor.stride())
    base = tensor.untyped_storage().data_ptr()
    return View(base, tensor.data_ptr(), tuple(tensor.shape), strides, size, dtype, False, reads, writes)
