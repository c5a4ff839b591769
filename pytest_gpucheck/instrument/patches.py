"""Replaces functions of other libraries, and puts them back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.imports import ImportWatcher


class Patches(contextlib.ExitStack):
    def __init__(self, failures: list[str]) -> None:
        super().__init__()
        self._failures = failures

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` is called with the original, then the caller's arguments."""
        original, own = getattr(owner, name), vars(owner).get(name)
        never_compiled(around)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, *args, **kwargs)

        never_compiled(wrapper)
        # Where Dynamo inlines a call, it then traces the original, as it would without us.
        wrapper._torchdynamo_inline = original  # type: ignore[attr-defined]
        setattr(owner, name, staticmethod(wrapper) if isinstance(own, staticmethod) else wrapper)
        self.callback(*((delattr, owner, name) if own is None else (setattr, owner, name, own)))

    def after_import(self, module: str, patch: Callable[[ModuleType], None]) -> None:
        def attempt(imported: ModuleType) -> None:
            try:
                patch(imported)
            except Exception as error:  # It would otherwise break the user's import.
                self._failures.append(f"gpucheck does not know this version of {module}: {error!r}")

        watcher = ImportWatcher({module: attempt})
        watcher.start()
        self.callback(watcher.stop)
