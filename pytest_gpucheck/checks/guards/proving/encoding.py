"""Python's arithmetic in Z3.

Integers are exact. A float is a real passed through a rounding function that is known only by true
facts, and so is any other operation that Z3 cannot express. Z3 therefore admits every result that
Python gives, and some more: "unsat" is a proof, and a model counts only once it has been replayed.
Floats are taken not to overflow or underflow.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import z3

from pytest_gpucheck.checks.guards.proving import factors, grids
from pytest_gpucheck.checks.guards.proving.grids import EXACT_INTEGERS, Grid
from pytest_gpucheck.checks.guards.terms import FUNCTIONS, MATH_FUNCTIONS, Number, Unsupported

Type = Literal["bool", "int", "float", "exact"]  # "exact" is a rational number that is never rounded.

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITS = 64


class Value(NamedTuple):
    expr: Any
    type: Type
    defined: tuple[Any, ...] = ()  # Python raises unless these hold.
    facts: tuple[Any, ...] = ()  # What is known of the unknown functions in it.
    constant: Number | None = None
    grid: Grid | None = None


def merged(groups: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    filled = [group for group in groups if group]
    if len(filled) == 1:
        return filled[0]
    return tuple({id(item): item for group in filled for item in group}.values())


def constant(number: Number) -> Value:
    if isinstance(number, bool):
        return _truth_value(number)
    if isinstance(number, int):
        return Value(z3.IntVal(number), "int", constant=number, grid=grids.of_constant(number))
    if isinstance(number, Fraction):
        return Value(z3.RealVal(number), "exact", constant=number)
    if math.isnan(number):
        raise Unsupported("NaN")
    exact = Fraction(number) if math.isfinite(number) else 2**1024 * (1 if number > 0 else -1)
    return Value(z3.RealVal(exact), "float", constant=number, grid=grids.of_constant(number))


@functools.cache
def _truth_value(value: bool) -> Value:
    return Value(z3.BoolVal(value), "bool", constant=value)


def variable(name: str, kind: Literal["int", "float"], reach: int | None = None) -> Value:
    """`reach` bounds an integer on both sides of zero. The caller must assert that it does."""
    if kind == "int":
        return Value(z3.Int(name), "int", grid=None if reach is None else Grid(Fraction(reach), 1))
    real = z3.Real(name)
    return Value(real, "float", facts=(_unknown("rounded", [real], z3.RealSort()) == real,))


def truth(value: Value) -> Any:
    return value.expr if value.type == "bool" else value.expr != 0


def apply(operation: str, operands: Sequence[Value]) -> Value:
    if operation in ("and", "or", "ite"):
        return _choice(operation, operands)
    defined = merged([operand.defined for operand in operands])
    if all(operand.constant is not None for operand in operands):
        try:
            result = constant(FUNCTIONS[operation](*(operand.constant for operand in operands)))
            return result._replace(defined=defined) if defined else result
        except (ArithmeticError, ValueError, TypeError):
            pass  # Encoded below, with the condition that fails.
    grid = grids.of_result(operation, [operand.grid for operand in operands], operands[-1].constant)
    if any(operand.type == "float" for operand in operands) and not all(map(_is_a_float, operands)):
        grid = None  # An operand is rounded first.
    step = _Operation(is_exact=bool(grid and grid.fits_a_float))
    expr, kind = step.encode(operation, list(operands))
    facts = merged([*(operand.facts for operand in operands), tuple(step.facts)])
    grid = grids.after_rounding(grid) if kind == "float" else grid
    return Value(expr, kind, merged([defined, tuple(step.defined)]), facts, None, grid)


def _is_a_float(value: Value) -> bool:
    return value.type == "float" or bool(value.grid and value.grid.fits_a_float)


def _choice(operation: str, operands: Sequence[Value]) -> Value:
    """Python evaluates only the operand that it chooses."""
    test, then, otherwise = {
        "and": (operands[0], operands[1], operands[0]),
        "or": (operands[0], operands[0], operands[1]),
        "ite": (operands[0], operands[1], operands[-1]),
    }[operation]
    if test.constant is not None and not test.defined:
        return then if test.constant else otherwise
    condition, defined = truth(test), test.defined
    if then.defined or otherwise.defined:
        defined += (z3.If(condition, z3.And(*then.defined), z3.And(*otherwise.defined)),)
    facts = merged([operand.facts for operand in operands])
    if operation != "ite" and then.type == otherwise.type == "bool":
        connective = z3.And if operation == "and" else z3.Or
        return Value(connective(operands[0].expr, operands[1].expr), "bool", defined, facts)
    if then.type != otherwise.type:
        then, otherwise = _as_number(then), _as_number(otherwise)
    return Value(z3.If(condition, then.expr, otherwise.expr), _widest([then, otherwise]), defined, facts)


def _as_number(value: Value) -> Value:
    if value.type != "bool":
        return value
    if value.constant is not None:
        return constant(int(value.constant))
    return value._replace(expr=z3.If(value.expr, 1, 0), type="int")


def _widest(values: Sequence[Value]) -> Type:
    order: tuple[Type, ...] = ("float", "exact", "int", "bool")
    return next(kind for kind in order if any(value.type == kind for value in values))


def _real(expr: Any) -> Any:
    return z3.ToReal(expr) if expr.is_int() else expr


def _unknown(name: str, arguments: Sequence[Any], sort: Any) -> Any:
    sorts = [argument.sort() for argument in arguments]
    return z3.Function(f"{name}_{''.join(str(s)[0] for s in sorts)}", *sorts, sort)(*arguments)


def _floor_division(a: Any, b: Value) -> Any:
    """Z3 rounds towards minus infinity only for a positive divisor."""
    if b.constant is not None:
        return a / b.expr if b.constant >= 0 else -a / int(-b.constant)
    return z3.If(b.expr > 0, a / b.expr, -a / -b.expr)


def _modulo(a: Any, b: Value) -> Any:
    if b.constant is not None:
        return a % b.expr if b.constant >= 0 else -(-a % int(-b.constant))
    return z3.If(b.expr > 0, a % b.expr, -(-a % -b.expr))


def _half_to_even(real: Any) -> Any:
    nearest = z3.ToInt(real + z3.Q(1, 2))
    return z3.If(z3.And(nearest == real + z3.Q(1, 2), nearest % 2 == 1), nearest - 1, nearest)


class _Operation:
    """Encodes one operation, and collects its conditions and facts."""

    def __init__(self, is_exact: bool) -> None:
        self._is_exact = is_exact  # Whether a float holds the result.
        self.defined: list[Any] = []
        self.facts: list[Any] = []

    def encode(self, operation: str, operands: list[Value]) -> tuple[Any, Type]:
        if operation == "same":
            return operands[0].expr, operands[0].type
        if operation == "not":
            return z3.Not(truth(operands[0])), "bool"
        if operation in ("eq", "ne") and _widest(operands) == "bool":
            return FUNCTIONS[operation](operands[0].expr, operands[1].expr), "bool"
        operands = [_as_number(operand) for operand in operands]
        a, b, kind = operands[0], operands[-1], _widest(operands)
        if operation in ("truediv", "floordiv", "mod", "ratio") and not b.constant:
            self.defined.append(b.expr != 0)
        match operation:
            case _ if operation in _COMPARISONS:  # Python compares an int with a float exactly.
                return FUNCTIONS[operation](a.expr, b.expr), "bool"
            case "close":
                scale = z3.If(z3.Abs(a.expr) > 1, z3.Abs(a.expr), 1)
                return z3.Abs(a.expr - b.expr) * 2**20 <= scale, "bool"
            case "isnan":
                return z3.BoolVal(False), "bool"
            case "is_integer":
                return z3.IsInt(_real(a.expr)), "bool"
            case "neg":
                return -a.expr, kind
            case "abs":
                return z3.Abs(a.expr), kind
            case "min" | "max":
                keeps_first = a.expr <= b.expr if operation == "min" else a.expr >= b.expr
                return z3.If(keeps_first, a.expr, b.expr), kind
            case "to_float":
                return self._float(a), "float"
            case "ratio":
                return _real(a.expr) / _real(b.expr), "exact"
            case "floor" | "ceil" | "trunc" | "round" if len(operands) == 1:
                return self._whole(operation, a), "int"
            case "round":
                return self._round_to_digits(a, b), a.type
            case "dense":
                dense = _unknown("dense", [operand.expr for operand in operands], z3.BoolSort())
                return z3.If(dense, 1, 0), "int"
            case _ if operation in MATH_FUNCTIONS:
                return self._math(operation, self._float(a)), "float"
            case "truediv" if kind == "int":
                return self._true_division(a, b), "float"
            case "pow" if kind == "int" and (b.constant or 0) < 0:
                return self._float_operation(operation, a, b), "float"
            case _ if kind == "int":
                return self._integer_operation(operation, a, b), "int"
            case _ if kind == "exact":
                return self._exact_operation(operation, _real(a.expr), _real(b.expr))
        return self._float_operation(operation, a, b), "float"

    def _integer_operation(self, operation: str, a: Value, b: Value) -> Any:
        match operation:
            case "add" | "sub" | "mul":
                return FUNCTIONS[operation](a.expr, b.expr)
            case "floordiv" | "mod" if b.constant is None and (parts := factors.cancel(a.expr, b.expr)):
                shared, above, below = parts
                divisor = Value(below.expr, "int") if below.factors else constant(below.number)
                if operation == "floordiv":
                    return _floor_division(above.expr, divisor)
                return shared.expr * _modulo(above.expr, divisor)
            case "floordiv":
                return _floor_division(a.expr, b)
            case "mod":
                return _modulo(a.expr, b)
            case "invert":
                return -a.expr - 1
            case "pow":
                return self._power(a, b)
            case "lshift":
                return a.expr * self._power(constant(2), b)
            case "rshift":
                return a.expr / self._power(constant(2), b)
            case "bitand" | "bitor" | "bitxor":
                both = self._bitwise_and(a, b)
                if operation == "bitand":
                    return both
                return a.expr + b.expr - (both if operation == "bitor" else 2 * both)
        raise Unsupported(f"{operation} of integers")

    def _power(self, base: Value, exponent: Value) -> Any:
        def times(count: int) -> Any:
            if base.constant is not None:
                return z3.IntVal(base.constant**count)
            return functools.reduce(operator.mul, [base.expr] * count) if count else z3.IntVal(1)

        known = _BITS if base.constant is not None else 8
        if exponent.constant in range(known + 1):
            return times(int(exponent.constant or 0))
        self.defined.append(exponent.expr >= 0)
        power = _unknown("power", [base.expr, exponent.expr], z3.IntSort())
        self.facts += [
            z3.Implies(exponent.expr == count, power == times(count)) for count in range(known + 1)
        ]
        self.facts.append(z3.Implies(z3.And(base.expr > 0, exponent.expr > known), power >= times(known + 1)))
        return power

    def _bitwise_and(self, a: Value, b: Value) -> Any:
        if a.constant is not None:
            a, b = b, a
        if b.constant is not None:
            mask = int(b.constant)
            kept = _masked(a.expr, ~mask if mask < 0 else mask)
            return a.expr - kept if mask < 0 else kept
        low, high = z3.If(a.expr < b.expr, a.expr, b.expr), z3.If(a.expr < b.expr, b.expr, a.expr)
        both = _unknown("bitand", [low, high], z3.IntSort())
        self.facts += [
            z3.Implies(low >= 0, z3.And(both >= 0, both <= low)),
            z3.Implies(z3.And(low < 0, high >= 0), z3.And(both >= 0, both <= high)),
            z3.Implies(high < 0, z3.And(both > low + high, both <= low)),
            z3.Implies(z3.Or(low == high, low == 0), both == low),
            z3.Implies(low == -1, both == high),
            (both % 2 == 1) == z3.And(low % 2 == 1, high % 2 == 1),
        ]
        return both

    def _exact_operation(self, operation: str, a: Any, b: Any) -> tuple[Any, Type]:
        match operation:
            case "add" | "sub" | "mul" | "truediv":
                return FUNCTIONS[operation](a, b), "exact"
            case "floordiv":
                return z3.ToInt(a / b), "int"
            case "mod":
                return a - b * z3.ToReal(z3.ToInt(a / b)), "exact"
        raise Unsupported(f"{operation} of fractions")

    def _float_operation(self, operation: str, left: Value, right: Value) -> Any:
        a, b = self._float(left), self._float(right)
        match operation:
            case "add" | "sub" | "mul" | "truediv" if self._is_exact:
                return FUNCTIONS[operation](a, b)
            case "truediv" if whole := _scaled_to_integers(left, right):
                return self._true_division(*whole)
            case "floordiv" if whole := _scaled_to_integers(left, right):
                return z3.ToReal(_floor_division(whole[0].expr, whole[1]))
            case "add" | "sub" | "mul" | "truediv":
                return self._rounded(FUNCTIONS[operation](a, b))
            case "floordiv":  # Python floors the exact quotient, not the rounded one.
                floor = z3.ToReal(z3.ToInt(a / b))
                return z3.If(z3.Abs(a / b) < 2**50, floor, self._nearly("floordiv", [a, b], a / b, 48))
            case "mod":
                rest = a - b * z3.ToReal(z3.ToInt(a / b))
                return rest if self._is_exact else self._rounded(rest)
            case "pow":
                power = _unknown("pow", [a, b], z3.RealSort())
                self.defined.append(z3.Or(a > 0, z3.And(z3.IsInt(b), a < 0), z3.And(a == 0, b >= 0)))
                self.facts += [
                    z3.Implies(a > 0, power > 0),
                    z3.Implies(z3.And(a >= 1, b >= 0), power >= 1),
                    z3.Implies(z3.And(a >= 1, b <= 0), power <= 1),
                    z3.Implies(b == 1, power == a),
                ]
                return power
        raise Unsupported(f"{operation} of floats")

    def _float(self, value: Value) -> Any:
        if value.type == "float":
            return value.expr
        if value.constant is not None:
            return constant(float(value.constant)).expr
        if value.type == "exact":
            return self._rounded(value.expr)
        real = z3.ToReal(value.expr)
        if _is_a_float(value):
            return real
        return z3.If(z3.Abs(value.expr) <= EXACT_INTEGERS, real, self._nearly("rounded", [real], real, 53))

    def _nearly(self, name: str, arguments: list[Any], exact: Any, bits: int) -> Any:
        result = _unknown(name, arguments, z3.RealSort())
        self.facts.append(z3.Abs(result - exact) * 2**bits <= z3.Abs(exact))
        return result

    def _rounded(self, exact: Any) -> Any:
        result = self._nearly("rounded", [exact], exact, 53)
        # Rounding never passes a number that a float can hold, and it holds multiples of 1/1024.
        below = z3.ToReal(z3.ToInt(1024 * exact))
        between = z3.And(below <= 1024 * result, 1024 * result <= below + 1)
        kept = z3.Implies(below == 1024 * exact, result == exact)
        self.facts.append(z3.Implies(z3.Abs(exact) < 2**42, z3.And(between, kept)))
        return result

    def _true_division(self, a: Value, b: Value) -> Any:
        exact = z3.ToReal(a.expr) / z3.ToReal(b.expr)
        if self._is_exact:
            return exact
        result = self._rounded(exact)
        # A quotient that is not whole is at least 1/b from a whole number: more than rounding moves it.
        floor, divides = _floor_division(a.expr, b), _modulo(a.expr, b) == 0
        between = z3.And(z3.ToInt(result) == floor, (result == floor) == divides)
        self.facts.append(z3.Implies(z3.And(z3.Abs(a.expr) < EXACT_INTEGERS, b.expr != 0), between))
        return result

    def _whole(self, operation: str, value: Value) -> Any:
        if value.type == "int":
            return value.expr
        if operation == "round":
            return _half_to_even(value.expr)
        down = z3.ToInt(value.expr)
        up = z3.If(down == value.expr, down, down + 1)
        return {"floor": down, "ceil": up, "trunc": z3.If(value.expr >= 0, down, up)}[operation]

    def _round_to_digits(self, number: Value, digits: Value) -> Any:
        if digits.type != "int" or digits.constant is None or abs(int(digits.constant)) > _BITS:
            return _unknown("round", [number.expr, digits.expr], number.expr.sort())
        if number.type == "int":
            unit = 10 ** max(-int(digits.constant), 0)
            return _half_to_even(z3.ToReal(number.expr) / unit) * unit
        scale = z3.RealVal(Fraction(10) ** int(digits.constant))
        decimal = z3.ToReal(_half_to_even(number.expr * scale)) / scale
        return self._rounded(decimal) if number.type == "float" else decimal

    def _math(self, name: str, x: Any) -> Any:
        result = _unknown(name, [x], z3.RealSort())
        if name == "sqrt":
            self.defined.append(x >= 0)
            nearly_root = z3.Abs(result * result - x) * 2**51 <= x
            self.facts.append(z3.Implies(x >= 0, z3.And(result >= 0, nearly_root)))
            self.facts.append(z3.Implies(x >= 1, z3.And(result >= 1, result <= x)))
        elif name == "log2":
            self.defined.append(x > 0)
            for count in range(_BITS):
                self.facts.append(z3.Implies(x >= 2**count, result >= count))
                self.facts.append(z3.Implies(x <= 2**count, result <= count))
        elif name in ("asin", "acos"):
            self.defined.append(z3.Abs(x) <= 1)
        elif name in ("sin", "cos", "tanh"):
            self.facts.append(z3.Abs(result) <= 1)
        return result


def _scaled_to_integers(a: Value, b: Value) -> tuple[Value, Value] | None:
    """Two integers with the same quotient, if they are small enough for it to be found exactly."""
    if not (a.grid and b.grid and a.grid.fineness and b.grid.fineness):
        return None
    scale = max(a.grid.fineness, b.grid.fineness)
    if max(a.grid.reach, b.grid.reach) * scale >= 2**50:
        return None

    def scaled(value: Value) -> Value:
        if value.constant is not None:
            return constant(int(value.constant * scale))
        return Value(z3.simplify(z3.ToInt(_real(value.expr) * scale)), "int")

    return scaled(a), scaled(b)


def _masked(number: Any, mask: int) -> Any:
    """`number & mask` for a mask that is not negative, a run of set bits at a time."""
    total, low = z3.IntVal(0), 0
    while mask >> low:
        width = 0
        while mask >> (low + width) & 1:
            width += 1
        if width:
            total = total + (number / 2**low if low else number) % 2**width * 2**low
        low += width + 1
    return total
