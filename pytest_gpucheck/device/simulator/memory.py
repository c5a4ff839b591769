"""`torch.cuda.memory`, and the storage methods that call CUDA's allocator without the dispatcher."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from pytest_gpucheck.device.simulator import graph_trees, shadow
from pytest_gpucheck.device.simulator.library import native
from pytest_gpucheck.device.simulator.patching import C, cuda, rebase, replace, replace_bindings

PoolId = tuple[int, int]

_pool_numbers = itertools.count(1)
_raw_blocks: dict[int, torch.UntypedStorage] = {}


def new_pool_id() -> PoolId:
    return 0, next(_pool_numbers)


class PoolBase:
    allocator_device = None

    def __init__(self, allocator: object = None, *options: bool) -> None:
        self._id = new_pool_id()
        native.add_pool_users(self._id, 1)
        weakref.finalize(self, native.add_pool_users, self._id, -1)

    @property
    def id(self) -> PoolId:
        return self._id

    def use_count(self) -> int:
        return int(native.add_pool_users(self._id, 0))


def _allocate(size: int, device: Any) -> torch.UntypedStorage:
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return _allocate(args[0] if args else 0, device)


def _resize_storage(self: Any, size: int) -> Any:
    if self.device.type != "cuda":
        return C.StorageBase.resize_(self, size)
    native.resize_storage(self._cdata, size)
    return self


def _raw_allocate(size: int, stream: int) -> int:
    with cuda.stream(cuda.ExternalStream(stream)):
        storage = _allocate(size, "cuda")
    shadow.define([storage])  # Whoever asks for a bare address writes unseen.
    _raw_blocks[storage.data_ptr()] = storage
    return storage.data_ptr()


def _raw_delete(address: int) -> None:
    if _raw_blocks.pop(address, None) is None and not graph_trees.free_restored(address):
        raise RuntimeError(f"invalid device pointer: {address:#x}")


def install() -> None:
    storage: Any = torch.UntypedStorage
    storage.__new__ = staticmethod(_new_storage)
    storage.resize_ = _resize_storage
    replace(C, "_MemPool", PoolBase)
    rebase(cuda.memory, "MemPool", PoolBase)
    replace_bindings(
        {
            "_cuda_emptyCache": lambda: C._accelerator_emptyCache(),
            "_cuda_memoryStats": lambda device: C._accelerator_getDeviceStats(device),
            "_cuda_resetPeakMemoryStats": lambda device: C._accelerator_resetPeakStats(device),
            "_cuda_resetAccumulatedMemoryStats": lambda device: C._accelerator_resetAccumulatedStats(device),
            "_cuda_getMemoryFraction": lambda device: native.memory_fraction(device),
            "_cuda_setMemoryFraction": lambda share, device: native.set_memory_fraction(share, device),
            "_cuda_getAllocatorBackend": lambda: "native",
            "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
            "_cuda_cudaCachingAllocator_raw_alloc": _raw_allocate,
            "_cuda_cudaCachingAllocator_raw_delete": _raw_delete,
            "_cuda_beginAllocateToPool": lambda device, pool: native.begin_pool(device, pool, False),
            "_cuda_beginAllocateCurrentThreadToPool": lambda device, pool: native.begin_pool(
                device, pool, True
            ),
            "_cuda_endAllocateToPool": lambda device, pool: native.end_pool(pool),
            "_cuda_releasePool": lambda device, pool: native.add_pool_users(pool, -1),
            "_cuda_hostMemoryStats": lambda: native.host_stats(),
            "_cuda_resetAccumulatedHostMemoryStats": lambda: native.reset_accumulated_host_stats(),
            "_cuda_resetPeakHostMemoryStats": lambda: native.reset_peak_host_stats(),
            "_host_emptyCache": lambda: None,
            "_cuda_ipc_collect": lambda: None,
        }
    )
