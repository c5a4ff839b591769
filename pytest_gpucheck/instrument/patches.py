"""Replaces functions of other libraries, and puts them back."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_gpucheck.instrument.imports import ImportWatcher


def _never_compiled(*functions: Callable[..., Any]) -> None:
    if "torch._C" in sys.modules:  # A child's launches are patched before torch is imported, if it ever is.
        from pytest_gpucheck.instrument.dynamo import never_compiled

        for function in functions:
            never_compiled(getattr(function, "__func__", function))


def as_override(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A method of a pybind11 class, for whatever has replaced it to call.

    pybind11 takes the replacement for a subclass's override, and calls it again, unless the innermost
    frame has the method's name and `self`.
    """

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return original(self, *args, **kwargs)

    method.__code__ = method.__code__.replace(co_name=name)
    _never_compiled(method)
    return method


class Patches(contextlib.ExitStack):
    def __init__(self, failures: list[str] | None = None) -> None:
        """`failures` gets the reasons why a patch of `after_import` could not be made."""
        super().__init__()
        self.failures = [] if failures is None else failures

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """For a wrapper that calls the original itself, as one on a hot path does."""
        own = vars(owner).get(name)
        _never_compiled(function)
        functools.update_wrapper(function, getattr(owner, name))
        new = staticmethod(function) if isinstance(own, staticmethod) else function

        def restore() -> None:
            if vars(owner).get(name) is new:  # Otherwise someone has patched it since, and keeps that.
                delattr(owner, name) if own is None else setattr(owner, name, own)

        setattr(owner, name, new)
        self.callback(restore)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` is called with the original, then the caller's arguments."""
        original = inner = getattr(owner, name)
        if type(vars(owner).get(name)).__name__ == "instancemethod":
            inner = as_override(name, original)
        is_on = [True]  # The wrapper outlives us if someone holds it.

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(inner, *args, **kwargs) if is_on else inner(*args, **kwargs)

        _never_compiled(around)
        self.replace(owner, name, wrapper)
        self.callback(is_on.clear)
        # Where Dynamo inlines a call, it then traces the original, as it would without us.
        wrapper._torchdynamo_inline = original  # type: ignore[attr-defined]

    def after_import(self, module: str, patch: Callable[[ModuleType], None]) -> None:
        def attempt(imported: ModuleType) -> None:
            try:
                patch(imported)
            except Exception as error:  # It would otherwise break the user's import.
                self.failures.append(f"gpucheck does not know this version of {module}: {error!r}")

        watcher = ImportWatcher({module: attempt})
        watcher.start()
        self.callback(watcher.stop)
