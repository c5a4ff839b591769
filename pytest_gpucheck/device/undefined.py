"""Uses of bytes that nothing wrote, which only the simulator can follow. Imports no torch until it does."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

from pytest_gpucheck.instrument.headers import c_enum_of, header

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

# An operator with more undefined operands than this is not tried out, which would take several copies.
MAX_TRIAL_BYTES: Final = 256 << 20

shadow: Any = None  # The simulator's module, while `simulation.following_undefined` is on.


class Birth(enum.IntEnum):
    """How bytes came to be undefined."""

    EMPTY = 0
    GROWN = 1  # By resize_().
    CAPTURED = 2  # Allocated in a CUDA graph's capture, which computes nothing.


class Use(enum.IntEnum):
    REACHES_PYTHON = 0
    INDEX = 1
    SHAPE = 2
    FAILURE = 3  # The operator raises for some of the values that the bytes can have.
    ADDRESS = 4  # Inside a kernel of the user's.
    PARAMETER = 5  # An optimizer's step has put them into one.
    # These two are no use: the bytes were lost sight of, and count as defined from then on.
    TOO_LARGE = 6
    FAULT = 7  # `operator` holds the error.


@dataclass(frozen=True, slots=True)
class UndefinedUse:
    """Sites are the tap's."""

    use: Use
    site: int
    operator: str
    birth: Birth
    born_at: int
    computed_by: str  # The first operator that did more than move the bytes, if any did.
    computed_at: int
    file: str  # The line inside a kernel, if it is known.
    line: int
    count: int


def as_header() -> str:
    limit = f"constexpr uint64_t MAX_TRIAL_BYTES = {MAX_TRIAL_BYTES};"
    return header("simulator::shadow", c_enum_of(Birth), c_enum_of(Use), limit)


def exist() -> bool:
    return bool(shadow and shadow.has_any())


def written_unseen(written: Tensor | UntypedStorage) -> None:
    """Code that we cannot see may write these bytes, so they count as defined."""
    if shadow:
        shadow.define([written])


def take_uses() -> list[UndefinedUse]:
    """Those since the last call."""
    return shadow.take_uses() if shadow else []
