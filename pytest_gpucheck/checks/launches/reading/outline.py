"""Finds the function definitions of a file without looking inside them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pytest_gpucheck.checks.launches.limits import MAX_NESTING, TOO_DEEP, Unreadable
from pytest_gpucheck.checks.launches.reading.lexer import is_name, split_tokens, words_of

SCOPE_KEYWORDS = frozenset(("namespace", "struct", "class", "union"))
_STATEMENTS = frozenset(("if", "for", "while", "switch", "catch", "constexpr"))
_NOT_NAMES = words_of(
    "__launch_bounds__ __attribute__ __declspec __align__ __cluster_dims__ __maxnreg__ _Pragma alignas "
    "decltype noexcept requires sizeof throw"
)
_BRACE = re.compile("[{}]")


@dataclass(frozen=True)
class Signature:
    name: str  # For `operator()`, that of its class.
    scopes: tuple[str, ...]  # The namespaces and classes that hold or qualify it.
    parameters: tuple[tuple[str, ...], ...]
    specifiers: frozenset[str]  # The tokens outside the parameters.
    is_member: bool = False  # It may be called on an object.
    is_private: bool = False  # Only files that have it in view can call it.

    def takes(self, count: int) -> bool:
        """Fewer may do, since default arguments stand in a declaration elsewhere."""
        return count <= len(self.parameters) or self.is_functor or any("..." in p for p in self.parameters)

    @property
    def parameter_names(self) -> list[str]:
        """The name stands last, or before a default value, an array's size or a function pointer's `)`."""
        return [next((a for a, b in pairwise(p) if b in ("=", "[", ")")), p[-1]) for p in self.parameters]

    @property
    def is_functor(self) -> bool:
        return "operator" in self.specifiers


@dataclass(frozen=True)
class _Scope:
    names: tuple[str, ...] = ()
    is_class: bool = False
    is_anonymous: bool = False


def _outermost(head: Sequence[str], angles: bool) -> list[tuple[str, Sequence[str]]] | None:
    """The tokens outside brackets; a `(` comes with what it holds. None if the brackets do not close."""
    parts: list[tuple[str, Sequence[str]]] = []
    depth = angle_depth = first = 0
    for index, text in enumerate(head):
        if text in "([{":
            first = first if depth else index
            depth += 1
        elif text in ")]}":
            depth -= 1
            if not depth and not angle_depth:
                parts.append((head[first], head[first + 1 : index]))
        elif depth:
            continue
        elif angles and text == "<" and is_name(head[index - 1]) and head[index - 1] != "operator":
            angle_depth += 1
        elif angle_depth:
            angle_depth -= text == ">"
        else:
            parts.append((text, ()))
    return None if depth or angle_depth else parts


def _parameters(texts: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    parts: list[list[str]] = [[]]
    depth = 0
    for text in texts:
        if text == "," and depth <= 0:
            parts.append([])
        else:
            depth += (text in "(<[{") - (text in ")>]}")
            parts[-1].append(text)
    return tuple(tuple(part) for part in parts if part not in ([], ["void"]))


def read_head(head: Sequence[str], scope: _Scope = _Scope()) -> Signature | _Scope | None:
    """What the `{` after these tokens opens: a function, a scope, or neither."""
    parts = _outermost(head, angles=True) or _outermost(head, angles=False) or []
    texts = [text for text, _ in parts]
    if "operator" in texts and "(" in texts[(at := texts.index("operator")) :]:
        is_call = texts[at + 1 : at + 3] == ["(", "("]
        owner = texts[at - 2] if texts[at - 1] == "::" else "".join(scope.names[-1:])
        return Signature(
            owner if is_call and owner else "operator",
            scope.names,
            (),
            frozenset(texts),
            True,
            scope.is_class,
        )
    if "=" in texts:
        at = texts.index("=")
        if texts[at + 1 : at + 2] != ["["]:
            return None
        held = next((held for text, held in parts[at:] if text == "("), ())
        return Signature(texts[at - 1], scope.names, _parameters(held), frozenset(texts), is_private=True)
    calls = []
    for index, text in enumerate(texts):
        if text == "(" and index and is_name(texts[index - 1]) and texts[index - 1] not in _NOT_NAMES:
            calls.append(index)
        elif text in (":", "->") and calls and texts[index - 1] in ("(", "const", "noexcept"):
            break
    keyword = max((index for index, text in enumerate(texts) if text in SCOPE_KEYWORDS), default=-1)
    # A macro may stand before a definition or among its specifiers, so other names go first.
    call = next((i for i in reversed(calls) if not texts[i - 1].isupper()), calls[-1] if calls else -1)
    if keyword > call or (keyword == call - 2 >= 0 and texts[call - 1].isupper()):
        rest = texts[max(keyword, call) + 1 :]
        names = tuple(filter(is_name, rest[: rest.index(":")] if ":" in rest else rest))
        is_class = texts[keyword] != "namespace"
        names = tuple(name for name in names if name != "final")
        return _Scope(scope.names + names, is_class, scope.is_anonymous or not (names or is_class))
    if texts[-2:-1] == ["extern"]:
        return scope
    if call < 0 or texts[call - 1] in _STATEMENTS:
        return None
    start = call - 1
    while start > 1 and texts[start - 1] == "::":
        start -= 2
    qualifiers = tuple(texts[start : call - 1 : 2])
    return Signature(
        "~" * (texts[call - 2] == "~") + texts[call - 1],
        scope.names + qualifiers,
        _parameters(parts[call][1]),
        frozenset(texts),
        is_member=scope.is_class or bool(qualifiers),
        is_private=scope.is_anonymous or scope.is_class or "static" in texts,
    )


def _match_braces(code: str) -> dict[int, int]:
    closing: dict[int, int] = {}
    opened: list[int] = []
    for match in _BRACE.finditer(code):
        if match[0] == "{":
            opened.append(match.start())
            if len(opened) > MAX_NESTING:
                raise Unreadable(TOO_DEEP)
        elif opened:
            closing[opened.pop()] = match.start()
        else:
            raise Unreadable("its braces do not balance")
    if opened:
        raise Unreadable("its braces do not balance")
    return closing


def find_functions(code: str) -> list[tuple[Signature, int, int]]:
    """Each with the offsets of its opening and closing brace, in order."""
    closing = _match_braces(code)

    def within(position: int, end: int, scope: _Scope) -> Iterator[tuple[Signature, int, int]]:
        head, open_parentheses = position, 0
        while (brace := code.find("{", position, end)) >= 0:
            if (semicolon := code.rfind(";", position, brace)) >= 0:
                head = position = semicolon + 1
                open_parentheses = 0
            before = code[position:brace].rstrip()
            open_parentheses += before.count("(") - before.count(")")
            position = closing[brace] + 1
            if open_parentheses > 0 or _initialises_member(before, code, position):
                continue
            opened = read_head(split_tokens(code[head:brace]), scope)
            if isinstance(opened, Signature):
                yield opened, brace, closing[brace]
            elif opened:
                yield from within(brace + 1, closing[brace], opened)
            head, open_parentheses = position, 0

    return list(within(0, len(code), _Scope()))


_INITIALISER_GOES_ON = re.compile(r"\s*[,{]")


def _initialises_member(before: str, code: str, after: int) -> bool:
    """As the first braces of `Plan(int n) : size{n} {`."""
    return not before.endswith(")") and bool(_INITIALISER_GOES_ON.match(code, after))
