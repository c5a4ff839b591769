"""Reaches the bytes of simulated tensors, unseen by the checks, autograd and the user's modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.device.unobserved import unobserved

CPU = torch.device("cpu")


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    with C.DisableTorchFunction(), C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def behind_the_scenes() -> Iterator[None]:
    with unobserved(), no_modes(), torch.inference_mode():
        yield


def is_freed(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def by_address(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor on `device` over the same bytes, which it does not own."""
    storage = tensor.untyped_storage()
    same = C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(same, tensor.storage_offset(), tensor.size(), tensor.stride())


def all_by_address(*values: Any) -> Any:
    """These values, with each tensor in them replaced by one that does not own its bytes."""
    with behind_the_scenes():
        return tree_map_only(Tensor, lambda tensor: by_address(tensor, tensor.device), values)


def alias(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes. It does not keep them alive."""
    if not tensor.is_cuda:
        return tensor
    if is_freed(tensor):
        raise RuntimeError(
            "CUDA error: an illegal memory access was encountered (the storage has been freed)"
        )
    return by_address(tensor, CPU)


def addresses(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)


def is_contiguous(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat alias of a tensor without gaps, as NCCL sees it."""
    return alias(tensor).as_strided((tensor.numel(),), (1,))


def elements(tensor: Tensor) -> Tensor:
    """Torch copies a strided member of a list for NCCL, and so its order is the logical one."""
    return in_memory_order(tensor) if is_contiguous(tensor) else alias(tensor)
