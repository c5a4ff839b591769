"""The launches of a file as they are written, before any macro is expanded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.expansion import keep_whole_groups
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, CLOSERS, MARKERS, OPENERS, is_name
from pytest_gpucheck.checks.launches.reading.source import Definition, SourceFile, Token
from pytest_gpucheck.checks.launches.reading.syntax import LaunchSyntax, read_launch
from pytest_gpucheck.checks.launches.vocabulary import LAUNCH_CALLS

_CONTROL = ("if", "for", "while", "switch", "constexpr")
_LONGEST_STATEMENT = 2000  # In tokens, beyond the launch itself.


class Written(Tokens):
    """The tokens of one definition."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(keep_whole_groups(definition.tokens))
        self.definition = definition
        self.index_at = {token.start: index for index, token in enumerate(self.tokens)}
        self.default_streams: dict[str, dict[int, int]] = {}  # What is known of each variable.

    @cached_property
    def enclosing(self) -> list[int]:
        """For each token, the innermost bracket that is open there, or -1."""
        enclosing, opened = [], [-1]
        for index, text in enumerate(self.texts):
            if text in CLOSERS:
                opened.pop()
            enclosing.append(opened[-1])
            if text in OPENERS:
                opened.append(index)
        return enclosing

    @cached_property
    def places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for index, text in enumerate(self.texts):
            places[text].append(index)
        return dict(places)


@dataclass(eq=False)
class Site:
    code: Written
    index: int
    syntax: LaunchSyntax
    api: str  # The chevrons, or the name of the launch function.

    @property
    def token(self) -> Token:
        return self.code.tokens[self.index]

    @property
    def definition(self) -> Definition:
        return self.code.definition

    @cached_property
    def arguments(self) -> list[range]:
        return self.code.arguments(self.syntax.configuration.start, self.syntax.configuration.stop)

    @property
    def kernel(self) -> str:
        """Its name, if that is plain to see."""
        texts = self.code.texts
        if self.api == CHEVRONS:
            name = texts[self.code.before_template_arguments(self.index - 1)]
            return name if is_name(name) and "##" not in texts[self.syntax.first : self.index] else ""
        position = int(self.api.endswith(("Ex", "ExC")))
        names = [texts[at] for part in self.arguments[position : position + 1] for at in part]
        names = [name for name in names if is_name(name) and name not in ("void", "const", "HIP_KERNEL_NAME")]
        return names[0] if len(names) == 1 else ""

    def statement(self) -> tuple[Token, Token]:
        """The first and last token of the innermost statement around the launch."""
        code, texts = self.code, self.code.texts
        first, last = self.syntax.first, self.syntax.end - 1
        for _ in range(_LONGEST_STATEMENT):
            before = texts[first - 1]
            if before in ("", ";", "{", "}", ":", "else", "do", *MARKERS):
                break
            if before == ")" and texts[code.partner[first - 1] - 1] in _CONTROL:
                break
            first = code.partner[first - 1] if before in CLOSERS else first - 1
        for _ in range(_LONGEST_STATEMENT):
            if texts[last] == ";" or texts[last + 1] in ("", "{", "}", *MARKERS):
                break
            last = code.after(last + 1) - 1
        return code.tokens[first], code.tokens[last]


def find_candidates(file: SourceFile, aliases: Collection[str]) -> Iterator[tuple[int, str]]:
    """The offset and text of each `<<<`, and of each call of a launch function or of an alias of one."""
    live = file.directives.live
    names = (
        [name for name in (*LAUNCH_CALLS, *aliases) if name in live] if aliases or "Launch" in live else []
    )
    calls = rf"|\b(?:{'|'.join(map(re.escape, names))})\b(?=\s*[(<])" if names else ""
    for match in re.finditer(CHEVRONS + calls, live):
        if not live[max(0, match.start() - 80) : match.start()].rstrip().endswith("define"):
            yield match.start(), match[0]


def read_site(code: Written, offset: int, api: str) -> Site | None:
    index = code.index_at[offset]
    syntax = read_launch(code, index)
    return Site(code, index, syntax, api) if syntax else None
