"""An extension's allocations, copies and fills. The call's stream is current.

A copy or fill runs as torch's own operator on a tensor of bytes, so every check and a CUDA graph see it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch

from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.feed import feed
from pytest_gpucheck.device.kernel_events import Cause, Hazard, Memory, Step
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.simulator.extensions.answers import Error, answer, store
from pytest_gpucheck.device.simulator.kernel_memory import allocation_at
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.device.unobserved import unobserved

_MANAGED = "managed memory, which the host can touch unseen"
_TO_DEVICE, _FROM_DEVICE = (1, 3), (2, 3)  # Of cudaMemcpyKind.
_allocations: dict[int, torch.Tensor] = {}
_managed: set[int] = set()
_variables: dict[int, Memory] = {}


def lasting_gaps() -> list[str]:
    return [_MANAGED] if _managed else []


def add_variable(name: str, start: int, size: int, device: int) -> None:
    _variables[start] = Memory("global", name, start, size, device)


def _memory_at(address: int) -> Memory | None:
    inside = (one for one in _variables.values() if 0 <= address - one.address < one.size)
    return allocation_at(address) or next(inside, None)


@contextlib.contextmanager
def _past_the_users_modes() -> Iterator[None]:
    with C._DisableTorchDispatch(), C.DisableTorchFunction(), C._DisableFuncTorch():
        yield


def _allocate(to: int, size: int, device: Literal["cuda", "cpu"]) -> int:
    """Hidden, since it is no memory of torch's allocator: it is neither a leak nor a freed tensor's reuse."""
    if size < 0:
        raise torch.OutOfMemoryError
    with unobserved(), _past_the_users_modes():
        memory = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=device == "cpu")
        address = memory.data_ptr()
    if address:
        _allocations[address] = memory
    store(to, "P", address)
    return address


@answer
def allocate(to: int, size: int) -> None:
    _allocate(to, size, "cuda")


@answer
def allocate_pinned(to: int, size: int) -> None:
    _allocate(to, size, "cpu")


@answer
def allocate_managed(to: int, size: int) -> None:
    gaps.note(_MANAGED)
    if address := _allocate(to, size, "cpu"):
        _managed.add(address)


@answer
def free(address: int, waits: int) -> Error | None:
    if not address:
        return None
    if address not in _allocations:
        return Error.INVALID_VALUE
    memory = _allocations.pop(address)
    _managed.discard(address)
    if waits:
        C._accelerator_synchronizeDevice(memory.device.index if memory.is_cuda else native.current_device())
    elif memory.is_cuda:  # It is free once this stream gets here.
        memory.record_stream(torch.cuda.current_stream())
    return None


@answer
def pin(address: int, size: int) -> Error | None:
    return Error.ALREADY_PINNED if torch.cuda.cudart().cudaHostRegister(address, size, 0) else None


@answer
def unpin(address: int) -> Error | None:
    return Error.NOT_PINNED if torch.cuda.cudart().cudaHostUnregister(address) else None


@answer
def map_pinned(to: int, address: int) -> Error | None:
    if not (memory := allocation_at(address)) or memory.device >= 0:
        return Error.INVALID_VALUE
    store(to, "P", address)
    return None


@answer
def describe_pointer(to: int, address: int) -> None:
    unregistered, host, device, managed = range(4)
    if not (memory := _memory_at(address)):
        store(to, "iiPP", unregistered, -2, 0, address)
    elif memory.device >= 0:
        store(to, "iiPP", device, memory.device, address, 0)
    else:
        kind = managed if memory.address in _managed else host
        store(to, "iiPP", kind, native.current_device(), address, address)


@answer
def memory_info(free_to: int, total_to: int) -> None:
    for address, size in zip((free_to, total_to), torch.cuda.mem_get_info(), strict=True):
        if address:
            store(address, "N", size)


def _fits(call: str, action: Literal["read", "write"], address: int, span: int) -> bool:
    """CUDA would not notice, since torch's tensors lie inside larger allocations."""
    memory = _memory_at(address)
    if not memory or 0 <= span <= memory.address + memory.size - address:
        return True
    step, device = Step(action, (), (0, 0, 0), (0, 0, 0)), native.current_device()
    where = {"memory": memory, "offset": address - memory.address, "size": span}
    feed.tell(Observer.hazard, Hazard(Cause.OUTSIDE_MEMORY, call, False, device, access=step, **where))  # type: ignore[arg-type]
    return False


def _room(address: int) -> int:
    memory = _memory_at(address)
    return memory.address + memory.size - address if memory else 1 << 62


def _bytes_at(address: int, pitch: int, width: int, height: int) -> torch.Tensor:
    memory = _memory_at(address) or Memory("global", "", address, pitch * (height - 1) + width)
    device = torch.device("cuda", memory.device) if memory.device >= 0 else torch.device("cpu")
    shape, strides = ((width,), (1,)) if height == 1 else ((height, width), (pitch, 1))
    with unobserved():
        storage = C._construct_storage_from_data_pointer(memory.address, device, memory.size)
        empty = torch.empty(0, dtype=torch.uint8, device=device)
        return empty.set_(storage, address - memory.address, shape, strides)


def _within(width: int, height: int, *sides: tuple[int, int]) -> tuple[int, int]:
    """The width and height that stay inside the memory of each address, at its pitch."""
    for address, pitch in sides:
        width = min(width, _room(address))
        height = min(height, (_room(address) - width) // pitch + 1)
    return width, height


@answer
def fill(to: int, pitch: int, byte: int, width: int, height: int) -> Error | None:
    if not (width and height):
        return None
    if not _memory_at(to) or not 0 < width <= pitch or height < 0:
        return Error.INVALID_VALUE
    if not _fits("cudaMemset", "write", to, pitch * (height - 1) + width):
        width, height = _within(width, height, (to, pitch))
    with _past_the_users_modes():
        _bytes_at(to, pitch, width, height).fill_(byte & 0xFF)
    return None


@answer
def copy(
    to: int, to_pitch: int, source: int, source_pitch: int, width: int, height: int, kind: int, waits: int
) -> Error | None:
    if not (width and height):
        return None
    is_wild = (kind in _TO_DEVICE and not _memory_at(to)) or (kind in _FROM_DEVICE and not _memory_at(source))
    if is_wild or not (to and source) or not 0 < width <= min(to_pitch, source_pitch) or height < 0:
        return Error.INVALID_VALUE
    if native.is_capturing() and not _memory_at(to):
        raise gaps.NotSimulated("a copy to pageable memory inside a CUDA graph")
    reads = _fits("cudaMemcpy", "read", source, source_pitch * (height - 1) + width)
    if not (_fits("cudaMemcpy", "write", to, to_pitch * (height - 1) + width) and reads):
        width, height = _within(width, height, (to, to_pitch), (source, source_pitch))
    with _past_the_users_modes():
        target = _bytes_at(to, to_pitch, width, height)
        target.copy_(_bytes_at(source, source_pitch, width, height), non_blocking=not waits)
    return None
