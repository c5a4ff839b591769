"""Which bytes of a block a tensor covers."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from pytest_gpucheck.device.events import Layout, Part

_MAX_WORK = 100_000  # Exact overlap is NP-complete; this many candidates take about a millisecond.
_MAX_RANGES = 1 << 23

Ranges = NDArray[np.int64]  # Rows of a start and an end.


class TooHard(Exception):
    """Whether two tensors overlap could not be decided."""


@dataclass(frozen=True, slots=True)
class Shape:
    """The set of bytes that a layout covers. Transposed and expanded views have the same one."""

    run: int  # The length of each unbroken stretch.
    steps: tuple[tuple[int, int], ...]  # (count, byte stride) by which it repeats; none if there is no gap.
    span: int
    runs: bytes = (
        b""  # If stretches lie irregularly: their sorted Ranges, which the steps repeat. `run` is 0.
    )

    @classmethod
    def of(cls, layout: Layout) -> Shape:
        if layout.part:
            return cls._of_part(layout.part)
        run = span = layout.item_size
        steps: list[tuple[int, int]] = []
        for stride, size in sorted(zip(layout.strides, layout.sizes, strict=True)):
            if size == 1 or stride == 0:
                continue
            span += (size - 1) * stride
            if stride <= run and not steps:
                run = span
            else:
                steps.append((size, stride))
        return cls(run, tuple(steps), span)

    @classmethod
    def _of_part(cls, part: Part) -> Shape:
        runs = _merged(np.frombuffer(part.runs, np.int64).reshape(-1, 2))
        end = runs.item(-1)
        span = end + sum((count - 1) * stride for count, stride in part.steps)
        return cls(end, part.steps, span) if len(runs) == 1 else cls(0, part.steps, span, runs.tobytes())

    @property
    def has_gaps(self) -> bool:
        return bool(self.steps or self.runs)

    def ranges(self) -> Ranges:
        """Every stretch, sorted. Raises TooHard if there are too many to list."""
        runs = np.frombuffer(self.runs, np.int64).reshape(-1, 2) if self.runs else np.array([[0, self.run]])
        if len(runs) * math.prod(count for count, _ in self.steps) > _MAX_RANGES:
            raise TooHard
        for count, stride in self.steps:
            runs = (np.arange(count)[:, None, None] * stride + runs).reshape(-1, 2)
        return _merged(runs) if self.steps else runs


def _merged(runs: Ranges) -> Ranges:
    starts, ends = np.sort(runs[:, 0]), np.sort(runs[:, 1])
    gaps = starts[1:] > ends[:-1]
    return np.stack([starts[np.r_[True, gaps]], ends[np.r_[gaps, True]]], axis=1)


def overlap(start: int, shape: Shape, other_start: int, other: Shape) -> bool:
    if start >= other_start + other.span or other_start >= start + shape.span:
        return False
    if not (shape.has_gaps or other.has_gaps) or start == other_start:
        return True
    if shape.runs or other.runs:
        ours, theirs = shape.ranges(), other.ranges() + (other_start - start)
        # How many of ours start before each of theirs ends.
        begun = np.searchsorted(ours[:, 0], theirs[:, 1])
        return bool((begun > np.searchsorted(ours[:, 1], theirs[:, 0], "right")).any())
    return _overlap_with_gaps(shape, other_start - start, other)


def covers(start: int, shape: Shape, other_start: int, other: Shape) -> bool:
    """True only if it is certain that the first has every byte of the second."""
    if not shape.has_gaps:
        return start <= other_start and other_start + other.span <= start + shape.span
    if shape.runs or other.runs:
        return start == other_start and shape == other
    return shape.steps == other.steps and start <= other_start <= start + shape.run - other.run


@functools.lru_cache(maxsize=4096)
def _overlap_with_gaps(shape: Shape, distance: int, other: Shape) -> bool:
    base = 1 << 50
    try:
        first, second = _array_at(base, shape), _array_at(base + distance, other)
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except (RuntimeError, ValueError, OverflowError):
        raise TooHard from None


def _array_at(address: int, shape: Shape) -> NDArray[np.uint8]:
    """An array at an invented address, which is never read."""
    sizes, strides = zip((shape.run, 1), *shape.steps, strict=True)
    interface = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": sizes, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
