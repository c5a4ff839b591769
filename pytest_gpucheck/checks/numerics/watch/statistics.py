"""The statistics of a tensor, in float64, gathered piece by piece so that it need not fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

PIECE = 1 << 18  # Elements.
Piece = NDArray[np.float64]


def _pieces(array: NDArray[Any]) -> Iterator[Piece]:
    """In the same order whatever the layout. A mapped file is never loaded whole."""
    flat: Any = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return (_widened(np.asarray(flat[start : start + PIECE])) for start in range(0, array.size, PIECE))


def _widened(piece: NDArray[Any]) -> Piece:
    return np.abs(piece.astype(np.complex128)) if np.iscomplexobj(piece) else piece.astype(np.float64)


def measure(
    values: NDArray[Any], previous: NDArray[Any] | None, options: Mapping[str, float]
) -> dict[str, float]:
    """By name. A statistic that does not exist, such as the maximum of nothing, is left out."""
    totals = _Totals(options)
    earlier = None if previous is None else _pieces(previous)
    with np.errstate(all="ignore"):
        for piece in _pieces(values):
            totals.add(piece, next(earlier) if earlier else None)
    return totals.by_name(compared=previous is not None)


class _Totals:
    def __init__(self, options: Mapping[str, float]) -> None:
        self.options = options
        self.count = self.nans = self.infs = self.zeros = self.in_range = self.changed = 0
        self.low, self.high = math.inf, -math.inf
        self.mean = self.squares = self.absolute = self.update = self.previous_absolute = 0.0

    def add(self, x: Piece, p: Piece | None) -> None:
        for piece in (x,) if p is None else (x, p):
            self.nans += int(np.isnan(piece).sum())
            self.infs += int(np.isinf(piece).sum())
        self.zeros += int((x == 0).sum())
        self.low, self.high = min(self.low, float(x.min())), max(self.high, float(x.max()))
        self.absolute += float(np.abs(x).sum())
        # Merging each piece's own mean and squared deviations stays accurate far from zero.
        mean, total = float(x.mean()), self.count + x.size
        shift = mean - self.mean
        self.squares += float(np.square(x - mean).sum()) + shift * (shift * (self.count * x.size / total))
        self.mean += shift * (x.size / total)
        self.count = total
        if "range_start_inclusive" in self.options:
            start, end = self.options["range_start_inclusive"], self.options["range_end_inclusive"]
            self.in_range += int(((start <= x) & (x <= end)).sum())
        if p is not None:
            update, size = np.abs(x - p), np.abs(p)
            self.update += float(update.sum())
            self.previous_absolute += float(size.sum())
            if "rtol" in self.options:
                self.changed += int((update > self.options["atol"] + self.options["rtol"] * size).sum())

    def by_name(self, compared: bool) -> dict[str, float]:
        count = self.count
        found: dict[str, float] = {
            "nan_count": self.nans,
            "inf_count": self.infs,
            "non_finite_count": self.nans + self.infs,
            "zero_percentage": 100 * self.zeros / max(count, 1),
            "range_percentage": 100 * self.in_range / max(count, 1),
        }
        if count:
            found |= {"max": self.high, "min": self.low, "max_min": self.high - self.low, "mean": self.mean}
            found |= {"abs_mean": self.absolute / count, "sd": math.sqrt(self.squares / max(count - 1, 1))}
        if count and compared:
            size = self.previous_absolute / count + self.options.get("epsilon", 0.0)
            update = self.update / count
            found["abs_mean_update_ratio"] = update / size if size else math.inf if update else 0.0
            found["changed_count"] = self.changed
        return found
