"""Builds and loads the detector's native part."""

from __future__ import annotations

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from pytest_gpucheck.device import events
from pytest_gpucheck.instrument.build import build
from pytest_gpucheck.instrument.headers import c_enum, c_struct, header

MAX_VIEWS = 512  # Remembered per block and stream, for reads and for writes.
ANY = -1  # In the place of the stream that was waited for.

Numbers = POINTER(c_int32)


class Judge(ctypes.Structure):
    """What it asks of Python. A row is passed by its address."""

    _fields_ = (
        ("span_of", CFUNCTYPE(c_int64, c_int32)),
        ("conflict", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("race", CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, Numbers, c_size_t)),
        ("forgot", CFUNCTYPE(None)),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "new": (c_void_p,),
    "delete": (None, c_void_p),
    "prepare": (None, c_void_p, POINTER(Judge), Numbers, c_void_p, c_size_t),
    "feed": (c_void_p, c_void_p, c_void_p, c_void_p),
    "last_wait": (c_void_p, c_void_p, c_int32, c_int32),
    "layouts": (c_size_t, c_void_p, POINTER(Numbers)),
}


@functools.cache
def load() -> ctypes.PyDLL:
    """Raises CannotStart."""
    shared = header(
        "races",
        c_enum("Kind", events.KINDS),
        c_enum("Special", {"HOST": events.HOST, "ANY": ANY, "MAX_VIEWS": MAX_VIEWS}),
        c_struct("Row", events.Event._fields, events.ROW.format),
    )
    sources = [Path(__file__).with_name("native")]
    library = ctypes.PyDLL(
        str(build("detector", sources, {"shared.h": shared}, uses_torch=False, flags=["-O1"]))
    )
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"detector_{name}")
        function.restype, function.argtypes = result, arguments
    return library
