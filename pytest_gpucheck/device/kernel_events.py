"""What the simulator sees inside a kernel, as plain data. Imports neither torch nor pytest."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Triple = tuple[int, int, int]


class Cause(enum.IntEnum):
    """The machine's header is generated from this, and each cause belongs to one rule."""

    OUTSIDE_MEMORY = enum.auto()  # Of the storage, shared array or local frame that the pointer came from.
    OUTSIDE_VIEW = enum.auto()  # Inside the storage, but none of the elements of a Triton argument.
    WILD_ADDRESS = enum.auto()  # A null or dangling pointer: there is no `memory`.
    RACE = enum.auto()
    DIFFERENT_BARRIERS = enum.auto()  # `other` waits at the other one.
    BARRIER_NEVER_REACHED = enum.auto()  # A deadlock. `other`, if any, is where some of the rest wait.
    NOT_IN_MASK = enum.auto()  # A lane is not in the mask that it passes to a warp collective.
    ABSENT_LANE = enum.auto()  # A shuffled value is used, and comes from `other`, which takes no part.
    MISALIGNED = enum.auto()
    UNWRITTEN_SHARED = enum.auto()
    OTHER_DEVICE = enum.auto()
    TRIALS_CHANGE_RESULT = enum.auto()  # There is no `access`, and `argument` is one that differs.
    UNDEFINED_GLOBAL = enum.auto()  # An address is made of undefined bytes. No observer hears of it.

    @property
    def rule(self) -> str:
        return _RULES[self]


_RULES = {
    Cause.OUTSIDE_MEMORY: "out-of-bounds",
    Cause.OUTSIDE_VIEW: "out-of-bounds",
    Cause.WILD_ADDRESS: "out-of-bounds",
    Cause.RACE: "kernel-race",
    Cause.DIFFERENT_BARRIERS: "barrier-divergence",
    Cause.BARRIER_NEVER_REACHED: "barrier-divergence",
    Cause.NOT_IN_MASK: "barrier-divergence",
    Cause.ABSENT_LANE: "barrier-divergence",
    Cause.MISALIGNED: "misaligned-access",
    Cause.UNWRITTEN_SHARED: "uninitialized-shared",
    Cause.OTHER_DEVICE: "wrong-device",
    Cause.TRIALS_CHANGE_RESULT: "autotune-mutation",
    Cause.UNDEFINED_GLOBAL: "uninitialized-read",
}


class SourceLine(NamedTuple):
    path: str
    line: int


@dataclass(frozen=True, slots=True)
class Step:
    """One thread at one instruction."""

    action: Literal["read", "write", "atomic", "wait"]
    lines: tuple[SourceLine, ...]  # Innermost first, with a library's among them. Empty without line info.
    block: Triple
    thread: Triple


@dataclass(frozen=True, slots=True)
class Memory:
    space: Literal["global", "shared", "local", "const", "param"]
    name: str  # A variable's name in the PTX, so perhaps mangled. Empty for a storage.
    address: int
    size: int  # In bytes, as it was asked for.
    device: int = -1  # -1 if every device can reach it.


@dataclass(frozen=True, slots=True)
class Argument:
    """A tensor that a kernel was given."""

    name: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    item_size: int
    dtype: str  # As in "float32".

    @classmethod
    def of(cls, name: str, tensor: Any, address: int) -> Argument:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(name, address, tuple(tensor.shape), tensor.stride(), tensor.element_size(), dtype)

    def index_at(self, address: int) -> tuple[int, ...] | None:
        """An address outside the tensor shows in its outermost axis. None if it lies between elements."""
        left, index = (address - self.address) // self.item_size, [0] * len(self.shape)
        moving = [axis for axis, stride in enumerate(self.strides) if stride]
        # An axis of one element may have any stride, so it counts only if there is no other.
        axes = [axis for axis in moving if self.shape[axis] > 1] or moving[-1:]
        for axis in sorted(axes, key=lambda axis: -self.strides[axis]):
            index[axis], left = divmod(left, self.strides[axis])
        return None if left else tuple(index)


@dataclass(frozen=True, slots=True)
class Hazard:
    """The first of its cause at its instructions, in one launch."""

    cause: Cause
    kernel: str  # The name in the PTX, so a CUDA kernel's is mangled.
    is_triton: bool
    device: int  # The current one.
    grid: Triple = (1, 1, 1)
    block_shape: Triple = (1, 1, 1)
    access: Step | None = None
    other: Step | None = None  # The earlier access of a race, or the other barrier.
    memory: Memory | None = None  # Where the pointer came from.
    offset: int = 0  # Of the access's first byte in `memory`. It may be negative.
    size: int = 0  # Of the access, in bytes.
    parameter: int | None = None  # The position, from 0, of the kernel's parameter that held the pointer.
    pointer: int | None = None  # The address that it held.
    argument: Argument | None = None  # That parameter's tensor, if it is known.
    index: tuple[int, ...] | None = None  # In `argument`. It lies outside the shape if the access does.

    @property
    def rule(self) -> str:
        return self.cause.rule


class Screened(NamedTuple):
    """A tensor that a kernel touched. The kinds are bits: 1 for NaN, 2 for +Inf and 4 for -Inf."""

    name: str
    tensor: Any
    kinds: int | None  # Among the elements that it touched. None if the tensor still holds them all.


@dataclass(frozen=True, slots=True)
class NonFiniteResult:
    """A launch that has stored NaN or Inf."""

    title: str
    inputs: tuple[Screened, ...]
    outputs: tuple[Screened, ...]
    has_nan_constant: bool  # In its code or among its parameters.
