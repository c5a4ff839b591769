"""Reads what the user's code calls its streams."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from pathlib import Path

from pytest_gpucheck.api.findings import Location

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_WAITS = ("wait_stream", "wait_event")


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # It has changed since it was imported.
        return ast.Module([], [])


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _name(node: ast.AST) -> str:
    """Of a variable or an attribute, and "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return _name(node.value) and ast.unparse(node)
    return node.id if isinstance(node, ast.Name) else ""


class Variables:
    def __init__(self, root: Path) -> None:
        self._root = root

    def assigned(self, made: Location, position: int, count: int) -> str:
        """The variable that got one of the `count` streams which this line has made."""
        statement = next((one for one in self._around(made) if isinstance(one, ast.stmt)), None)
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or not (value := statement.value):
            return ""
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        choices = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
        names = [target] if any(_called(one).endswith("Stream") for one in choices) else []
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = zip(target.elts, value.elts, strict=False)
            names = [name for name, one in pairs if _called(one).endswith("Stream")]
        elif isinstance(target, ast.Tuple) and _called(getattr(value, "elt", value)).endswith("Stream"):
            names = target.elts
        return _name(names[position % len(names)]) if names and not count % len(names) else ""

    def entered(self, line: Location) -> str:
        """The variable in the `with torch.cuda.stream(...)` around this line, if it names only one stream."""
        for node in self._around(line):
            if isinstance(node, _SCOPES):
                break
            for item in node.items if isinstance(node, ast.With) else ():
                if (
                    _called(call := item.context_expr) == "stream"
                    and isinstance(call, ast.Call)
                    and call.args
                ):
                    name = _name(call.args[0])
                    return name if self._is_constant(name, line) else ""
        return ""

    def of_wait(self, line: Location) -> tuple[str, str]:
        """In `a.wait_stream(b)`, the code of both streams, and in `a.wait_event(b)` that of the first."""
        statement = next((one for one in self._around(line) if isinstance(one, ast.stmt)), None)
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not (
            isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and _called(call) in _WAITS
        ):
            return "", ""
        has_stream = _called(call) == "wait_stream" and call.args
        return ast.unparse(call.func.value), ast.unparse(call.args[0]) if has_stream else ""

    def is_visible(self, name: str, origin: Location, at: Location) -> bool:
        if origin.path != at.path:
            return False
        kinds = ast.ClassDef if name.startswith("self.") else _SCOPES
        home = next((one for one in self._around(origin) if isinstance(one, kinds)), None)
        return home is None or home in self._around(at)

    def _is_constant(self, name: str, line: Location) -> bool:
        scope = next(one for one in self._around(line) if isinstance(one, (*_SCOPES, ast.Module)))
        variable = name.partition(".")[0]
        for node in ast.walk(scope):
            if isinstance(node, ast.For | ast.While) and any(_stores(node, variable)):
                return False
        return len(list(_stores(scope, variable))) <= 1

    def _around(self, line: Location) -> list[ast.AST]:
        """Innermost first."""
        nodes: list[ast.AST] = [_parse("".join(linecache.getlines(str(self._root / line.path))))]
        while inner := next((one for one in _children(nodes[0]) if _holds(one, line.line)), None):
            nodes.insert(0, inner)
        return nodes


def _children(node: ast.AST) -> Iterator[ast.AST]:
    return (one for one in ast.iter_child_nodes(node) if isinstance(one, ast.stmt | ast.ExceptHandler))


def _holds(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0))


def _stores(scope: ast.AST, variable: str) -> Iterator[ast.Name]:
    names = (one for one in ast.walk(scope) if isinstance(one, ast.Name))
    return (one for one in names if one.id == variable and isinstance(one.ctx, ast.Store))
