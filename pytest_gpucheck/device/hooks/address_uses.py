"""Reads a program's source to tell whether an address is handed on, or only compared, counted or printed."""

from __future__ import annotations

import ast
import enum
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType


class Fate(enum.IntEnum):
    INSPECTED = 0
    RETURNED = 1
    HANDED_ON = 2


_ONLY_LOOK = (
    *("print", "len", "hex", "str", "repr", "format", "hash", "isinstance", "all", "any", "bool"),
    *("count", "index", "get", "discard", "remove", "debug", "info", "warning", "error"),
    "_construct_storage_from_data_pointer",  # The tap knows the memory of that storage.
)
_PASS_THROUGH = (
    *("set", "frozenset", "list", "tuple", "sorted", "reversed", "zip", "enumerate"),
    *("int", "min", "max", "abs"),
)
_STORE = ("append", "add", "extend", "insert", "update", "setdefault")
_INSPECTIONS = (ast.Compare, ast.Assert, ast.If, ast.While, ast.Expr, ast.FormattedValue)
_CONTAINERS = (
    *(ast.Tuple, ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.Starred, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.IfExp, ast.keyword),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


def is_handed_on(frame: FrameType | None, method: str) -> bool:
    """For the result of the method that this frame is calling. Where the source does not tell, it is."""
    while frame:
        fate = _fate_at(frame.f_code.co_filename, frame.f_lineno, method)
        if fate != Fate.RETURNED:
            return fate == Fate.HANDED_ON
        method, frame = frame.f_code.co_name, frame.f_back
    return True


@functools.lru_cache(maxsize=4096)
def _fate_at(filename: str, line: int, method: str) -> Fate:
    source = _parse(filename)
    calls = [call for call in source.calls[method] if call.lineno <= line <= (call.end_lineno or 0)]
    return max((source.fate(call, set()) for call in calls), default=Fate.HANDED_ON)


def _name_of(function: ast.expr) -> str:
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self.calls: defaultdict[str, list[ast.Call]] = defaultdict(list)
        self._parents: dict[ast.AST, ast.AST] = {}
        for node in ast.walk(tree):
            self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Call):
                self.calls[_name_of(node.func)].append(node)

    def fate(self, value: ast.AST, followed: set[str]) -> Fate:
        """`followed` holds the variables whose uses are already counted."""
        user = self._parents[value]
        is_remainder = isinstance(user, ast.BinOp) and isinstance(user.op, (ast.Mod, ast.BitAnd))
        if isinstance(user, _INSPECTIONS) or is_remainder:
            return Fate.INSPECTED
        if isinstance(user, _CONTAINERS):
            return self.fate(user, followed)
        if isinstance(user, ast.Subscript):
            is_item = value is user.value and isinstance(user.ctx, ast.Load)
            return self.fate(user, followed) if is_item else Fate.INSPECTED
        if isinstance(user, ast.Attribute):  # A method of the list that holds it.
            is_inspection = user.attr in _STORE or user.attr in _ONLY_LOOK
            return Fate.INSPECTED if is_inspection else self.fate(self._parents[user], followed)
        if isinstance(user, ast.Call):
            return self._fate_as_argument(user, followed)
        if isinstance(user, ast.Assign):
            return self._fate_in(user.targets, followed)
        if isinstance(user, (ast.AnnAssign, ast.AugAssign, ast.For, ast.comprehension)):
            return self._fate_in([user.target], followed)
        if isinstance(user, ast.NamedExpr):
            return max(self._fate_in([user.target], followed), self.fate(user, followed))
        return Fate.RETURNED if isinstance(user, ast.Return) else Fate.HANDED_ON

    def _fate_as_argument(self, call: ast.Call, followed: set[str]) -> Fate:
        name = _name_of(call.func)
        if name in _ONLY_LOOK or name.startswith("assert"):
            return Fate.INSPECTED
        if isinstance(call.func, ast.Attribute):
            return self._fate_in([call.func.value], followed) if name in _STORE else Fate.HANDED_ON
        return self.fate(call, followed) if name in _PASS_THROUGH else Fate.HANDED_ON

    def _fate_in(self, targets: Iterable[ast.AST], followed: set[str]) -> Fate:
        fates = [Fate.INSPECTED]
        for target in targets:
            if isinstance(target, (ast.Tuple, ast.List)):
                fates.append(self._fate_in(target.elts, followed))
            elif isinstance(target, (ast.Subscript, ast.Starred)):
                fates.append(self._fate_in([target.value], followed))
            elif not isinstance(target, ast.Name):
                return Fate.HANDED_ON
            elif target.id not in followed:
                followed.add(target.id)
                fates += [self.fate(use, followed) for use in self._uses(target)]
        return max(fates)

    def _uses(self, variable: ast.Name) -> list[ast.Name]:
        scope: ast.AST = variable
        while not isinstance(scope, _SCOPES):
            scope = self._parents[scope]
        names = (node for node in ast.walk(scope) if isinstance(node, ast.Name))
        return [name for name in names if name.id == variable.id and isinstance(name.ctx, ast.Load)]


@functools.lru_cache(maxsize=8)
def _parse(filename: str) -> _Source:
    try:
        return _Source(ast.parse("".join(linecache.getlines(filename))))
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return _Source(ast.parse(""))
