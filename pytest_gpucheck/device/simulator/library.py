"""The simulator's native part, built at the first import."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import effects, undefined
from pytest_gpucheck.instrument.build import build, load_module

_headers = {"undefined.h": undefined.as_header(), "effect_names.h": effects.as_header()}
_library = build("simulator", Path(__file__).with_name("native"), _headers)
try:
    native: Any = load_module("gpucheck_simulator", _library)
    native.__spec__.loader.exec_module(native)  # pybind11 defines its module in two steps.
except ImportError as error:
    raise CannotStart(
        f"its native part cannot be loaded ({error}). Delete that file to build it anew."
    ) from None
_plain = ctypes.PyDLL(native.__spec__.origin)


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """One of its `extern "C"` functions, without their prefix. It keeps the GIL, and must not throw."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"gpucheck_{name}", _plain))
