"""A file's preprocessor lines: includes, macros and conditionals. No condition is evaluated but 0 and 1."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from pytest_gpucheck.checks.launches.limits import MAX_NESTING, TOO_DEEP, Unreadable
from pytest_gpucheck.checks.launches.reading.lexer import ELSE, ENDIF, IF

Fact = tuple[str, bool]  # A condition, and whether it holds.

_DIRECTIVE = re.compile(r"#[ \t]*(\w*)([^\n]*)")
_MACRO_HEAD = re.compile(r"\s*([\w$]+)(?:\(([^()]*)\))?")
_INCLUDED = re.compile(r'[<"]([^<>"\n]+)[>"]')
_LITERAL = re.compile(r"\(?(?:(0|false)\)?(?:&&[^|]*)?|(1|true)\)?(?:\|\|.*)?)")
_DEFINED = re.compile(r"(!?)defined\(?(\w+)\)?")


@dataclass(frozen=True)
class Include:
    name: str
    end: int
    conditions: frozenset[Fact]


@dataclass
class MacroLine:
    name: str
    parameters: list[str] | None
    start: int  # Of the body.
    end: int
    conditions: frozenset[Fact]
    undefined_at: float = float("inf")


@dataclass
class Directives:
    live: str = ""  # The code less its dead arms.
    plain: str = ""  # Less its directives too, with markers for conditionals, and with balanced braces.
    includes: list[Include] = field(default_factory=list)
    macros: list[MacroLine] = field(default_factory=list)
    facts: dict[int, tuple[Fact, ...]] = field(default_factory=dict)  # What holds in the arm at a marker.
    conditions: list[tuple[int, frozenset[Fact]]] = field(default_factory=list)  # What holds from an offset.


@dataclass
class _Group:
    outer_live: bool
    outer_conditions: frozenset[Fact]
    refuted: tuple[Fact, ...] = ()  # The conditions of the earlier arms.
    settled: bool = False  # An earlier arm is always taken.
    arms: list[int] = field(default_factory=list)  # The piece of output at which each live arm starts.
    open_braces: list[int] = field(default_factory=list)  # How many each live arm leaves.


def _fact(keyword: str, rest: str) -> Fact:
    condition = "".join(rest.split())
    if keyword.endswith("def"):
        return f"defined {condition}", not keyword.endswith("ndef")
    if match := _DEFINED.fullmatch(condition):
        return f"defined {match[2]}", not match[1]
    return condition, True


class _Reader:
    def __init__(self, code: str, content: str) -> None:
        self.code, self.content = code, content
        self.result = Directives()
        self.live_pieces: list[str] = []
        self.plain_pieces: list[str] = []
        self.groups: list[_Group] = []
        self.is_live = True
        self.conditions: frozenset[Fact] = frozenset()
        self.tests: Counter[str] = Counter()
        self.defined: dict[str, list[MacroLine]] = {}

    def read(self) -> Directives:
        done = 0
        for match in _DIRECTIVE.finditer(self.code):
            start = match.start()
            if self.code[self.code.rfind("\n", 0, start) + 1 : start].strip():
                continue
            self._copy(self.code[done:start])
            self._directive(match)
            done = match.end()
        self._copy(self.code[done:])
        if self.groups:
            raise Unreadable("an #if has no #endif")
        # A condition that only one group tests says nothing about any other.
        for offset, facts in self.result.facts.items():
            self.result.facts[offset] = tuple(fact for fact in facts if self.tests[fact[0]] > 1)
        self.result.live, self.result.plain = "".join(self.live_pieces), "".join(self.plain_pieces)
        return self.result

    def _copy(self, code: str) -> None:
        piece = code if self.is_live else " " * len(code)
        self.live_pieces.append(piece)
        self.plain_pieces.append(piece)
        self._count_braces(piece.count("{") - piece.count("}"))

    def _count_braces(self, count: int) -> None:
        if self.is_live and self.groups:
            self.groups[-1].open_braces[-1] += count

    def _directive(self, match: re.Match[str]) -> None:
        keyword, marker = match[1], ""
        self.live_pieces.append(match[0] if self.is_live and keyword == "define" else " " * len(match[0]))
        if keyword in ("if", "ifdef", "ifndef"):
            self.groups.append(_Group(self.is_live, self.conditions))
            if len(self.groups) > MAX_NESTING:
                raise Unreadable(TOO_DEEP)
            marker = self._begin_arm(match)
        elif keyword in ("elif", "elifdef", "elifndef", "else", "endif"):
            if not self.groups:
                raise Unreadable(f"an #{keyword} has no #if")
            marker = self._end_group(match) if keyword == "endif" else self._begin_arm(match)
        elif self.is_live and keyword in ("define", "undef"):
            self._macro(match)
        elif (
            self.is_live and keyword == "include" and (name := _INCLUDED.search(self.content, *match.span(2)))
        ):
            self.result.includes.append(Include(name[1].replace("\\", "/"), match.end(), self.conditions))
        self.plain_pieces.append(marker.ljust(len(match[0])))

    def _begin_arm(self, match: re.Match[str]) -> str:
        group = self.groups[-1]
        condition, holds = ("1", True) if match[1] == "else" else _fact(match[1], match[2])
        literal = _LITERAL.fullmatch(condition)
        self.is_live = group.outer_live and not group.settled and not (literal and literal[1])
        if not self.is_live:
            return ""
        facts = group.refuted
        if literal:
            group.settled = True
        else:
            self.tests[condition] += 1
            facts = (*facts, (condition, holds))
            group.refuted = (*group.refuted[-MAX_NESTING:], (condition, not holds))
        self.result.facts[match.start()] = facts
        self._assume(match, group.outer_conditions.union(facts))
        group.arms.append(len(self.plain_pieces))
        group.open_braces.append(0)
        return IF if len(group.arms) == 1 else ELSE

    def _end_group(self, match: re.Match[str]) -> str:
        group = self.groups.pop()
        self.is_live = group.outer_live
        self._assume(match, group.outer_conditions)
        if not group.arms:
            return ""
        self._count_braces(group.open_braces[0])
        if len(group.arms) == 1 and group.settled:
            self._blank(group.arms[0], group.arms[0] + 1)
            return ""
        if len(group.arms) > 1 and any(group.open_braces):
            self._blank(group.arms[1], len(self.plain_pieces))
        if not group.settled:  # The way through none of the arms.
            self.result.facts[match.start()] = group.refuted
        return ENDIF

    def _assume(self, match: re.Match[str], conditions: frozenset[Fact]) -> None:
        self.conditions = conditions
        self.result.conditions.append((match.start(), conditions))

    def _blank(self, first: int, last: int) -> None:
        self.plain_pieces[first:last] = [" " * len(piece) for piece in self.plain_pieces[first:last]]

    def _macro(self, match: re.Match[str]) -> None:
        if not (head := _MACRO_HEAD.match(self.code, *match.span(2))):
            return
        current = self.defined.setdefault(head[1], [])
        for earlier in current:
            if self.conditions <= earlier.conditions:
                earlier.undefined_at = match.start()
        current[:] = [earlier for earlier in current[-MAX_NESTING:] if earlier.undefined_at > match.start()]
        if match[1] == "define":
            parameters = None if head[2] is None else "".join(head[2].split()).split(",")
            current.append(MacroLine(head[1], parameters, head.end(), match.end(), self.conditions))
            self.result.macros.append(current[-1])


def read_directives(code: str, content: str) -> Directives:
    """`code` is `content` with its comments and literals blanked."""
    return _Reader(code, content).read()
