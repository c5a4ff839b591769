"""Tells when float arithmetic is exact, as in `n * 0.5 + 1`, which spares Z3 all talk of rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from pytest_gpucheck.checks.guards.terms import Number

EXACT_INTEGERS = 2**53  # A float holds every integer up to this.


class Grid(NamedTuple):
    """A value is no further from zero than `reach`, and is a multiple of 1 / `fineness`, a power of two."""

    reach: Fraction
    fineness: int | None  # None if it is not known to be such a multiple.

    @property
    def fits_a_float(self) -> bool:
        return self.fineness is not None and self.reach * self.fineness <= EXACT_INTEGERS


def of_constant(number: Number) -> Grid | None:
    if not isinstance(number, int) and not math.isfinite(number):
        return None
    exact = Fraction(number)
    return Grid(abs(exact), exact.denominator if exact.denominator.bit_count() == 1 else None)


def of_result(operation: str, operands: Sequence[Grid | None], last: Number | None) -> Grid | None:
    """The grid of the result before any rounding. `last` is the last operand, if that is a constant."""
    a, b = operands[0], operands[-1]
    if a is None or b is None:
        return None
    both = max(a.fineness, b.fineness) if a.fineness and b.fineness else None
    match operation:
        case "same" | "neg" | "abs" | "to_float":
            return a
        case "add" | "sub":
            return Grid(a.reach + b.reach, both)
        case "mul":
            return Grid(a.reach * b.reach, both and (a.fineness or 1) * (b.fineness or 1))
        case "min" | "max":
            return Grid(max(a.reach, b.reach), both)
        case "mod":
            return Grid(b.reach, both)
        case "floor" | "ceil" | "trunc" | "round" if len(operands) == 1:
            return Grid(a.reach + 1, 1)
        case "truediv" if last:
            return of_result("mul", [a, of_constant(1 / Fraction(last))], None)
        case "floordiv" if last:
            return Grid(a.reach / b.reach + 1, 1)
        case "floordiv" if b.fineness:
            return Grid(a.reach * b.fineness + 1, 1)
    return None


def after_rounding(grid: Grid | None) -> Grid | None:
    if grid is None or grid.fits_a_float:
        return grid
    return Grid(grid.reach * (1 + Fraction(1, 2**48)), None)
