"""Torch's C++ classes for distributed work, as Python sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.instrument.dynamo import never_compiled
from pytest_gpucheck.instrument.patches import as_override

c10d = C._distributed_c10d


def replace_method(cls: type, name: str, around: Callable[..., Any]) -> None:
    """For good. `around` is called with the original, then the caller's arguments."""
    original = as_override(name, getattr(cls, name))

    def method(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    never_compiled(around)
    setattr(cls, name, never_compiled(method))
