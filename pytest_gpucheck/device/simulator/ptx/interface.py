"""What Python and the native machine share: the structures of native/interface.h, and the enums."""

from __future__ import annotations

import ctypes
import functools
import platform
import re
from enum import IntEnum
from pathlib import Path

from pytest_gpucheck.device.kernel_events import Cause
from pytest_gpucheck.instrument.build import build
from pytest_gpucheck.instrument.functions import Functions, Signatures

ROW_BYTES = 128  # A 32-bit register of a warp.
WINDOW = 1 << 20  # The addresses set aside for each shared, local or parameter variable.
GENERIC = 0x7F  # The top byte of such a variable's generic address.
ANYWHERE = 1  # The origin of a value that several pointers went into.
MOST_AXES = 8


class Op(IntEnum):
    COMPUTE, LOAD, STORE, ATOMIC, COPY, COMMIT_COPIES, WAIT_FOR_COPIES, LOAD_MATRICES, FENCE = range(9)
    BRANCH, EXIT, BARRIER, ARRIVE, SYNC_WARP, SHUFFLE, VOTE, MULTIPLY, ACTIVE_MASK = range(9, 18)
    CLOCK, LOCATE, PRINT, ASSERT, TRAP, UNKNOWN = range(18, 24)


class Flag(IntEnum):
    NEGATED = 1 << 0  # The guard.
    ROUNDED = 1 << 1  # Not to the nearest, but as `number` says.
    IN_WINDOW = 1 << 2  # The address is not generic.
    VOLATILE = 1 << 3
    STRONG = 1 << 4  # A store that is atomic.
    ACQUIRE = 1 << 5
    RELEASE = 1 << 6
    RETRIED = 1 << 7  # An atomic that commonly follows a plain read.
    REPLACES = 1 << 8
    TRANSPOSED = 1 << 9
    SATURATES = 1 << 10
    ALIGNED = 1 << 11
    COMPARES = 1 << 12  # A compare-and-swap.
    WIDENED = 1 << 13  # The load or the swap of a loop that stands for an atomic on half of a word.


class Width(IntEnum):
    NARROW, WIDE, PREDICATE = range(3)


class Space(IntEnum):
    GLOBAL, CONST, SHARED, LOCAL, PARAM = range(5)


class Source(IntEnum):
    SPECIAL, CONSTANT, PARAMETER, PARAMETER_ORIGIN, VARIABLE, VARIABLE_ORIGIN = range(6)


class Special(IntEnum):
    TID_X, TID_Y, TID_Z, NTID_X, NTID_Y, NTID_Z, CTAID_X, CTAID_Y, CTAID_Z = range(9)
    NCTAID_X, NCTAID_Y, NCTAID_Z, LANEID, WARPID, DYNAMIC_SMEM_SIZE = range(9, 15)
    LANEMASK_EQ, LANEMASK_LT, LANEMASK_LE, LANEMASK_GT, LANEMASK_GE = range(15, 20)


class Rounding(IntEnum):
    NEAREST, ZERO, DOWN, UP, AWAY = range(5)


class Exchange(IntEnum):
    UP, DOWN, BFLY, IDX, BALLOT, ANY, ALL, UNI, MATCH_ANY, MATCH_ALL = range(10)
    ADD, AND, OR, XOR, MIN_U32, MAX_U32, MIN_S32, MAX_S32 = range(10, 18)


class Factor(IntEnum):
    TF32, F64, F16, BF16, S8, U8, E4M3, E5M2, S4, U4 = range(10)


class Kind(IntEnum):
    READ, VOLATILE_READ, WRITE, COPY, ATOMIC, RETRY, WAIT = range(7)


class Element(IntEnum):
    OTHER, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(5)


class NonFinite(IntEnum):
    NOT_A_NUMBER, PLUS_INF, MINUS_INF = 1, 2, 4


class Status(IntEnum):
    RUNNING, DONE, DEADLOCKED, ASSERTED, TRAPPED, UNSUPPORTED, OVER_BUDGET, TOO_LARGE = range(8)


class Allocation(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("start", "size", "device", "element"))


Find = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_uint64, ctypes.POINTER(Allocation))


class Shadow(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("open", "stored", "define"))


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("parameters", "variables", "views", "written_parameters")),
        ("find", Find),
        ("shadow", ctypes.c_void_p),
        ("title", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("variable_count", "view_count", "written_count")),
        *((f"{name}_{axis}", ctypes.c_int64) for name in ("grid", "block") for axis in "xyz"),
        *((name, ctypes.c_int64) for name in ("shared_bytes", "device", "is_triton", "finds_races")),
        *((name, ctypes.c_int64) for name in ("budget", "free_room")),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("numbers", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("output", ctypes.c_char_p),
        ("assertion", ctypes.c_char_p),
    )


_ENUMS = (Op, Flag, Width, Space, Source, Special, Rounding, Exchange, Factor, Kind, Element, NonFinite)
# Rounding must be as written, and a register is read as whatever type its instruction names.
_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
_AVX2 = ("avx2", "fma", "f16c", "bmi2", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")


def _header() -> str:
    lines = ["#pragma once", "namespace ptx {"]
    for enum in (*_ENUMS, Status, Cause):
        members = ", ".join(f"{member.name} = {member.value}" for member in enum)
        lines.append(f"enum class {enum.__name__} : {'u16' if enum is Flag else 'u8'} {{ {members} }};")
    lines.append(f"constexpr u32 kRowBytes = {ROW_BYTES}, kWindow = {WINDOW}, kGeneric = {GENERIC};")
    lines.append(f"constexpr u32 kAnywhere = {ANYWHERE}, kMostAxes = {MOST_AXES};")
    return "\n".join([*lines, "}", ""])


def vector_flags() -> list[str]:
    """They are part of the build's key, so machines that share a cache each get a build that they can run."""
    if platform.machine() != "x86_64":  # An emulator shows the host's features.
        return []
    with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        features = set(next((line for line in lines if re.match(r"flags\s*:", line)), "").split())
    if features.issuperset(_AVX512):
        return [*(f"-m{feature}" for feature in _AVX512), "-mprefer-vector-width=512"]
    return [f"-m{feature}" for feature in _AVX2] if features.issuperset(_AVX2) else []


@functools.cache
def library() -> Functions:
    """Raises CannotStart."""
    flags = [*_FLAGS, "-fvisibility=hidden", *vector_flags()]
    folder = Path(__file__).with_name("native")
    path = build("ptx-engine", [folder], {"enums.h": _header()}, uses_torch=False, flags=flags)
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    signatures: Signatures = {
        "load": (pointer, pointer, number, pointer, pointer, number, pointer, number, number),
        "unload": (None, pointer),
        "start": (pointer, pointer, ctypes.POINTER(Launch)),
        "run": (ctypes.c_uint8, pointer, number),
        "finish": (None, pointer, ctypes.POINTER(Report)),
        "end": (None, pointer),
    }
    return Functions(ctypes.CDLL(str(path)), "ptx_", signatures)
