"""The ways in which the host gets at pinned memory without an operator: NumPy and serialization."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np
import torch

from pytest_gpucheck.device.events import READ, UNSEEN_READ
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks.pinned_array import PinnedArray, watched
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


def install(feed: Feed, patches: Patches) -> None:
    tap = feed.tap

    def as_given(tensor: torch.Tensor, array: np.ndarray[Any, Any], is_converted: bool) -> Any:
        if not tap.is_pinned(array.ctypes.data):
            return array
        can_watch = not is_converted and any(one.observer.watches_numpy for one in feed.listening)
        if can_watch:
            return watched(array)
        tap.touch(READ if is_converted else UNSEEN_READ, tap.operator_id("numpy()", "self"), 0, tensor)
        return array

    def numpy(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # It reads no element, but calls the operator by which the tap knows tolist().
        with contextlib.nullcontext() if kwargs.get("force") and tensor.is_cuda else unobserved():
            array = original(tensor, *args, **kwargs)
        if type(array) is not np.ndarray:
            return array
        is_converted = sys._getframe(2).f_code.co_name == "__array__"  # As by np.sum(tensor), to be used now.
        given = feed.attempt(as_given, tensor, array, is_converted)
        return array if given is None else given

    def read_storage(storage: torch.UntypedStorage) -> None:
        if storage.device.type == "cpu":
            tap.touch_storage(READ, tap.operator_id("torch.save", "obj"), storage, storage.nbytes())

    def write(original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for argument in args:
            if isinstance(argument, torch.UntypedStorage):
                feed.attempt(read_storage, argument)
        return original(*args, **kwargs)

    patches.wrap(torch.Tensor, "numpy", numpy)
    PinnedArray.attempt = staticmethod(never_compiled(lambda touch, *rest: feed.attempt(touch, tap, *rest)))
    # Saving reads the storages one by one, after pickling. To fetch one from the device, the host waits.
    patches.wrap(torch._C.PyTorchFileWriter, "write_record", write)
    patches.wrap(torch.UntypedStorage, "_write_file", write)
