"""The simulator's native part, built at the first import."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
from pathlib import Path
from typing import Any

from pytest_gpucheck.api.check import CannotStart
from pytest_gpucheck.device import undefined
from pytest_gpucheck.instrument.build import build


def _load() -> Any:
    path = str(build("simulator", Path(__file__).with_name("native"), {"undefined.h": undefined.as_header()}))
    loader = importlib.machinery.ExtensionFileLoader("gpucheck_simulator", path)
    try:
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(loader.name, loader, origin=path)
        )
        loader.exec_module(module)
    except ImportError as error:
        raise CannotStart(
            f"its native part cannot be loaded ({error}). Delete that file to build it anew."
        ) from None
    return module


native = _load()
_plain = ctypes.PyDLL(native.__spec__.origin)


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """One of its `extern "C"` functions, without their prefix. It keeps the GIL, and must not throw."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"gpucheck_{name}", _plain))
