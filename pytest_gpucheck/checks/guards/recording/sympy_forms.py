"""Translates SymPy expressions to terms. Torch's own printers are under test, so they are not used."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pytest_gpucheck.checks.guards.terms import MATH_FUNCTIONS, Table, Unsupported

# By class name, since the classes differ between versions of torch.
_CHAINS = {"Add": "add", "Mul": "mul", "And": "and", "Or": "or", "Xor": "ne", "Max": "max", "Min": "min"}
_OPERATIONS = {
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
    "Not": "not",
    "ITE": "ite",
    "Where": "ite",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitwiseFn_bitwise_and": "bitand",
    "BitwiseFn_bitwise_or": "bitor",
    "BitwiseFn_bitwise_xor": "bitxor",
    "Abs": "abs",
    "ToFloat": "to_float",
    "floor": "floor",
    "FloorToInt": "floor",
    "ceiling": "ceil",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "RoundDecimal": "round",
    "IsNonOverlappingAndDenseIndicator": "dense",
    **{f"OpaqueUnaryFn_{name}": name for name in MATH_FUNCTIONS},
}
_CONSTANTS: dict[str, bool | float] = {
    "BooleanTrue": True,
    "BooleanFalse": False,
    "Infinity": math.inf,
    "IntInfinity": math.inf,
    "NegativeInfinity": -math.inf,
    "NegativeIntInfinity": -math.inf,
}
_LARGEST_POWER = 64


class SympyForms:
    def __init__(self, table: Table, symbol_term: Callable[[Any], int]) -> None:
        self._table = table
        self._symbol_term = symbol_term
        self._done: dict[Any, int] = {}

    def term(self, expression: Any) -> int:
        if isinstance(expression, (bool, int, float)):
            return self._table.constant(expression)
        if (position := self._done.get(expression)) is None:
            position = self._done[expression] = self._translate(expression)
        return position

    def _translate(self, expression: Any) -> int:
        table, name = self._table, type(expression).__name__
        if name in _CONSTANTS:
            return table.constant(_CONSTANTS[name])
        if expression.is_Symbol:
            return self._symbol_term(expression)
        if expression.is_Integer:
            return table.constant(int(expression))
        if expression.is_Rational:
            return table.add("ratio", table.constant(expression.p), table.constant(expression.q))
        if expression.is_Float:
            return table.constant(float(expression))
        if name == "Piecewise":
            return self._piecewise(expression)
        if name == "Pow":
            return self._power(*expression.args)
        operands = [self.term(argument) for argument in expression.args]
        if name in _CHAINS:
            return table.chain(_CHAINS[name], operands)
        if name in _OPERATIONS:
            return table.add(_OPERATIONS[name], *operands)
        if name == "Identity":
            return operands[0]
        if name == "TruncToFloat":
            return table.add("to_float", table.add("trunc", *operands))
        if name == "ModularIndexing":
            return table.add("mod", table.add("floordiv", *operands[:2]), operands[2])
        raise Unsupported(f"SymPy's {name}")

    def _piecewise(self, expression: Any) -> int:
        *branches, (otherwise, always) = (pair.args for pair in expression.args)
        if type(always).__name__ != "BooleanTrue":
            raise Unsupported("a Piecewise with no last branch")
        result = self.term(otherwise)
        for value, condition in reversed(branches):
            result = self._table.add("ite", self.term(condition), self.term(value), result)
        return result

    def _power(self, base: Any, exponent: Any) -> int:
        """SymPy writes products and exact quotients as powers."""
        if not exponent.is_Integer or not 0 < abs(exponent) <= _LARGEST_POWER:
            return self._table.add("pow", self.term(base), self.term(exponent))
        product = self._table.chain("mul", [self.term(base)] * abs(int(exponent)))
        return product if exponent > 0 else self._table.add("ratio", self._table.constant(1), product)
