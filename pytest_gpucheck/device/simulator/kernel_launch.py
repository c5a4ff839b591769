"""Runs one launch of a user's kernel on the PTX engine, and tells the checks what it did."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.kernel_events import Argument, Cause, Triple
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulator import kernel_reports, shadow
from pytest_gpucheck.device.simulator.holding.bridge import Bridge
from pytest_gpucheck.device.simulator.kernel_memory import (
    UNDEFINED_BYTES,
    Snapshots,
    close_masks,
    find,
    find_among,
)
from pytest_gpucheck.device.simulator.kernel_reports import Tensors
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.device.simulator.ptx import Kernel, machine
from pytest_gpucheck.device.simulator.ptx.interface import Allocation, Status
from pytest_gpucheck.device.simulator.ptx.kernel import Launch
from pytest_gpucheck.device.simulator.ptx.outcome import Outcome

_SEGMENT = 2 << 20  # An access further than this from its storage would fault on a GPU.
_one_at_a_time = threading.RLock()  # The machine's atomics are atomic only among its own threads.


class KernelFailed(RuntimeError):
    """What makes every later call fail on a GPU."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Recording(threading.local):
    outcomes: list[Outcome] | None = None
    rehearsal: Snapshots | None = None


_recording = Recording()


@contextlib.contextmanager
def recording(rehearsal: Snapshots | None = None) -> Iterator[list[Outcome]]:
    """The outcomes of this thread's launches. A `rehearsal` is hidden, and keeps what it overwrites."""
    outer = _recording.outcomes, _recording.rehearsal
    outcomes: list[Outcome] = []
    _recording.outcomes, _recording.rehearsal = outcomes, rehearsal
    try:
        yield outcomes
    finally:
        _recording.outcomes, _recording.rehearsal = outer


def launch(
    kernel: Kernel,
    grid: Triple,
    block: Triple,
    shared_bytes: int,
    parameters: Sequence[bytes],
    stream: int,
    title: str,
    tensors: Tensors | None = None,
) -> None:
    """Only Triton's launches have `tensors`. Raises KernelFailed and NotSimulated."""
    __tracebackhide__ = True
    native.check_context()
    device = native.current_device()
    arguments = {
        position: Argument.of(name, tensor, int.from_bytes(parameters[position], "little"))
        for position, (name, tensor) in (tensors or {}).items()
    }
    request = Launch(
        kernel, grid, block, shared_bytes, parameters, device, arguments, tensors is not None, title
    )
    if (current := native.current_stream(device)) != stream:
        C._cuda_setStream(stream, device)
    try:
        if _recording.rehearsal is not None:
            outcome = _run(request, find_among({}, _recording.rehearsal.keep), finds_races=True)
        elif native.is_capturing():
            outcome = _capture(request, tensors or {})
        else:
            outcome = _queue(request, find, tensors or {})
    finally:
        if current != stream:
            C._cuda_setStream(current, device)
    if _recording.outcomes is not None:
        _recording.outcomes.append(outcome)


def _run(request: Launch, finder: Any, finds_races: bool, follows_undefined: bool = False) -> Outcome:
    try:
        with _one_at_a_time:
            return machine.run(request, finder, finds_races, UNDEFINED_BYTES if follows_undefined else None)
    except CannotStart as error:
        raise gaps.NotSimulated(f"kernels here, since {error}") from None


def _capture(request: Launch, tensors: Tensors) -> Outcome:
    """The kernel runs, so that the checks learn what it touches, and the capture's end undoes that.

    Its inputs are not real yet, so only a replay is judged. By then the graph's own tensors may have been
    freed, so a replay goes by the storages as they are now.
    """
    known: dict[int, Allocation] = {}

    def keep(found: Allocation) -> None:
        if found.start not in known:
            known[found.start] = found
            native.capture_bytes(found.start, found.size)

    finder = find_among(known)
    native.capture_call(lambda: _queue(request, finder, None), [])
    outcome = _run(request, find_among({}, keep), finds_races=False)
    feed.attempt(kernel_reports.tell_accesses, request, outcome, tensors)
    if outcome.status is Status.UNSUPPORTED:
        _raise_for(request, outcome)
    return outcome


def _queue(request: Launch, finder: Any, tensors: Tensors | None) -> Outcome:
    __tracebackhide__ = True
    if not Bridge.current:
        return _run_and_report(request, finder, tensors)
    from pytest_gpucheck.device.simulator.holding import launches

    def run_again(finder: Any) -> None:
        if (outcome := _run(request, finder, finds_races=False)).status is not Status.DONE:
            _raise_for(request, outcome)
        _raise_for_faults(outcome)

    return launches.launch(
        Bridge.current, request, finder, lambda finder: _run_and_report(request, finder, tensors), run_again
    )


def _run_and_report(request: Launch, finder: Any, tensors: Tensors | None) -> Outcome:
    """A replay has no `tensors`: the checks repeat what its capture touched."""
    __tracebackhide__ = True
    is_judged, follows_undefined = feed.wants(Observer.hazard), shadow.has_any()
    try:
        outcome = _run(request, finder, is_judged, follows_undefined)
        feed.attempt(kernel_reports.tell_hazards, request, outcome)
    finally:
        if follows_undefined:
            close_masks()
    if outcome.output:
        os.write(1, outcome.output)
    if tensors is not None:
        feed.attempt(kernel_reports.tell_accesses, request, outcome, tensors)
        feed.attempt(kernel_reports.tell_non_finite, request, outcome, tensors)
    if outcome.status is not Status.DONE and not (outcome.status is Status.DEADLOCKED and is_judged):
        _raise_for(request, outcome)
    if not is_judged:
        _raise_for_faults(outcome)
    return outcome


def _raise_for(request: Launch, outcome: Outcome) -> None:
    __tracebackhide__ = True
    if outcome.status is Status.ASSERTED:
        os.write(2, outcome.assertion + b"\n")
        raise KernelFailed(710, "device-side assert triggered")
    if outcome.status is Status.TRAPPED:
        raise KernelFailed(719, "unspecified launch failure")
    lines = request.kernel.lines_at(outcome.pc)
    place = f"{request.title} at {Path(lines[-1].path).name}:{lines[-1].line}" if lines else request.title
    raise gaps.NotSimulated(
        {
            Status.UNSUPPORTED: f"the PTX instruction `{request.kernel.text_at(outcome.pc)}` ({place})",
            Status.OVER_BUDGET: f"a kernel in which no block ends within {machine.BUDGET:,} steps ({place})",
            Status.DEADLOCKED: f"a kernel whose threads wait for each other for ever ({place})",
            Status.TOO_LARGE: f"a launch this large ({request.title})",
        }[outcome.status]
    )


def _raise_for_faults(outcome: Outcome) -> None:
    """With no check to report them, the accesses that a GPU would refuse must still not pass."""
    __tracebackhide__ = True
    for hazard in outcome.hazards:
        size = hazard.memory.size if hazard.memory else 0
        is_far = hazard.cause is Cause.OUTSIDE_MEMORY and not -_SEGMENT < hazard.offset < size + _SEGMENT
        if is_far or hazard.cause is Cause.WILD_ADDRESS:
            raise KernelFailed(700, "an illegal memory access was encountered")
        if hazard.cause is Cause.MISALIGNED:
            raise KernelFailed(716, "misaligned address")
