"""Reads terms from Python source, such as a guard's, and writes them as Python source."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence

from pytest_gpucheck.checks.guards.terms import MATH_FUNCTIONS, Table, Term, Unsupported, cone

_BINARY: dict[str, type[ast.operator]] = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "truediv": ast.Div,
    "floordiv": ast.FloorDiv,
    "mod": ast.Mod,
    "pow": ast.Pow,
    "lshift": ast.LShift,
    "rshift": ast.RShift,
    "bitand": ast.BitAnd,
    "bitor": ast.BitOr,
    "bitxor": ast.BitXor,
}
_UNARY: dict[str, type[ast.unaryop]] = {
    "neg": ast.USub,
    "same": ast.UAdd,
    "invert": ast.Invert,
    "not": ast.Not,
}
_LOGICAL: dict[str, type[ast.boolop]] = {"and": ast.And, "or": ast.Or}
_COMPARISONS: dict[str, type[ast.cmpop]] = {
    "eq": ast.Eq,
    "ne": ast.NotEq,
    "lt": ast.Lt,
    "le": ast.LtE,
    "gt": ast.Gt,
    "ge": ast.GtE,
}
_OPERATIONS = {
    node: name for kind in (_BINARY, _UNARY, _LOGICAL, _COMPARISONS) for name, node in kind.items()
}
_FUNCTION_NAMES = {
    "to_float": "float",
    "trunc": "int",
    "dense": "IsNonOverlappingAndDenseIndicator",
    **{name: f"math.{name}" for name in (*MATH_FUNCTIONS, "floor", "ceil", "isnan")},
}
_CALLS = {
    **{text: name for name, text in _FUNCTION_NAMES.items()},
    **{f"torch._sym_{name}": name for name in MATH_FUNCTIONS},
    **{name: name for name in ("abs", "min", "max", "round")},
    "math.trunc": "trunc",
    "torch.sym_int": "trunc",
    "torch.sym_float": "to_float",
    "torch.sym_min": "min",
    "torch.sym_max": "max",
    "torch.sym_not": "not",
    "torch.sym_ite": "ite",
}
_CONSTANTS = {"inf": math.inf, "math.inf": math.inf}
_MOST_NODES_SHOWN = 60


def parse(text: str, table: Table, inputs: Mapping[str, int]) -> int:
    """`inputs` gives the term of each input by its source text, such as `L['x'].size()[0]`."""
    source = text.strip().encode()

    def text_of(node: ast.expr) -> str:
        return source[node.col_offset : node.end_col_offset].decode()

    def read(node: ast.expr) -> int:
        match node:
            case ast.Constant(bool() | int() | float() as value):
                return table.constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return table.constant(-value)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATIONS:
                return table.add(_OPERATIONS[type(operator)], read(left), read(right))
            case ast.UnaryOp(unary, operand):
                return table.add(_OPERATIONS[type(unary)], read(operand))
            case ast.BoolOp(logical, values):
                return table.chain(_OPERATIONS[type(logical)], map(read, values))
            case ast.Compare(left, tests, rights) if all(type(test) in _OPERATIONS for test in tests):
                sides = [read(side) for side in (left, *rights)]
                links = zip(tests, sides, sides[1:], strict=False)
                return table.chain("and", (table.add(_OPERATIONS[type(test)], a, b) for test, a, b in links))
            case ast.IfExp(test, then, otherwise):
                return table.add("ite", read(test), read(then), read(otherwise))
            case _ if text_of(node) in inputs:
                return inputs[text_of(node)]
            case _ if text_of(node) in _CONSTANTS:
                return table.constant(_CONSTANTS[text_of(node)])
            case ast.Call(function, [_, *_] as arguments, []) if text_of(function) in _CALLS:
                operation, operands = _CALLS[text_of(function)], map(read, arguments)
                if operation in ("min", "max"):
                    return table.chain(operation, operands)
                return table.add(operation, *operands)
        raise Unsupported(text_of(node))

    try:
        return read(ast.parse(source, mode="eval").body)
    except (SyntaxError, RecursionError):
        raise Unsupported(text[:80]) from None


def show(terms: Sequence[Term], root: int, names: Sequence[str]) -> str:
    """Parts of a long term are left out, as `...`."""
    nodes: dict[int, ast.expr] = {}
    sizes: dict[int, int] = {}
    for position in cone(terms, [root]):
        operation, *operands = terms[position]
        if operation in ("var", "int", "bool", "float"):
            text = names[operands[0]] if operation == "var" else str(operands[0])
            nodes[position], sizes[position] = ast.Name(text), 1
            continue
        share = _MOST_NODES_SHOWN // len(operands)
        fits = sum(sizes[operand] for operand in operands) <= _MOST_NODES_SHOWN
        kept = [operand for operand in operands if fits or sizes[operand] <= share]
        nodes[position] = _node(operation, [nodes[o] if o in kept else ast.Name("...") for o in operands])
        sizes[position] = 1 + sum(sizes[operand] for operand in kept)
    return ast.unparse(nodes[root])


def _node(operation: str, operands: list[ast.expr]) -> ast.expr:
    first = operands[0]
    if operation == "same":
        return first
    if operation == "pow" and isinstance(first, ast.Name) and first.id.startswith("-"):
        first = ast.Name(f"({first.id})")
    if operation in _BINARY or operation == "ratio":
        return ast.BinOp(first, _BINARY.get(operation, ast.Div)(), operands[1])
    if operation in _UNARY:
        return ast.UnaryOp(_UNARY[operation](), first)
    if operation in _LOGICAL:
        return ast.BoolOp(_LOGICAL[operation](), operands)
    if operation in _COMPARISONS:
        return ast.Compare(first, [_COMPARISONS[operation]()], operands[1:])
    if operation == "ite":
        return ast.IfExp(*operands)
    return ast.Call(ast.Name(_FUNCTION_NAMES.get(operation, operation)), operands, [])
