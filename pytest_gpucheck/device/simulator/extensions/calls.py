"""An extension's launches, and its questions about kernels and devices. The launch's stream is current."""

from __future__ import annotations

import ctypes
import functools
import math
from pathlib import Path

import torch

from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.kernel_names import short_name
from pytest_gpucheck.device.simulator.extensions import card, fatbin, transfers
from pytest_gpucheck.device.simulator.extensions.answers import Error, answer, store, text_at
from pytest_gpucheck.device.simulator.extensions.stand_ins import rebuild_advice
from pytest_gpucheck.device.simulator.kernel_launch import KernelFailed, launch
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.ptx import Module

_MAX_DYNAMIC_SHARED = 8  # Of cudaFuncAttribute. The others only tune a kernel, or concern clusters.
_granted_shared: dict[tuple[int, int, int], int] = {}  # By fatbin, name and device.
_lasting: dict[str, None] = {}


def lasting_gaps() -> list[str]:
    """We cannot tell which later tests these affect."""
    return list(_lasting)


@functools.cache
def _code(address: int) -> tuple[Module, int] | None:
    code = fatbin.runnable(fatbin.at_address(address), card.architecture())
    return (Module(code.text()), code.architecture) if code else None


def _library_at(address: int) -> str:
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the path.
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return Path((found[0] or b"an extension").decode(errors="replace")).name


def _module(address: int) -> Module:
    if not (code := _code(address)):
        raise gaps.NotSimulated(
            f"the kernels of {_library_at(address)}, which holds no PTX for this GPU. {rebuild_advice()} "
            f"(CMake: -DCMAKE_CUDA_ARCHITECTURES={card.architecture()}), and without -rdc"
        )
    return code[0]


def _dynamic_shared_limit(address: int, name: int) -> int:
    device, static = native.current_device(), _module(address).kernel(text_at(name)).shared_bytes
    return _granted_shared.get((address, name, device), card.facts(device)["sharedMemPerBlock"] - static)


@answer
def launch_kernel(address: int, name: int, arguments: int, shared: int, *shape: int) -> Error | None:
    grid, block = (shape[0], shape[1], shape[2]), (shape[3], shape[4], shape[5])
    limits = (*card.MAX_GRID, *card.MAX_BLOCK)
    if not all(0 < size <= most for size, most in zip(shape, limits, strict=True)) or math.prod(block) > 1024:
        return Error.INVALID_CONFIGURATION
    kernel = _module(address).kernel(text_at(name))
    if math.prod(block) > kernel.max_threads or not 0 <= shared <= _dynamic_shared_limit(address, name):
        return Error.INVALID_VALUE
    pointers = (ctypes.c_size_t * len(kernel.parameter_sizes)).from_address(arguments)
    values = [ctypes.string_at(pointers[at], size) for at, size in enumerate(kernel.parameter_sizes)]
    stream = native.current_stream(native.current_device())
    try:
        launch(kernel, grid, block, shared, values, stream, title=f"kernel {short_name(text_at(name))}")
    except KernelFailed as failure:  # On a GPU the launch succeeds, and every later call fails.
        native.set_sticky_error(str(failure))
    return None


@answer
def describe_kernel(address: int, name: int, to: int) -> None:
    """CUB asks this of an empty kernel, to learn which architecture the PTX is for."""
    kernel, code = _module(address).kernel(text_at(name)), _code(address)
    assert code
    sizes, registers = (kernel.shared_bytes, 0, 0), 32
    versions = (code[1], card.architecture())
    limit = _dynamic_shared_limit(address, name)
    store(to, "3Q7i24x", *sizes, kernel.max_threads, registers, *versions, 0, limit, -1)


@answer
def set_kernel_attribute(address: int, name: int, attribute: int, value: int) -> Error | None:
    if attribute == _MAX_DYNAMIC_SHARED:
        device, static = native.current_device(), _module(address).kernel(text_at(name)).shared_bytes
        if not 0 <= value <= card.facts(device)["sharedMemPerBlockOptin"] - static:
            return Error.INVALID_VALUE
        _granted_shared[address, name, device] = value
    return None


@answer
def occupancy(address: int, name: int, to: int, threads: int, shared: int) -> Error | None:
    """As if the kernel needed few registers: only ptxas knows how many."""
    if threads <= 0:
        return Error.INVALID_VALUE
    facts, kernel = card.facts(native.current_device()), _module(address).kernel(text_at(name))
    needed = max(1, kernel.shared_bytes + shared + facts["reservedSharedMemPerBlock"])
    blocks = min(
        facts["maxBlocksPerMultiProcessor"],
        facts["maxThreadsPerMultiProcessor"] // (-(-threads // 32) * 32),
        facts["sharedMemPerMultiprocessor"] // needed,
    )
    fits = threads <= kernel.max_threads and shared <= _dynamic_shared_limit(address, name)
    store(to, "i", blocks if fits else 0)
    return None


@answer
def find_variable(address: int, name: int, start_to: int, size_to: int) -> Error | None:
    device = native.current_device()
    try:
        start, size = _module(address).variable(text_at(name), device)
    except KeyError:
        return Error.INVALID_SYMBOL
    transfers.add_variable(text_at(name), start, size, device)
    store(start_to, "P", start)
    store(size_to, "N", size)
    return None


@answer
def find_managed_variable(address: int, name: int, to: int) -> None:
    _lasting[f"managed memory, such as {short_name(text_at(name))}, which the host can touch unseen"] = None
    store(to, "P", _module(address).variable(text_at(name), native.current_device())[0])


def _is_device(device: int) -> bool:
    return bool(0 <= device < native.device_count())


@answer
def describe_device(to: int, device: int, cuda_major: int) -> Error | None:
    if not _is_device(device):
        return Error.INVALID_DEVICE
    properties = card.properties(device, cuda_major)
    ctypes.memmove(to, ctypes.addressof(properties), ctypes.sizeof(properties))
    return None


@answer
def kept_description(to: int, device: int) -> Error | None:
    if not _is_device(device):
        return Error.INVALID_DEVICE
    store(to, "P", ctypes.addressof(card.properties(device, card.cuda_major)))
    return None


@answer
def device_attribute(to: int, attribute: int, device: int) -> Error | None:
    if not _is_device(device):
        return Error.INVALID_DEVICE
    if (value := card.attribute(attribute, device)) is None:
        raise gaps.NotSimulated(f"attribute {attribute} of cudaDeviceGetAttribute")
    store(to, "i", value)
    return None


@answer
def runtime_version(to: int) -> None:
    store(to, "i", vars(torch._C)["_cuda_getCompiledVersion"]())


@answer
def stream_priority(to: int) -> None:
    store(to, "i", native.priority_of(native.current_stream(native.current_device())))


@answer
def capture_status(to: int) -> None:
    store(to, "i", bool(native.is_capturing()))


@answer
def missing(name: int) -> None:
    raise gaps.NotSimulated(f"{text_at(name)} in a CUDA extension")


@answer
def driver_opened(library: int) -> None:
    _lasting[
        f"the kernels of {text_at(library)}, which has a static cudart, so any test from here on may have "
        "lost a launch. Link it with a shared one (CMake: -DCMAKE_CUDA_RUNTIME_LIBRARY=Shared; nvcc: "
        "--cudart=shared)"
    ] = None
