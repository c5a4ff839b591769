"""Devices, their properties, and the CUDA libraries that `torch.cuda` exposes."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import multiprocessing
import os
import re
import sys
import threading
import uuid
from dataclasses import asdict, dataclass
from typing import Any

import torch

from pytest_gpucheck.api.sources import origin_of
from pytest_gpucheck.device import visibility
from pytest_gpucheck.device.cards import Card
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C, cuda, replace, replace_bindings

# What a CPU build reports, since libraries compare torch.version.cuda once they see a GPU.
_CUDA_VERSION = "13.0"
_CUDNN_VERSION = 91002
_NCCL_VERSION = 2 << 32 | 27 << 16 | 5


@dataclass(frozen=True, kw_only=True)
class DeviceProperties(Card):
    uuid: uuid.UUID
    pci_bus_id: int
    gcnArchName: str
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 << 10
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    class cudaError(enum.IntEnum):
        success = 0
        hostMemoryAlreadyRegistered = 712
        hostMemoryNotRegistered = 713

    def __init__(self) -> None:
        self._stream_handles = itertools.count(1 << 32, 16)

    def cudaGetErrorString(self, error: cudaError) -> str:
        return error.name if error else "no error"

    def cudaMemGetInfo(self, device: int) -> tuple[int, int]:
        free, total = C._accelerator_getMemoryInfo(device)
        return free, total

    def cudaHostRegister(self, address: int, size: int, flags: int) -> cudaError:
        torch.empty(0, pin_memory=True)  # Torch calls nothing pinned until it has pinned something itself.
        return self.cudaError(0 if native.pin(address, size) else 712)

    def cudaHostUnregister(self, address: int) -> cudaError:
        return self.cudaError(0 if native.unpin(address) else 713)

    def cudaStreamCreate(self, address: int) -> cudaError:
        ctypes.c_void_p.from_address(address).value = next(self._stream_handles)
        return self.cudaError.success

    def cudaStreamDestroy(self, handle: int) -> cudaError:
        return self.cudaError.success

    def cudaProfilerStart(self) -> cudaError:
        return self.cudaError.success

    def cudaProfilerStop(self) -> cudaError:
        return self.cudaError.success


class _Ranges(threading.local):
    """NVTX with no profiler attached."""

    depth = 0

    def rangePushA(self, text: str) -> int:
        self.depth += 1
        return self.depth - 1

    def rangePop(self) -> int:
        self.depth -= 1
        return self.depth

    def rangeStartA(self, *text: object) -> int:
        return 0

    def markA(self, *text: object) -> None:
        pass

    deviceRangeStart, rangeEnd, deviceRangeEnd = rangeStartA, markA, markA


@functools.cache
def _library_handle(library: str, thread: int, device: int) -> ctypes.c_char:
    return ctypes.c_char()


def _current_handle(library: str) -> int:
    """One per thread and device, as in torch. No library stands behind it."""
    return ctypes.addressof(_library_handle(library, threading.get_ident(), native.current_device()))


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    cuda._lazy_init()
    return int(C._accelerator_exchangeDevice(device))


class _Driver:
    """CUDA starts at the first call that needs it. Its devices are fixed then, and its forks are refused."""

    def __init__(self, devices: int) -> None:
        self._devices, self._has_started = devices, False

    def count_by_nvml(self) -> int:
        # Only in a rank: a test that hid GPUs for itself would hide them from the rest of the run.
        if not self._has_started and multiprocessing.parent_process() and visibility.is_chosen():
            native.set_device_count(min(self._devices, len(cuda._parse_visible_devices())))
        return int(native.device_count())

    def count(self) -> int:
        """`is_available` ends here. On a real GPU, gpucheck asks in a way that does not start CUDA."""
        asker = sys._getframe(2).f_back
        if not asker or origin_of(asker.f_code.co_filename) != "plugin":
            self._start()
        return int(native.device_count())

    def initialise(self) -> None:
        self._start()
        if not native.device_count():
            raise RuntimeError("No CUDA GPUs are available")

    def _start(self) -> None:
        if not self._has_started:
            self.count_by_nvml()
            self._has_started = True
            os.register_at_fork(after_in_child=native.set_bad_fork)


def _memory_used(device: Any = None) -> int:
    free, total = cuda.mem_get_info(device)
    return int(total - free)


def _pose_as_cuda_build() -> None:
    torch.version.cuda = _CUDA_VERSION
    C._has_cuda = True
    legacy_types: Any = torch._tensor_classes
    for legacy in legacy_types:
        if legacy.is_cuda:
            native.unlock_legacy_type(legacy, legacy.dtype, legacy.layout)


def _claim_cudnn() -> None:
    """Tests compare its version as they do CUDA's. No operator is ever given to it."""
    cudnn: Any = torch.backends.cudnn
    limit = [10]
    C._has_cudnn = True
    replace_bindings(
        {
            "_cuda_get_cudnn_benchmark_limit": lambda: limit[-1],
            "_cuda_set_cudnn_benchmark_limit": lambda value: limit.__setitem__(0, value),
        }
    )
    replace(cudnn.m, "version", lambda: _CUDNN_VERSION)
    replace(cudnn.m, "_init", lambda: True)


def _workspace_size(card: Card) -> int:
    """As torch reads CUBLAS_WORKSPACE_CONFIG. A device that was made tiny on purpose has no room for one."""
    parts = re.findall(r":(\d{1,9}):(\d{1,3})", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    size = sum(int(kibibytes) * int(count) for kibibytes, count in parts or [(4096, 2), (16, 8)]) << 10
    return size if card.total_memory >= 1 << 30 else 0


def properties_of(devices: int, card: Card) -> list[DeviceProperties]:
    return [
        DeviceProperties(
            **asdict(card), uuid=uuid.UUID(int=index + 1), pci_bus_id=index, gcnArchName=card.name
        )
        for index in range(devices)
    ]


def install(devices: int, card: Card) -> None:
    properties, driver = properties_of(devices, card), _Driver(devices)
    native.set_workspace_size(_workspace_size(card))
    if not C._has_cuda:
        _pose_as_cuda_build()
    major, minor = (int(part) for part in str(torch.version.cuda).split(".")[:2])
    C._cudart = cuda._cudart = Runtime()
    C._nvtx = cuda.nvtx._nvtx = _Ranges()
    replace(cuda, "_exchange_device", _exchange_device)
    replace(cuda, "_maybe_exchange_device", maybe_exchange := lambda device: _exchange_device(device))
    replace(cuda, "_CudaDeviceProperties", DeviceProperties)
    replace(cuda, "device_memory_used", _memory_used)
    replace_bindings(
        {
            "_CudaDeviceProperties": DeviceProperties,
            "_cuda_init": lambda: driver.initialise(),
            "_cuda_isInBadFork": lambda: False,
            "_cuda_getDeviceCount": lambda: driver.count(),
            "_cuda_getDevice": lambda: native.current_device(),
            "_cuda_setDevice": lambda device: C._accelerator_setDeviceIndex(device),
            "_cuda_exchangeDevice": _exchange_device,
            "_cuda_maybeExchangeDevice": maybe_exchange,
            "_cuda_hasPrimaryContext": lambda device: native.has_context(device),
            "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
            "_cuda_getArchFlags": lambda: f"sm_{card.capability}",
            "_cuda_getCompiledVersion": lambda: major * 1000 + minor * 10,
            "_cuda_getCurrentBlasHandle": lambda: _current_handle("blas"),
            "_cuda_getCurrentSolverHandle": lambda: _current_handle("solver"),
            "_cuda_clearCublasWorkspaces": lambda: native.clear_workspaces(),
            "_cuda_lock_mutex": lambda: None,
            "_cuda_unlock_mutex": lambda: None,
            "_nccl_version": lambda: _NCCL_VERSION,
            "_nccl_version_suffix": lambda: b"",
            "_cuda_tunableop_is_enabled": lambda: False,
        }
    )
    replace(cuda, "_device_count_nvml", driver.count_by_nvml)
    cuda._cached_device_count = None
    cuda._get_device_properties = lambda device: properties[device]
    cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(devices))
    # These two compare the device with the kernels of the build.
    cuda._queued_calls[:] = [
        call for call in cuda._queued_calls if call[0] not in (cuda._check_capability, cuda._check_cubins)
    ]
    _claim_cudnn()
    C._jit_override_can_fuse_on_gpu(False)  # It needs NVRTC.
