"""Torch's C++ classes for distributed work, as Python sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_gpucheck.device.simulator.patching import C
from pytest_gpucheck.instrument.dynamo import never_compiled

c10d = C._distributed_c10d


def replace_method(cls: type, name: str, method: Callable[..., Any]) -> None:
    """`method` must call the original from its own frame: that frame's name keeps pybind11 from recursing."""
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(cls, name, never_compiled(method))
