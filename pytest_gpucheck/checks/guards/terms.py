"""Arithmetic as plain data: a table of terms, each of which means what it means in Python."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

# (operation, *positions of its operands in the table), or a leaf:
# ("var", number of the variable), ("int", 3), ("bool", True), ("float", "0.7").
Term = Sequence[Any]
Number = bool | int | float | Fraction

LEAVES = ("var", "int", "bool", "float")
MATH_FUNCTIONS = ("sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan")
_LARGEST_EXPONENT = 4096


class Unsupported(Exception):
    """An expression has no translation."""


class Table:
    """Builds terms. Equal terms share a position."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._positions: dict[tuple[Any, ...], int] = {}

    def add(self, *term: Any) -> int:
        position = self._positions.setdefault(term, len(self.terms))
        if position == len(self.terms):
            self.terms.append(list(term))
        return position

    def constant(self, value: bool | int | float) -> int:
        if isinstance(value, float):
            return self.add("float", repr(value))  # JSON has no infinity.
        return self.add("bool" if isinstance(value, bool) else "int", value)

    def chain(self, operation: str, operands: Iterable[int]) -> int:
        """`a + b + c` as Python groups it."""
        result, *others = operands
        for other in others:
            result = self.add(operation, result, other)
        return result


def operands_of(term: Term) -> Sequence[int]:
    return () if term[0] in LEAVES else term[1:]


def cone(terms: Sequence[Term], roots: Iterable[int], known: Any = ()) -> list[int]:
    """The positions that `roots` depend on, operands first, leaving out those in `known`."""
    order: dict[int, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        position, expanded = pending.pop()
        if expanded:
            order[position] = None
        elif position not in order and position not in known:
            pending.append((position, True))
            pending += [(operand, False) for operand in reversed(operands_of(terms[position]))]
    return list(order)


def variables_in(terms: Sequence[Term], roots: Iterable[int]) -> list[int]:
    return sorted(terms[position][1] for position in cone(terms, roots) if terms[position][0] == "var")


def _bounded(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def call(base: Any, exponent: Any) -> Any:
        if exponent > _LARGEST_EXPONENT:  # The result would fill the memory.
            raise OverflowError
        if isinstance(result := function(base, exponent), complex):
            raise ValueError
        return result

    return call


def _is_dense(*sizes_then_strides: int) -> int:
    rank = len(sizes_then_strides) // 2
    dimensions = sorted(zip(sizes_then_strides[rank:], sizes_then_strides[:rank], strict=True))
    if rank == 1 and dimensions[0][1] < 2:
        return 1
    covered = 1
    for stride, size in dimensions:
        if size != 1 and stride != covered:
            return 0
        covered *= size
    return 1


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": _bounded(operator.pow),
    "lshift": _bounded(operator.lshift),
    "rshift": operator.rshift,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "invert": operator.invert,
    "neg": operator.neg,
    "not": operator.not_,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "abs": abs,
    "min": min,
    "max": max,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "isnan": math.isnan,
    "to_float": float,
    "is_integer": lambda number: float(number).is_integer(),
    "ratio": lambda a, b: Fraction(a) / Fraction(b),  # SymPy's exact division.
    "close": lambda a, b: abs(a - b) <= max(1, abs(a)) / 2**20,  # Equal but for rounding.
    "dense": _is_dense,
    "same": lambda value: value,
    **{name: getattr(math, name) for name in MATH_FUNCTIONS},
}


def evaluate(terms: Sequence[Term], order: Iterable[int], variables: Sequence[Any]) -> dict[int, Any]:
    """The values at the positions in `order` (a cone), in plain Python. None where Python would raise."""
    values: dict[int, Any] = {}
    for position in order:
        operation, *operands = terms[position]
        if operation == "var":
            value = variables[operands[0]]
        elif operation in LEAVES:
            value = float(operands[0]) if operation == "float" else operands[0]
        else:
            value = _apply(operation, [values[operand] for operand in operands])
        values[position] = value
    return values


def _apply(operation: str, operands: list[Any]) -> Any:
    first = operands[0]
    if first is None:
        return None
    if operation == "and":
        return operands[1] if first else first
    if operation == "or":
        return first if first else operands[1]
    if operation == "ite":
        return operands[1 if first else 2]
    if None in operands:
        return None
    try:
        return FUNCTIONS[operation](*operands)
    except (ArithmeticError, ValueError, TypeError):
        return None
