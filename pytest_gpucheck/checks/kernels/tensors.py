"""Finds the tensor behind the bare address that a CUDA extension gave its kernel."""

from __future__ import annotations

import gc

import torch

from pytest_gpucheck.device.kernel_events import Argument, Memory
from pytest_gpucheck.device.unobserved import unobserved


def _views_of(memory: Memory) -> list[Argument]:
    views = []
    with unobserved(), torch._C.DisableTorchFunction():
        for one in gc.get_objects():
            if type(one) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(one):
                continue
            try:
                address = one.data_ptr()
            except RuntimeError:  # One of a compiler's wrappers, which has no memory.
                continue
            if 0 <= address - memory.address < memory.size and one.numel():
                views.append(Argument.of("", one, address))
    return views


def tensor_in(memory: Memory, pointer: int | None) -> Argument | None:
    """The one of Python's tensors that starts at the pointer, or else at the memory's start.

    Of several it is the largest, and of those the one with most axes. There is none for a tensor that
    the extension made itself.
    """
    views = _views_of(memory)
    for start in (pointer, memory.address):
        if starting := [view for view in views if view.address == start]:
            return max(starting, key=lambda view: (torch.Size(view.shape).numel(), len(view.shape)))
    return None
