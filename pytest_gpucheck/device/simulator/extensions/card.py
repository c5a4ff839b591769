"""The simulated card as cudart describes it."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

import torch

from pytest_gpucheck.device.cards import A100

# The fields of cudaDeviceProp, as far as we fill them. A type stands before its fields, and "12:" before
# those that CUDA 13 has dropped.
_PROPERTIES = """
    char name[256] uuid[16] luid[8] int luidDeviceNodeMask size_t totalGlobalMem sharedMemPerBlock
    int regsPerBlock warpSize size_t memPitch int maxThreadsPerBlock maxThreadsDim[3] maxGridSize[3]
    12:clockRate size_t totalConstMem int major minor size_t textureAlignment texturePitchAlignment
    int 12:deviceOverlap multiProcessorCount 12:kernelExecTimeoutEnabled integrated canMapHostMemory
    12:computeMode textureLimits[25] 12:maxTexture1DLinear surfaceLimits[14] size_t surfaceAlignment
    int concurrentKernels ECCEnabled pciBusID pciDeviceID pciDomainID tccDriver asyncEngineCount
    unifiedAddressing 12:memoryClockRate memoryBusWidth l2CacheSize persistingL2CacheMaxSize
    maxThreadsPerMultiProcessor streamPrioritiesSupported globalL1CacheSupported localL1CacheSupported
    size_t sharedMemPerMultiprocessor int regsPerMultiprocessor managedMemory isMultiGpuBoard
    multiGpuBoardGroupID hostNativeAtomicSupported 12:singleToDoublePrecisionPerfRatio pageableMemoryAccess
    concurrentManagedAccess computePreemptionSupported canUseHostPointerForRegisteredMem cooperativeLaunch
    12:cooperativeMultiDeviceLaunch size_t sharedMemPerBlockOptin int pageableMemoryAccessUsesHostPageTables
    directManagedMemAccessFromHost maxBlocksPerMultiProcessor accessPolicyMaxWindowSize
    size_t reservedSharedMemPerBlock int hostRegisterSupported features[75]
"""
_TYPES = {"char": ctypes.c_char, "int": ctypes.c_int, "size_t": ctypes.c_size_t}
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)
simulated = A100  # The simulator sets it as it starts.
cuda_major = 13  # Of the toolkit that built the latest extension, on which the layout depends.
# The values of cudaDeviceAttr.
_ATTRIBUTES = {
    **{1: "maxThreadsPerBlock", 8: "sharedMemPerBlock", 9: "totalConstMem", 10: "warpSize", 11: "memPitch"},
    **{12: "regsPerBlock", 13: "clockRate", 14: "textureAlignment", 15: "deviceOverlap"},
    **{16: "multiProcessorCount", 17: "kernelExecTimeoutEnabled", 18: "integrated", 19: "canMapHostMemory"},
    **{20: "computeMode", 31: "concurrentKernels", 32: "ECCEnabled", 33: "pciBusID", 34: "pciDeviceID"},
    **{35: "tccDriver", 36: "memoryClockRate", 37: "memoryBusWidth", 38: "l2CacheSize"},
    **{39: "maxThreadsPerMultiProcessor", 40: "asyncEngineCount", 41: "unifiedAddressing", 50: "pciDomainID"},
    **{75: "major", 76: "minor", 78: "streamPrioritiesSupported", 81: "sharedMemPerMultiprocessor"},
    **{82: "regsPerMultiprocessor", 83: "managedMemory", 88: "pageableMemoryAccess"},
    **{89: "concurrentManagedAccess", 95: "cooperativeLaunch", 97: "sharedMemPerBlockOptin"},
    **{99: "hostRegisterSupported", 106: "maxBlocksPerMultiProcessor", 108: "persistingL2CacheMaxSize"},
    **{109: "accessPolicyMaxWindowSize", 111: "reservedSharedMemPerBlock", 115: "memoryPoolsSupported"},
    120: "clusterLaunch",
}


def _card(device: int) -> Any:
    """Unlike `get_device_properties`, it leaves CUDA uninitialised."""
    return vars(torch.cuda)["_get_device_properties"](device)


def architecture() -> int:
    return simulated.capability


@functools.cache
def facts(device: int) -> dict[str, Any]:
    """By the names of cudaDeviceProp's fields. One that is left out is 0."""
    card = _card(device)
    present = "deviceOverlap canMapHostMemory concurrentKernels unifiedAddressing streamPrioritiesSupported"
    return {
        **dict.fromkeys([*present.split(), "managedMemory", "hostRegisterSupported", "cooperativeLaunch"], 1),
        "name": card.name.encode(),
        "totalGlobalMem": card.total_memory,
        "sharedMemPerBlock": card.shared_memory_per_block,
        "sharedMemPerBlockOptin": card.shared_memory_per_block_optin,
        "sharedMemPerMultiprocessor": card.shared_memory_per_multiprocessor,
        "reservedSharedMemPerBlock": card.shared_memory_per_multiprocessor
        - card.shared_memory_per_block_optin,
        "regsPerBlock": card.regs_per_multiprocessor,
        "regsPerMultiprocessor": card.regs_per_multiprocessor,
        "warpSize": card.warp_size,
        "memPitch": 2**31 - 1,
        "maxThreadsPerBlock": card.max_threads_per_block,
        "maxThreadsPerMultiProcessor": card.max_threads_per_multi_processor,
        "maxBlocksPerMultiProcessor": 32 if card.max_threads_per_multi_processor >= 2048 else 16,
        "maxThreadsDim": MAX_BLOCK,
        "maxGridSize": MAX_GRID,
        "clockRate": card.clock_rate,
        "totalConstMem": 64 << 10,
        "major": card.major,
        "minor": card.minor,
        "textureAlignment": 512,
        "texturePitchAlignment": 32,
        "multiProcessorCount": card.multi_processor_count,
        "pciBusID": card.pci_bus_id,
        "asyncEngineCount": 3,
        "memoryClockRate": card.memory_clock_rate,
        "memoryBusWidth": card.memory_bus_width,
        "l2CacheSize": card.L2_cache_size,
    }


def attribute(number: int, device: int) -> int | None:
    if 2 <= number <= 7:
        return (*MAX_BLOCK, *MAX_GRID)[number - 2]
    return int(facts(device).get(_ATTRIBUTES[number], 0)) if number in _ATTRIBUTES else None


@functools.cache
def properties(device: int, cuda_major: int) -> ctypes.Structure:
    """A cudaDeviceProp that lives for good."""
    fields: list[tuple[str, Any]] = []
    kind: Any = None
    for only_12, name, count in re.findall(r"(12:)?(\w+)(?:\[(\d+)\])?", _PROPERTIES):
        if name in _TYPES:
            kind = _TYPES[name]
        elif cuda_major < 13 or not only_12:
            fields.append((name, kind * int(count) if count else kind))
    structure: ctypes.Structure = type("cudaDeviceProp", (ctypes.Structure,), {"_fields_": fields})()
    for name, value in facts(device).items():
        setattr(structure, name, value)
    return structure
