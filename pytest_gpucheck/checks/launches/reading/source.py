"""One file of the project, and what it defines. Each stage of reading runs only if something asks for it."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from pytest_gpucheck.api import text
from pytest_gpucheck.api.files import BadFile
from pytest_gpucheck.checks.launches.limits import Unreadable
from pytest_gpucheck.checks.launches.reading import lexer
from pytest_gpucheck.checks.launches.reading.directives import (
    Directives,
    Fact,
    Include,
    MacroLine,
    read_directives,
)
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS
from pytest_gpucheck.checks.launches.reading.outline import Signature, find_functions
from pytest_gpucheck.checks.launches.vocabulary import LAUNCH_CALLS

_MAY_LAUNCH = re.compile(r"<\s*<\s*<"), re.compile(r"Launch(?:Cooperative)?Kernel")
_CALLED = re.compile(r"\b\w+(?=\s*[(<])")
_MAY_CHECK = re.compile("LastError|_KERNEL_LAUNCH_CHECK")


@dataclass(slots=True, eq=False)
class Token:
    text: str
    start: int
    file: SourceFile

    @property
    def end(self) -> int:
        return self.start + len(self.text)


@dataclass(eq=False)
class Definition:
    """A function or macro, or all the code of a file that is in neither."""

    name: str
    file: SourceFile = field(repr=False)
    code: str = field(repr=False)
    spans: list[tuple[int, int]]
    signature: Signature | None = None
    macro: MacroLine | None = None

    @cached_property
    def tokens(self) -> list[Token]:
        found = (match for span in self.spans for match in lexer.TOKEN.finditer(self.code, *span))
        return [Token(match[0], match.start(), self.file) for match in found]

    @cached_property
    def words(self) -> frozenset[str]:
        body = " ".join(self.code[start:end] for start, end in self.spans)
        words = lexer.words_of(body)
        return words | {CHEVRONS} if CHEVRONS in body else words

    @cached_property
    def variables(self) -> set[str]:
        """Roughly, the names that it declares or assigns."""
        names = set(self.signature.parameter_names if self.signature else ())
        for before, token in pairwise(token.text for token in self.tokens):
            if token == "=":
                names.add(before)
            elif before.isidentifier() and before not in ("return", "else"):
                names.add(token)
        return names

    @cached_property
    def called(self) -> set[str]:
        """The names before a `(` or `<`."""
        return {name for span in self.spans for name in _CALLED.findall(self.code, *span)}


class SourceFile:
    """A file that cannot be read is an empty one with a `problem`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem = ""
        try:
            self.text = text.read(path)
        except BadFile as error:
            self.text, self.problem = text.Text(""), str(error)

    @cached_property
    def may_launch(self) -> bool:
        return any(pattern.search(self.text.content) for pattern in _MAY_LAUNCH)

    @cached_property
    def may_launch_or_check(self) -> bool:
        return self.may_launch or bool(_MAY_CHECK.search(self.text.content))

    @cached_property
    def directives(self) -> Directives:
        code = lexer.code_of(self.text.content)
        try:
            return read_directives(code, self.text.content)
        except Unreadable as error:
            self.problem = str(error)
            return Directives(live=code)

    @property
    def includes(self) -> list[Include]:
        return self.directives.includes

    @cached_property
    def macros(self) -> list[Definition]:
        live = self.directives.live
        return [Definition(m.name, self, live, [(m.start, m.end)], macro=m) for m in self.directives.macros]

    @cached_property
    def functions(self) -> list[Definition]:
        plain = self.directives.plain
        try:
            found = find_functions(plain)
        except Unreadable as error:
            self.problem, found = str(error), []
        return [Definition(head.name, self, plain, [(start + 1, end)], head) for head, start, end in found]

    @cached_property
    def functions_named(self) -> dict[str, list[Definition]]:
        named = defaultdict(list)
        for function in self.functions:
            named[function.name].append(function)
        return dict(named)

    @cached_property
    def file_scope(self) -> Definition:
        edges = [0, *(edge for body in self.functions for edge in body.spans[0]), len(self.directives.plain)]
        return Definition("", self, self.directives.plain, list(zip(edges[::2], edges[1::2], strict=True)))

    @cached_property
    def users(self) -> dict[str, list[Definition]]:
        """The definitions that mention each word."""
        users = defaultdict(list)
        for definition in (*self.functions, self.file_scope, *self.macros):
            for word in definition.words:
                users[word].append(definition)
        return users

    def users_between(self, word: str, start: float, end: float) -> list[Definition]:
        """Of the functions, only those that overlap the span. A macro's body is read wherever it is used."""
        users = self.users.get(word, [])
        functions = bisect.bisect(users, False, key=lambda user: not user.signature)
        first = bisect.bisect(users, start, hi=functions, key=lambda user: user.spans[0][1])
        last = bisect.bisect(users, end, hi=functions, key=lambda user: user.spans[0][0])
        return users[first:last] + [user for user in users[functions:] if user.name != word]

    @cached_property
    def launch_aliases(self) -> dict[str, str]:
        """As in `#define gpuLaunchKernel cudaLaunchKernel`."""
        macros = self.macros if self.may_launch else []
        return {m.name: api for m in macros if (api := m.code[slice(*m.spans[0])].strip()) in LAUNCH_CALLS}

    def definition_at(self, offset: int) -> Definition:
        for definitions in (self.macros, self.functions):
            index = bisect.bisect_right(definitions, offset, key=lambda definition: definition.spans[0][0])
            if index and offset <= definitions[index - 1].spans[0][1]:
                return definitions[index - 1]
        return self.file_scope

    def conditions_at(self, offset: int) -> frozenset[Fact]:
        changes = self.directives.conditions
        index = bisect.bisect_right(changes, offset, key=lambda change: change[0])
        return self.without_guard(changes[index - 1][1] if index else ())

    def without_guard(self, conditions: Iterable[Fact]) -> frozenset[Fact]:
        """Leaves out the condition of an include guard."""
        return frozenset(conditions) - self._guards

    @cached_property
    def _guards(self) -> set[Fact]:
        return {(f"defined {macro.name}", False) for macro in self.directives.macros[:1]}

    def has_launch(self) -> bool:
        live = self.directives.live if self.may_launch else ""
        return CHEVRONS in live or any(
            re.search(rf"\b{name}\s*\(", live) for name in LAUNCH_CALLS if name in live
        )
