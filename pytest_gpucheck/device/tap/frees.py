"""Tells when chosen blocks are freed, even between tests, where the tap logs no rows."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap.tap import Tap


def follow(tap: Tap, blocks: Sequence[int]) -> list[int]:
    """Returns their sizes."""
    numbers = (ctypes.c_int64 * len(blocks))(*blocks)
    tap.native.follow_blocks(numbers, len(blocks))
    return list(numbers)


def take(tap: Tap) -> list[tuple[int, int]]:
    """Each block with the site that has freed it, which is 0 for pinned memory and between tests."""
    numbers = ctypes.POINTER(ctypes.c_int64)()
    count = tap.native.take_freed_blocks(numbers)
    return list(zip(numbers[:count:2], numbers[1:count:2], strict=True)) if count else []
