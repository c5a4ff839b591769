"""Which storage an address belongs to, as a kernel needs to know it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

import torch

from pytest_gpucheck.device.kernel_events import Memory
from pytest_gpucheck.device.simulator.library import c_function, native
from pytest_gpucheck.device.simulator.ptx.interface import Allocation, Element, Find, Shadow

find = Find(native.find_allocation)

# The shadow of undefined bytes, as native/shadow.h offers it to kernels.
UNDEFINED_BYTES = Shadow(
    *(ctypes.cast(c_function(f"shadow_{name}", None), c_void_p) for name in ("open", "stored", "define"))
)
close_masks = c_function("shadow_close", None)
report_undefined_address = c_function("shadow_used", None, c_void_p, c_char_p, c_char_p, c_int)


def _found_at(address: int) -> Allocation | None:
    return found if find(address, found := Allocation()) else None


def allocation_at(address: int) -> Memory | None:
    """Device memory or pinned memory."""
    found = _found_at(address)
    return Memory("global", "", found.start, found.size, found.device) if found else None


def float_tensor_at(address: int) -> torch.Tensor | None:
    """All of a storage that was made for floating-point numbers."""
    found, weak = _found_at(address), native.weak_storage_at(address)
    storage = torch.UntypedStorage._new_with_weak_ptr(weak) if found and found.element and weak else None
    if not found or storage is None:
        return None
    dtype = getattr(torch, Element(found.element).name.lower())
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def find_among(known: Mapping[int, Allocation], on_found: Callable[[Allocation], None] | None = None) -> Any:
    """Like `find`, but it prefers the `known` storages."""

    def find_known(address: int, result: Any) -> bool:
        inside = (one for one in known.values() if 0 <= address - one.start < one.size)
        if found := next(inside, None) or _found_at(address):
            result[0] = found
            if on_found:
                on_found(found)
        return bool(found)

    return Find(find_known)


class Snapshots(dict[int, bytes]):
    """What some storages held, by their addresses."""

    def keep(self, found: Allocation) -> None:
        if found.start not in self:
            self[found.start] = ctypes.string_at(found.start, found.size)

    def keep_at(self, address: int) -> None:
        if found := _found_at(address):
            self.keep(found)

    def restore(self) -> None:
        for start, held in self.items():
            if (found := _found_at(start)) and (found.start, found.size) == (start, len(held)):
                ctypes.memmove(start, held, len(held))
