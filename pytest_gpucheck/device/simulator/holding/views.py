"""The elements that a piece of work uses, by their addresses."""

from __future__ import annotations

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.uint8]  # In the view's shape, with each element's bytes along a last dimension.
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class View:
    base: int  # Where its storage starts.
    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    item_size: int
    dtype: str = "uint8"
    is_pinned: bool = False
    reads: bool = False
    writes: bool = False

    @functools.cached_property
    def _steps(self) -> list[int]:
        return [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]

    @functools.cached_property
    def low(self) -> int:
        return self.start + sum(step for step in self._steps if step < 0)

    @functools.cached_property
    def high(self) -> int:
        return self.start + sum(step for step in self._steps if step > 0) + self.item_size

    @property
    def size(self) -> int:
        return math.prod(self.sizes) * self.item_size

    def meets(self, low: int, high: int) -> bool:
        return self.low < high and low < self.high

    def conflicts(self, other: View) -> bool:
        return (self.writes or other.writes) and self.meets(other.low, other.high)

    def read(self) -> Values:
        return self._in_memory().copy()

    def write(self, values: Values | int) -> None:
        self._in_memory()[...] = values

    def shared_with(self, other: View) -> Mask:
        """Which of its elements have a byte in `other`."""
        low = min(self.low, other.low)
        marks = np.zeros(max(self.high, other.high) - low, np.uint8)
        other._over(marks, low)[...] = 1
        return np.asarray(self._over(marks, low).any(-1))

    def _in_memory(self) -> Values:
        return self._over((ctypes.c_char * (self.high - self.low)).from_address(self.low), self.low)

    def _over(self, buffer: Any, low: int) -> Values:
        shape, strides = (*self.sizes, self.item_size), (*self.strides, 1)
        return np.ndarray(shape, np.uint8, buffer, self.start - low, strides)


def stretch(start: int, size: int, reads: bool = False, writes: bool = False) -> View:
    return View(start, start, (size,), (1,), 1, reads=reads, writes=writes)
