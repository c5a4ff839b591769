"""Builds the tap and the simulator, with the headers that tell them what Python knows."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from pytest_gpucheck.device import effects, events, undefined
from pytest_gpucheck.instrument.build import QUICK_TO_COMPILE, build, torch_folder
from pytest_gpucheck.instrument.headers import c_enum, c_enum_of, header

ORIGINS = ("user", "library", "plugin", "runner", "bottom", "printer")  # Whose code a frame is.
_TAP, _SIMULATOR = Path(__file__).parent / "tap/cpp", Path(__file__).parent / "simulator/native"
# torch includes every vector instruction to get one that reads the clock.
_CLOCK_ONLY = """#if __has_include(<x86gprintrin.h>)
#include <x86gprintrin.h>
#else
#include_next <x86intrin.h>
#endif
"""


def tap_alone() -> Path:
    """For a real GPU."""
    return build("tap", [_TAP], _tap_headers())


def tap() -> Path:
    """The simulator's, in a process that has asked for the simulator."""
    return simulator() if simulator.cache_info().currsize else tap_alone()


@functools.cache
def simulator() -> Path:
    """It holds a tap too, so that torch's headers are read once. A first run waits for this build."""
    headers = {**_tap_headers(), "undefined.h": undefined.as_header(), "effect_names.h": effects.as_header()}
    return build("simulator", [_TAP, _SIMULATOR], headers, flags=QUICK_TO_COMPILE)


def _tap_headers() -> dict[str, str]:
    return {
        "interpreter_stubs.h": _interpreter_stubs(),
        "shared.h": _shared_header(),
        "x86intrin.h": _CLOCK_ONLY,
    }


def _interpreter_stubs() -> str:
    """The methods of this interface differ between versions, so they are read from the installed header."""
    text = (torch_folder() / "include/c10/core/impl/PyInterpreter.h").read_text(encoding="utf-8")
    methods = re.findall(r"virtual\s+([^;~]+?)=\s*0;", re.sub(r"//.*", "", text))
    return "".join(f"{m} override {{ {'' if 'trace_gpu' in m else 'std::abort();'} }}\n" for m in methods)


def _shared_header() -> str:
    return header(
        "gpucheck",
        events.in_cpp(),
        c_enum("Origin", {name.upper(): number for number, name in enumerate(ORIGINS)}),
        c_enum_of(events.Hint),
        c_enum_of(effects.Style),
        c_enum_of(effects.Selector),
    )
