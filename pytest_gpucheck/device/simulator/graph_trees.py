"""The bindings behind Inductor's graph trees, which `mode="reduce-overhead"` uses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from pytest_gpucheck.device.simulator.library import c_function, native
from pytest_gpucheck.device.simulator.patching import C, replace, replace_bindings

_ALLOCATED = 1  # Block::State.
_restore = c_function("trees_restore", c_bool, c_size_t, c_size_t, c_size_t)
free_restored = c_function("trees_free", c_bool, c_size_t)
_claim = c_function("trees_claim", None, c_void_p)
_owns = c_function("trees_owns", c_bool, c_void_p)
_disown = c_function("trees_disown", None, c_void_p)
_forbid_tensor = c_function("trees_forbid_tensor", None, c_void_p, c_char_p)
_forbid_storage = c_function("trees_forbid_storage", None, c_void_p, c_char_p)
_place = c_function("trees_place", None, c_void_p, c_void_p, c_int64, POINTER(c_int64), c_size_t)


@dataclass(frozen=True)
class Checkpoint:
    pool: tuple[int, int]
    blocks: list[tuple[int, int, int]]  # The address, size and requested size of each that is allocated.


def _checkpoint(device: int, pool: tuple[int, int]) -> Checkpoint:
    segments = [blocks for on, *_, of, blocks in native.segments() if (on, of) == (device, pool)]
    return Checkpoint(pool, [block[:3] for blocks in segments for block in blocks if block[3] == _ALLOCATED])


def _go_back(device: int, state: Checkpoint, stale: Sequence[int], live: Sequence[int] = ()) -> None:
    """The storages are given by address."""
    for storage in stale:
        _disown(storage)
    for start, *_ in _checkpoint(device, state.pool).blocks:
        free_restored(start)
    for block in state.blocks:
        _restore(*block)
    for storage in live:
        _claim(storage)


def _has_only(device: int, pool: tuple[int, int], addresses: Collection[int]) -> bool:
    return {start for start, *_ in _checkpoint(device, pool).blocks} == set(addresses)


def _free(storage: int) -> None:
    if not _owns(storage):
        raise RuntimeError("Expected standard deleter")
    _disown(storage)


def _tensor_over(metadata: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    shape = [*metadata["size"], *metadata["stride"]]
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        tensor = torch.empty(0, dtype=metadata["dtype"], device=storage.device)
    numbers = (c_int64 * len(shape))(*shape)
    _place(tensor._cdata, storage._cdata, metadata["storage_offset"], numbers, len(shape) // 2)
    return tensor


def _are_at(tensors: Sequence[Any], addresses: Sequence[int | None], indices: Sequence[int]) -> bool:
    return all(tensors[index].data_ptr() == addresses[index] for index in indices)


def install() -> None:
    replace(C, "_cuda_CUDAAllocator_AllocatorState", Checkpoint)
    replace_bindings(
        {
            "_cuda_getCheckpointState": _checkpoint,
            "_cuda_setCheckpointPoolState": _go_back,
            "_cuda_checkPoolLiveAllocations": _has_only,
            "_free_And_Remove_DeleterFn": _free,
            "_has_Standard_Deleter": lambda storage: _owns(storage),
            "_set_storage_access_error_msg": lambda tensor, text: _forbid_tensor(
                tensor._cdata, text.encode()
            ),
            "_set_storage_data_ptr_access_error_msg": lambda storage, text: _forbid_storage(
                storage, text.encode()
            ),
            "_construct_CUDA_Tensor_From_Storage_And_Metadata": _tensor_over,
            "_tensors_data_ptrs_at_indices_equal": _are_at,
            "_cuda_get_conv_benchmark_empty_cache": lambda: False,
            "_cudnn_set_conv_benchmark_empty_cache": lambda empties: None,
        }
    )
