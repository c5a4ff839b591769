"""Launches in Triton's interpreter, where we see each address that a kernel loads or stores."""

from __future__ import annotations

import inspect
import threading
from collections import defaultdict
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_gpucheck.device.events import ATOMIC, READ, READ_SOME, WRITE, WRITE_SOME
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.hooks.addresses import AddressSet, views
from pytest_gpucheck.device.hooks.triton import tensors_in
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.device.unobserved import unobserved
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)

if TYPE_CHECKING:
    from pytest_gpucheck.device.tap import Tap

# Atomics from two streams are no race with each other, only with a plain access.
_METHODS = {
    "create_masked_load": READ,
    "create_masked_store": WRITE,
    "create_atomic_load": READ_SOME,
    "create_atomic_store": ATOMIC,
    "create_atomic_rmw": ATOMIC,
    "create_atomic_cas": ATOMIC,
}


class Launch:
    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._name = f"Triton kernel {kernel.fn.__name__}"
        self._parameters = kernel.arg_names
        self._tensors = self._named(args, kwargs)
        self._on_host = self._tensors
        self._touched: defaultdict[int, AddressSet] = defaultdict(AddressSet)

    def _named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(tensors_in([*zip(self._parameters, args, strict=False), *kwargs.items()]))

    def runs_on(self, args: Any, kwargs: dict[str, Any]) -> None:
        """The interpreter may work on copies."""
        self._on_host = self._named(args, kwargs) or self._tensors  # The simulator passes bare addresses.

    def add(self, kind: int, pointers: Any, mask: Any) -> None:
        chosen = np.broadcast_to(True if mask is None else mask.data.astype(bool), pointers.data.shape)
        self._touched[kind].add(pointers.data[chosen].astype(np.int64))

    def log(self, tap: Tap) -> bool:
        """Returns whether every address lay in the memory of an argument."""
        op, names, all_placed = tap.operator_id(self._name, *self._tensors), list(self._tensors), True
        for kind, touched in sorted(self._touched.items()):
            left = touched.sorted()
            # An address is named after the argument that starts nearest below it, or else the lowest.
            by_start = sorted(self._on_host.items(), key=lambda pair: -pair[1].data_ptr())
            for below_start in (False, True):
                for name, on_host in by_start:
                    base = (storage := on_host.untyped_storage()).data_ptr()
                    inside = (left >= (base if below_start else on_host.data_ptr())) & (
                        left < base + storage.nbytes()
                    )
                    if inside.any() and (tensor := self._tensors[name]).is_cuda:
                        addresses = left[inside] + (tensor.data_ptr() - on_host.data_ptr())
                        _touch(tap, kind, op, names.index(name), tensor, addresses)
                    left = left[~inside]
            all_placed &= not left.size
        return all_placed


def _touch(tap: Tap, kind: int, op: int, argument: int, tensor: Any, addresses: Any) -> None:
    item = tensor.element_size()
    parts = views(addresses, item)
    if parts is None:
        span = int(addresses[-1] - addresses[0]) // item + 1
        kind = WRITE_SOME if kind >= WRITE else READ_SOME
        tap.touch_part(kind, op, argument, tensor, int(addresses[0]), [span], [item])
    elif parts == [(tensor.data_ptr(), (tensor.numel(),), (item,))] and tensor.is_contiguous():
        tap.touch(kind, op, argument, tensor)  # So that the report shows its shape.
    else:
        for part in parts:
            tap.touch_part(kind, op, argument, tensor, *part)


def install(feed: Feed, patches: Patches) -> None:
    running = threading.local()

    def finish(launch: Launch) -> None:
        if not launch.log(feed.tap):
            feed.not_checked("a Triton kernel used memory that belongs to none of its arguments")

    def run(original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        running.launch = launch = feed.attempt(Launch, kernel, args, kwargs)
        try:
            result = original(kernel, *args, **kwargs)
        finally:
            running.launch = None
        if launch:
            feed.attempt(finish, launch)
        return result

    def execute(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with unobserved():
            return original(*args, **kwargs)

    def move_to_host(original: Any, /, *args: Any) -> Any:
        moved = original(*args)
        if launch := getattr(running, "launch", None):
            feed.attempt(launch.runs_on, *moved)
        return moved

    def watch(builder: type, method: str, kind: int) -> None:
        names = list(inspect.signature(getattr(builder, method)).parameters)
        pointer, mask = names.index("ptrs" if "ptrs" in names else "ptr"), [*names, "mask"].index("mask")

        def access(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if launch := getattr(running, "launch", None):
                chosen = args[mask] if mask < len(args) else kwargs.get("mask")
                feed.attempt(launch.add, kind, args[pointer], chosen)
            return original(*args, **kwargs)

        patches.wrap(builder, method, access)

    def patch(module: ModuleType) -> None:
        patches.wrap(module.InterpretedFunction, "run", run)
        patches.wrap(module.GridExecutor, "__call__", execute)
        patches.wrap(module.GridExecutor, "_init_args_hst", move_to_host)
        for method, kind in _METHODS.items():
            if "masked" in method or hasattr(module.InterpreterBuilder, method):
                watch(module.InterpreterBuilder, method, kind)

    patches.after_import("triton.runtime.interpreter", patch)
    if feed.simulated:
        patches.after_import(
            "triton.runtime.jit", lambda module: patches.wrap(module.JITFunction, "run", run)
        )
