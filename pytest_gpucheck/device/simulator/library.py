"""The simulator's native part, built at the first import."""

from __future__ import annotations

import ctypes
from typing import Any

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import parts
from pytest_gpucheck.instrument.build import load_module

try:
    native: Any = load_module("gpucheck_simulator", parts.simulator())
except ImportError as error:
    raise CannotStart(
        f"its native part cannot be loaded ({error}). Delete that file to build it anew."
    ) from None
_plain = ctypes.PyDLL(native.__spec__.origin)


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """One of its `extern "C"` functions, without their prefix. It keeps the GIL, and must not throw."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"gpucheck_{name}", _plain))
