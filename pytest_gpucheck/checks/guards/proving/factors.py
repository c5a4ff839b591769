"""Cancels common factors. `view(-1, n)` gives `a * n % n`, which Z3 often fails to see through."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import z3


class Product(NamedTuple):
    number: int
    factors: list[Any]

    @classmethod
    def of(cls, expr: Any) -> Product:
        number, factors, pending = 1, [], [z3.simplify(expr)]
        while pending:
            part = pending.pop()
            if z3.is_mul(part):
                pending += part.children()
            elif z3.is_int_value(part):
                number *= part.as_long()
            else:
                factors.append(part)
        return cls(number, factors)

    @property
    def expr(self) -> Any:
        return functools.reduce(operator.mul, self.factors, z3.IntVal(self.number))


def cancel(dividend: Any, divisor: Any) -> tuple[Product, Product, Product] | None:
    """What two integers have in common, and what is left of each. None if they share no variable factor."""
    above, below = Product.of(dividend), Product.of(divisor)
    shared, rest = [], []
    for factor in below.factors:
        twin = next((at for at, other in enumerate(above.factors) if other.eq(factor)), None)
        if twin is None:
            rest.append(factor)
        else:
            shared.append(above.factors.pop(twin))
    if not shared:
        return None
    unit = math.gcd(above.number, below.number)
    left = Product(above.number // unit, above.factors), Product(below.number // unit, rest)
    return Product(unit, shared), *left
