"""Builds and loads the detector's native part."""

from __future__ import annotations

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int32, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path

from pytest_gpucheck.device import events
from pytest_gpucheck.instrument.build import QUICK_TO_COMPILE, build
from pytest_gpucheck.instrument.functions import Functions, Signatures
from pytest_gpucheck.instrument.headers import c_enum, header

MAX_VIEWS = 512  # Remembered per block and stream, for reads and for writes.
ANY = -1  # In the place of the stream that was waited for.

Numbers = POINTER(c_int32)


class Judge(ctypes.Structure):
    """What it asks of the Python detector that owns it. A row is passed by its address."""

    _fields_ = (
        ("span_of", CFUNCTYPE(c_int64, py_object, c_int32)),
        ("conflict", CFUNCTYPE(c_bool, py_object, c_void_p, c_void_p)),
        ("race", CFUNCTYPE(None, py_object, c_void_p, c_void_p, c_void_p, Numbers, c_size_t)),
        ("forgot", CFUNCTYPE(None, py_object)),
    )


_SIGNATURES: Signatures = {
    "new": (c_void_p, POINTER(Judge), py_object),
    "delete": (None, c_void_p),
    "prepare": (None, c_void_p, Numbers, c_void_p, c_size_t),
    "feed": (c_void_p, c_void_p, c_void_p, c_void_p),
    "last_wait": (c_void_p, c_void_p, c_int32, c_int32),
    "layouts": (c_size_t, c_void_p, POINTER(Numbers)),
}


@functools.cache
def load() -> Functions:
    """Raises CannotStart."""
    shared = header(
        "races",
        events.in_cpp(),
        c_enum("Limits", {"ANY": ANY, "MAX_VIEWS": MAX_VIEWS}),
    )
    sources = [Path(__file__).with_name("native")]
    path = build("detector", sources, {"shared.h": shared}, uses_torch=False, flags=QUICK_TO_COMPILE)
    return Functions(ctypes.PyDLL(str(path)), "detector_", _SIGNATURES)
