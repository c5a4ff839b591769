"""Which bytes of a block a tensor covers."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from pytest_gpucheck.device.events import Layout

_MAX_WORK = 100_000  # Exact overlap is NP-complete; this many candidates take about a millisecond.


class TooHard(Exception):
    """Whether two tensors overlap could not be decided."""


@dataclass(frozen=True, slots=True)
class Shape:
    """The set of bytes that a layout covers. Transposed and expanded views have the same one."""

    run: int  # The length of each unbroken stretch.
    steps: tuple[tuple[int, int], ...]  # (count, byte stride) by which it repeats; none if there is no gap.
    span: int

    @classmethod
    def of(cls, layout: Layout) -> Shape:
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


def overlap(start: int, shape: Shape, other_start: int, other: Shape) -> bool:
    if start >= other_start + other.span or other_start >= start + shape.span:
        return False
    if not (shape.steps or other.steps) or start == other_start:
        return True
    return _overlap_with_gaps(shape, other_start - start, other)


def covers(start: int, shape: Shape, other_start: int, other: Shape) -> bool:
    """True only if it is certain that the first has every byte of the second."""
    if not shape.steps:
        return start <= other_start and other_start + other.span <= start + shape.span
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
