"""The ways in which the host gets at pinned memory without an operator: NumPy and serialization."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pytest_gpucheck.device.events import READ
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks.pinned_array import PinnedArray, touch
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def watched(tensor: torch.Tensor, array: np.ndarray[Any, Any]) -> Any:
        if not tap.is_pinned(array.ctypes.data):
            return None
        tap.touch(READ, tap.operator_id("numpy()", "self"), 0, tensor)
        return array.view(PinnedArray) if any(one.observer.watches_numpy for one in feed.listening) else None

    def numpy(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        array = original(tensor, *args, **kwargs)
        if type(array) is not np.ndarray:
            return array
        replacement = feed.attempt(watched, tensor, array)
        return array if replacement is None else replacement

    def read_storage(storage: torch.UntypedStorage) -> None:
        if storage.device.type == "cpu" and (size := storage.nbytes()):
            tap.touch_host(READ, tap.operator_id("torch.save", "obj"), storage.data_ptr(), 1, [size], [1])

    patches.wrap(torch.Tensor, "numpy", numpy)
    PinnedArray.report = staticmethod(lambda *access: feed.attempt(touch, tap, *access))
    # Saving asks each tagger in turn where a storage lives. Ours only looks, and answers nothing.
    entry: Any = (-1, lambda storage: feed.attempt(read_storage, storage), lambda storage, location: None)
    registry = torch.serialization._package_registry
    registry.insert(0, entry)
    patches.callback(registry.remove, entry)
