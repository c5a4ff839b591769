"""Tells the checks what a launch on the PTX engine did."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from pytest_gpucheck.device.events import ATOMIC, READ, READ_SOME, WRITE, WRITE_SOME
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.kernel_events import Cause, NonFiniteResult, Screened
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulator.kernel_memory import float_tensor_at, report_undefined_address
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.ptx.kernel import NANS, Launch
from pytest_gpucheck.device.simulator.ptx.outcome import Outcome
from pytest_gpucheck.device.unobserved import unobserved

Tensors = Mapping[int, tuple[str, torch.Tensor]]  # With their names, by the position of their parameter.


def tell_hazards(launch: Launch, outcome: Outcome) -> None:
    feed.tell(Observer.kernel, launch.title)
    for hazard in outcome.hazards:
        if hazard.cause is not Cause.UNDEFINED_GLOBAL:
            feed.tell(Observer.hazard, hazard)
        elif hazard.memory and hazard.access:
            path, line = hazard.access.lines[-1] if hazard.access.lines else ("", 0)
            report_undefined_address(
                hazard.memory.address + hazard.offset, launch.title.encode(), path.encode(), line
            )
    if outcome.is_incomplete:
        feed.not_checked(f"{launch.title} is too large for all its accesses to be compared", Observer.hazard)


def tell_accesses(launch: Launch, outcome: Outcome, tensors: Tensors) -> None:
    """On the current stream."""
    if not feed.wants(Observer.rows):
        return
    tap = feed.tap
    op, numbers = tap.operator_id(launch.title, *(name for name, _ in tensors.values())), list(tensors)
    with tap.as_kernel(launch.device, native.current_stream(launch.device)):
        for storage in outcome.storages:
            if is_pinned := storage.device < 0:
                tap.native.watch_pinned(storage.start, storage.size)
            kinds = (READ, WRITE, ATOMIC) if storage.is_exact else (READ_SOME, WRITE_SOME, WRITE_SOME)
            for kind, bounds in zip(kinds, (storage.read, storage.written, storage.updated), strict=True):
                if bounds:
                    at = storage.position_of(launch.arguments, bounds[0])
                    number, tensor = (0, None) if at is None else (numbers.index(at), tensors[at][1])
                    tap.touch_runs(
                        kind, op, number, np.frombuffer(bounds, np.int64), tensor, pinned=is_pinned
                    )


def tell_non_finite(launch: Launch, outcome: Outcome, tensors: Tensors) -> None:
    if not any(storage.non_finite_written for storage in outcome.storages) or not feed.wants(
        Observer.non_finite
    ):
        return
    inputs, outputs = [], []
    for storage in outcome.storages:
        changed = storage.written or storage.updated
        position = storage.position_of(launch.arguments, (changed or storage.read)[0])
        with unobserved():
            name, tensor = (
                ("a tensor", float_tensor_at(storage.start)) if position is None else tensors[position]
            )
        if tensor is not None and (storage.read or storage.updated):
            inputs.append(Screened(name, tensor, storage.non_finite_read if changed else None))
        if tensor is not None and changed:
            outputs.append(Screened(name, tensor, storage.non_finite_written))
    scalars = {int.from_bytes(value, "little") for value in launch.parameters}
    has_nan = launch.kernel.has_nan_constant or not scalars.isdisjoint(NANS)
    feed.tell(Observer.non_finite, NonFiniteResult(launch.title, tuple(inputs), tuple(outputs), has_nan))
