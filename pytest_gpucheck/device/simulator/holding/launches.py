"""Holds back the kernels that run on the PTX engine."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pytest_gpucheck.device.simulator.holding.bridge import Bridge
from pytest_gpucheck.device.simulator.holding.views import View, stretch
from pytest_gpucheck.device.simulator.kernel_memory import find_among
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.ptx.interface import Allocation, Find
from pytest_gpucheck.device.simulator.ptx.kernel import Launch
from pytest_gpucheck.device.simulator.ptx.outcome import Outcome


def launch(
    bridge: Bridge,
    request: Launch,
    finder: Any,
    run: Callable[[Any], Outcome],
    run_again: Callable[[Any], object],
) -> Outcome:
    """Both functions run the kernel with the finder that they get, but only the first tells anyone."""
    __tracebackhide__ = True
    stream = request.device, native.current_stream(request.device)
    known: dict[int, Allocation] = {}
    lock = threading.Lock()

    def find(address: int, result: Any) -> bool:
        if not finder(address, found := Allocation()):
            return False
        result[0] = found
        with lock:
            if found.start not in known:
                known[found.start] = found
                schedule.rehearse_with([stretch(found.start, found.size, reads=True, writes=True)])
        return True

    with bridge.entered() as schedule:
        delays = schedule.delays(stream, bridge.site())
        # A rehearsal could not undo what a kernel does to its module's own variables.
        has_variables = any(one.space.name == "GLOBAL" for one in request.kernel.variables)
        if not (delays or schedule.pending) or (has_variables and not request.is_triton):
            schedule.finish_stream(stream)
            return run(finder)
        with schedule.rehearsal([]):
            outcome = run(Find(find))
            work = bridge.work(stream, list(_views(request, outcome)), lambda: run_again(find_among(known)))
            work.keep_results()
        bridge.queue(work)
        if not delays:
            schedule.finish_stream(stream)
    return outcome


def _views(request: Launch, outcome: Outcome) -> Iterator[View]:
    """An argument where the kernel has used all of one, or else the bytes from its first to its last."""
    arguments = [
        View(
            0, one.address, one.shape, tuple(s * one.item_size for s in one.strides), one.item_size, one.dtype
        )
        for one in request.arguments.values()
    ]
    for storage in outcome.storages:
        for bounds, reads, writes in (
            (storage.read, True, False),
            (storage.written, False, True),
            (storage.updated, True, True),
        ):
            if bounds:
                low, high = bounds[0], bounds[-1]
                whole = (one for one in arguments if (one.low, one.high, one.size) == (low, high, high - low))
                view = next(whole, stretch(low, high - low))
                yield dataclasses.replace(
                    view, base=storage.start, is_pinned=storage.device < 0, reads=reads, writes=writes
                )
