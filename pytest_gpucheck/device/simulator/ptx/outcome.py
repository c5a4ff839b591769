"""What a launch did, read from the numbers that the machine leaves."""

from __future__ import annotations

import bisect
import ctypes
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_gpucheck.device.kernel_events import Argument, Cause, Hazard, Memory, Step, Triple
from pytest_gpucheck.device.simulator.ptx.interface import Kind, Report, Status
from pytest_gpucheck.device.simulator.ptx.kernel import Launch

_FINDING = 16  # The numbers in a Finding of native/findings.h.
_ACTIONS: dict[int, Any] = {
    **dict.fromkeys((Kind.READ, Kind.VOLATILE_READ), "read"),
    **dict.fromkeys((Kind.WRITE, Kind.COPY), "write"),
    **dict.fromkeys((Kind.ATOMIC, Kind.RETRY), "atomic"),
    Kind.WAIT: "wait",
}


class Touched(NamedTuple):
    """One storage. Each set of bytes has the start and end address of each of its runs, in order."""

    start: int
    size: int
    device: int
    non_finite_read: int  # Bits of NonFinite, where the storage was there to be written.
    non_finite_written: int
    is_exact: bool  # Otherwise a set had too many runs, and has only the one that spans them.
    read: array[int]
    written: array[int]
    updated: array[int]  # By atomics.

    def position_of(self, arguments: Mapping[int, Argument], address: int) -> int | None:
        """Of the argument in this storage that starts nearest below the address, or else of the lowest."""
        starts = {
            at: one.address for at, one in arguments.items() if 0 <= one.address - self.start < self.size
        }
        return min(starts, key=lambda at: (starts[at] > address, abs(address - starts[at])), default=None)


@dataclass(slots=True)
class Outcome:
    status: Status
    pc: int  # Of the last instruction.
    is_incomplete: bool  # It was too large for every hazard to be found.
    shadow_bytes: int  # The most that the notes about global memory took.
    hazards: list[Hazard]
    storages: list[Touched]
    output: bytes
    assertion: bytes


def read_outcome(launch: Launch, status: Status, report: Report) -> Outcome:
    numbers = memoryview((ctypes.c_int64 * report.count).from_address(report.numbers)).cast("B").cast("q")
    pc, is_incomplete, shadow_bytes, count = numbers[:4]
    at = 4 + count * _FINDING
    hazards = [_hazard(launch, numbers[start : start + _FINDING]) for start in range(4, at, _FINDING)]
    storages = []
    while at < len(numbers):
        start, size, device, given, made = numbers[at : at + 5]
        at, is_exact, sets = at + 5, True, (array("q"), array("q"), array("q"))
        for bounds in sets:
            is_exact &= bool(numbers[at])
            bounds.frombytes(numbers[at + 2 : (at := at + 2 + 2 * numbers[at + 1])].cast("B"))
        storages.append(Touched(start, size, device, given, made, is_exact, *sets))
    return Outcome(
        status, pc, bool(is_incomplete), shadow_bytes, hazards, storages, report.output, report.assertion
    )


def _hazard(launch: Launch, numbers: Sequence[int]) -> Hazard:
    kernel = launch.kernel
    variable, start, size, device, address, access_size, parameter_offset = numbers[9:]
    memory = position = pointer = argument = None
    if variable >= 0:
        space: Any = kernel.variables[variable].space.name.lower()
        memory = Memory(space, kernel.variables[variable].name, start, size)
    elif start:
        memory = Memory("global", "", start, size, device)
    if parameter_offset >= 0:
        position = bisect.bisect_right(kernel.parameter_offsets, parameter_offset) - 1
        inside = parameter_offset - kernel.parameter_offsets[position]
        pointer = int.from_bytes(launch.parameters[position][inside : inside + 8], "little")
        argument = launch.arguments.get(position)
    return Hazard(
        Cause(numbers[0]),
        kernel.name,
        launch.is_triton,
        launch.device,
        launch.grid,
        launch.block,
        access=_step(launch, *numbers[1:5]),
        other=_step(launch, *numbers[5:9]),
        memory=memory,
        offset=address - start,
        size=access_size,
        parameter=position,
        pointer=pointer,
        argument=argument,
        index=argument.index_at(address) if argument else None,
    )


def _step(launch: Launch, pc: int, kind: int, block: int, thread: int) -> Step | None:
    if pc < 0:
        return None
    return Step(
        _ACTIONS[kind], launch.kernel.lines_at(pc), _triple(block, launch.grid), _triple(thread, launch.block)
    )


def _triple(number: int, shape: Triple) -> Triple:
    return number % shape[0], number // shape[0] % shape[1], number // shape[0] // shape[1]
