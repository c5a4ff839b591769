"""Resizing a storage copies its bytes to a new block, with no operator."""

from __future__ import annotations

from typing import Any

import torch

from pytest_gpucheck.device.events import READ, WRITE
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def touch(kind: int, storage: torch.UntypedStorage, size: object) -> int:
        """Returns how many bytes are kept."""
        if storage.device.type != "cuda" or not isinstance(size, int) or not storage.resizable():
            return 0
        kept = max(min(size, storage.nbytes()), 0)
        tap.touch_storage(kind, tap.operator_id("UntypedStorage.resize_", "self"), storage, kept)
        return kept

    def resize_(original: Any, storage: torch.UntypedStorage, size: int, /) -> Any:
        __tracebackhide__ = True
        kept = feed.attempt(touch, READ, storage, size)
        result = original(storage, size)
        if kept:
            feed.attempt(touch, WRITE, storage, kept)
        return result

    patches.wrap(torch.UntypedStorage, "resize_", resize_)
