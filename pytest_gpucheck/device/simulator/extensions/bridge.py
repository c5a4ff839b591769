"""Builds the library that stands in for cudart and `c10::cuda`, and answers what it asks of Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from pytest_gpucheck.device import gaps
from pytest_gpucheck.device.simulator.extensions import calls, transfers
from pytest_gpucheck.device.simulator.extensions.answers import ANSWERS, Error
from pytest_gpucheck.device.simulator.extensions.elf import Library
from pytest_gpucheck.instrument.build import build, torch_folder
from pytest_gpucheck.instrument.dynamo import never_compiled

_every_caller_catches = True


def _allocator_slots() -> str:
    """The virtual functions that this torch's CUDAAllocator adds, after the three for raw memory."""
    header = (torch_folder() / "include/c10/cuda/CUDACachingAllocator.h").read_text(encoding="utf-8")
    body = (
        re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", header).partition("class CUDAAllocator")[2].partition("\n};")[0]
    )
    found = re.findall(r"\bvirtual\s[^(;]*?(\w+)\(([^;{]*)", body)
    names = [name for name, rest in found if not re.search(r"\boverride\b", rest)]
    slots = [f"SLOT({number}, {name})" for number, name in enumerate(names)]
    split = names.index("recordStream")
    before, after = " ".join(slots[names.index("raw_delete") + 1 : split]), " ".join(slots[split + 1 :])
    return f"#define SLOTS_BEFORE_RECORD_STREAM {before}\n#define SLOTS_AFTER_RECORD_STREAM {after}\n"


def _outcome(function: Callable[..., Error | None], arguments: tuple[int, ...]) -> tuple[Error, str]:
    try:
        return function(*arguments) or Error.SUCCESS, ""
    except gaps.NotSimulated as gap:
        return Error.NOT_SUPPORTED, str(gap)
    except torch.OutOfMemoryError:
        return Error.OUT_OF_MEMORY, ""
    except torch.AcceleratorError as error:
        return Error.LAUNCH_FAILURE, str(error).removeprefix("CUDA error: ")
    except Exception as error:
        fault = (
            f"this call of CUDA, by a fault in gpucheck and not in the test: {error!r} in {function.__name__}"
        )
        return Error.NOT_SUPPORTED, str(gaps.NotSimulated(fault))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Such as a timeout's. It cannot pass through the extension as it is.
        gaps.note(f"the rest of a kernel that was stopped by {error!r}")
        return Error.NOT_SUPPORTED, repr(error)


def _answer(name: str, arguments: tuple[int, ...]) -> tuple[int, bytes]:
    error, text = _outcome(ANSWERS[name], arguments)
    return error, text.encode(errors="replace")


@functools.cache
def _native() -> ctypes.PyDLL:
    path = build("bridge", [Path(__file__).with_name("native")], {"allocator_slots.h": _allocator_slots()})
    native = ctypes.PyDLL(str(path))
    native.bridge_connect(ctypes.py_object(never_compiled(_answer, callees=True)))
    gaps.add_source(calls.lasting_gaps)
    gaps.add_source(transfers.lasting_gaps)
    return native


@functools.cache
def library() -> Library:
    return Library(Path(_native()._name))


@contextlib.contextmanager
def loading(catches: bool) -> Iterator[None]:
    """Around the opening of a library. `catches`: its callers turn C++ exceptions into Python's."""
    global _every_caller_catches
    _every_caller_catches &= catches
    _native().bridge_may_throw(False)  # Nobody catches what a static constructor throws.
    try:
        yield
    finally:
        _native().bridge_may_throw(_every_caller_catches)
