"""Which GPU a rank's call runs on."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

import torch

_visible: list[list[str]] = []  # Once it is fixed.


def _names() -> list[str]:
    if not _visible:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
        # With every GPU hidden, only the simulator gets this far, and it shows all of its own.
        _visible.append([name.strip() for name in listed.split(",")] if listed[:1].isalnum() else [])
    return _visible[0]


def note_visible_at_start() -> None:
    """CUDA reads CUDA_VISIBLE_DEVICES once. The simulator lets a fork start anew, until its first call."""
    _visible.clear()
    if not torch.cuda.is_initialized():
        torch.cuda._lazy_call(_names)


def physical(index: int) -> str:
    """What the machine calls this process's cuda:`index`."""
    names = _names()
    return names[index] if index < len(names) else str(index)


def of_barrier(chosen: Sequence[int], bound: torch.device | None, used: Collection[int]) -> int:
    """ProcessGroupNCCL passes over the current device. `used` are those of the group's earlier calls."""
    if chosen:
        return chosen[0]
    if bound:
        return bound.index
    if used:
        return min(used)
    count = torch.cuda.device_count()
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return rank % min(count, len(_names()) or count)
