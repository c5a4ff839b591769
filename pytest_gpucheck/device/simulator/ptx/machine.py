"""Runs one launch on the native machine."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

from pytest_gpucheck.device.simulator.ptx import interface
from pytest_gpucheck.device.simulator.ptx.interface import MOST_AXES, Element, Status
from pytest_gpucheck.device.simulator.ptx.kernel import Launch
from pytest_gpucheck.device.simulator.ptx.outcome import Outcome, read_outcome

# A step is one instruction of one warp, or one more run of lanes in its access to memory.
BUDGET = 500_000_000  # A launch ends once it has taken this many steps since a block last ended.
FREE_ROOM = 4 << 20  # The bytes of shadow memory that a launch may take, however little it touches.
_STEPS_BETWEEN_SIGNALS = 1_000_000


def run(
    launch: Launch,
    find: Any,
    finds_races: bool = True,
    shadow: interface.Shadow | None = None,
    budget: int = BUDGET,
    free_room: int = FREE_ROOM,
) -> Outcome:
    """`find` is an `interface.Find`. Memory that it does not vouch for is never touched."""
    native, kernel = interface.library(), launch.kernel
    parameters = bytearray()
    for offset, size, value in zip(
        kernel.parameter_offsets, kernel.parameter_sizes, launch.parameters, strict=True
    ):
        parameters += bytes(offset - len(parameters)) + value[:size].ljust(size, b"\0")
    views = [
        struct.pack("qq", kernel.parameter_offsets[position], tensor.address)
        + _view(tensor.shape, tensor.strides, tensor.item_size, tensor.dtype)
        for position, tensor in (launch.arguments.items() if launch.is_triton else ())
    ]
    written = kernel.written_parameters
    request = interface.Launch(
        *(bytes(parameters), kernel.variable_table(launch.device), b"".join(views), written),
        *(find, shadow and ctypes.addressof(shadow), launch.title.encode(errors="replace")),
        *(len(kernel.variables), len(views), len(written or b"") // 8, *launch.grid, *launch.block),
        *(launch.shared_bytes, launch.device, launch.is_triton, finds_races, budget, free_room),
    )
    machine, report = native.start(kernel.program, request), interface.Report()
    try:
        while (status := native.run(machine, _STEPS_BETWEEN_SIGNALS)) == Status.RUNNING:
            pass
        native.finish(machine, report)
        return read_outcome(launch, Status(status), report)
    finally:
        native.end(machine)


@functools.lru_cache(maxsize=1024)
def _view(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, dtype: str) -> bytes:
    """A dense run of bytes, repeated along the other axes. Axes that overlap join the run."""
    run = extent = item_size if all(shape) else 0
    axes: list[int] = []
    for stride, size in sorted(
        (stride * item_size, size) for size, stride in zip(shape, strides, strict=True)
    ):
        if size <= 1 or not stride or not extent:
            continue
        if stride < extent or (stride == extent and not axes) or len(axes) == 2 * MOST_AXES:
            run, axes = extent + stride * (size - 1), []
        else:
            axes = [stride, size, *axes]
        extent += stride * (size - 1)
    element = Element.__members__.get(dtype.upper(), Element.OTHER)
    return struct.pack(
        f"3q{len(axes)}q{8 * (2 * MOST_AXES - len(axes))}x", run, element, len(axes) // 2, *axes
    )
