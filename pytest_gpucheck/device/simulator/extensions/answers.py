"""How the bridge's native part calls Python: by a function's name, with whole numbers and addresses."""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Callable
from typing import TypeVar


class Error(enum.IntEnum):
    """With CUDA's numbers."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_SYMBOL = 13
    INVALID_DEVICE = 101
    ALREADY_PINNED = 712
    NOT_PINNED = 713
    LAUNCH_FAILURE = 719
    NOT_SUPPORTED = 801


Answer = TypeVar("Answer", bound=Callable[..., Error | None])
ANSWERS: dict[str, Callable[..., Error | None]] = {}


def answer(function: Answer) -> Answer:
    """It returns None for success, and raises NotSimulated for what we lack."""
    ANSWERS[function.__name__] = function
    return function


def store(address: int, layout: str, *values: int) -> None:
    """`layout` is a format of `struct`."""
    data = struct.pack(layout, *values)
    ctypes.memmove(address, data, len(data))


def text_at(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace")
