"""On a real GPU, an extension's function or Inductor's C++ wrapper launches kernels with no operator."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from pytest_gpucheck.device.distributed.arguments import tensors_in
from pytest_gpucheck.device.events import UNSEEN
from pytest_gpucheck.device.feed import Feed
from pytest_gpucheck.device.observer import Observer
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import Patches

SERVES = (Observer.rows,)


class _Function:
    """Like the built-in function that it stands for, it does not become a method as a class's attribute."""

    def __init__(self, call: Callable[..., Any], original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(call, original)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._call(*args, **kwargs)


def _takes_tensors(module: ModuleType) -> bool:
    """Whether it is an extension that is linked with torch's Python bindings."""
    spec = vars(module).get("__spec__")
    if not (spec and isinstance(spec.loader, ExtensionFileLoader)):
        return False
    if spec.name.partition(".")[0] in ("torch", "functorch") or spec.name.startswith("gpucheck_"):
        return False
    return hasattr(ctypes.CDLL(spec.origin, os.RTLD_NOLOAD), "THPVariableClass")


def install(feed: Feed, patches: Patches) -> None:
    if feed.simulated:  # There, we run the kernels ourselves.
        return
    tap = feed.tap

    def give(name: str, value: object) -> None:
        for tensor in tensors_in(value):
            tap.touch(UNSEEN, tap.operator_id(name, "tensor"), 0, tensor)

    @never_compiled
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        name = f"{original.__name__}()"
        feed.attempt(give, name, [*args, *kwargs.values()])
        result = original(*args, **kwargs)
        feed.attempt(give, name, result)
        return result

    def watch(module: ModuleType) -> None:
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType):
                patches.callback(setattr, module, name, value)
                setattr(module, name, _Function(call, value))
            elif isinstance(value, type) and value.__module__ == module.__name__:
                for method, member in list(vars(value).items()):
                    if type(member).__name__ == "instancemethod" and not method.startswith("__"):
                        patches.wrap(value, method, call)
            elif isinstance(value, ModuleType) and value.__name__.startswith(module.__name__ + "."):
                watch(value)

    def watch_if_extension(module: ModuleType) -> None:
        try:
            if _takes_tensors(module):
                watch(module)
        except Exception as error:  # It would otherwise break the user's import.
            patches.failures.append(f"gpucheck cannot watch the extension {module.__name__}: {error!r}")

    def exec_module(original: Any, loader: ExtensionFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if type(module) is ModuleType:
            watch_if_extension(module)

    watch(torch._C._aoti)
    for module in {id(module): module for module in list(sys.modules.values())}.values():
        if type(module) is ModuleType:
            watch_if_extension(module)
    patches.wrap(ExtensionFileLoader, "exec_module", exec_module)
