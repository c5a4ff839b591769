"""The comment `gpucheck: ignore[RULE, ...] reason`, in any language. Imports neither pytest nor torch."""

from __future__ import annotations

import contextlib
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_gpucheck.api import cpp
from pytest_gpucheck.api.findings import Finding
from pytest_gpucheck.api.text import Text
from pytest_gpucheck.settings.settings import names

# An unclosed bracket is no match: it must not pass for the form that silences every rule.
_COMMENT = re.compile(r"\bgpucheck\s*:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w-]|\s*\[))(.*)", re.IGNORECASE)
_ENDS_STATEMENT = re.compile(r"^$|^#|(?:[;{}):]|\belse|\bdo)$")
_LONGEST_STATEMENT = 50  # In lines.


@dataclass(frozen=True)
class IgnoreComment:
    path: str  # As in `Location`.
    line: int
    rules: tuple[str, ...]  # Empty for every rule.
    reason: str

    def __str__(self) -> str:
        return f"the comment at {self.path}:{self.line}"

    def covers(self, rule: str, check: str) -> bool:
        return not self.rules or not {rule, check, "all"}.isdisjoint(self.rules)

    def silence(self, finding: Finding) -> Finding:
        """The finding, marked so that the comment counts as used."""
        return replace(finding, silenced=str(self), silenced_reason=self.reason)


def parse(comment: str, path: str, line: int) -> IgnoreComment | None:
    """`comment` is the text of one comment, with or without its delimiters."""
    if not (match := _COMMENT.search(comment)):
        return None
    reason = match[2].partition("*/")[0].strip(" \t\r\\#:-")
    return IgnoreComment(path, line, tuple(names(match[1] or "")), reason)


def in_python(lines: list[str], path: str) -> Iterator[tuple[range, IgnoreComment]]:
    """Each with the lines that it covers: its statement's, or the next statement's if it stands alone."""
    if not any("gpucheck" in line.lower() and "#" in line for line in lines):
        return
    waiting: list[IgnoreComment] = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        start = 0  # Of the statement; 0 between statements.
        for token in tokenize.generate_tokens(iter([*lines, ""]).__next__):
            if token.type == tokenize.COMMENT:
                waiting += filter(None, [parse(token.string, path, token.start[0])])
            elif token.type in (tokenize.NEWLINE, tokenize.ENDMARKER):
                yield from ((range(start or token.end[0], token.end[0] + 1), one) for one in waiting)
                start, waiting = 0, []
            elif token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
                start = start or token.start[0]


def in_cpp(text: Text, path: str) -> Iterator[tuple[range, IgnoreComment]]:
    """As `in_python`. A comment that stands alone covers the statement on the very next line."""
    if "gpucheck" not in text.content.lower():
        return
    code, spans = cpp.blank_non_code(text.content)
    lines = [
        "",
        *(code[slice(*line.span())].strip() for line in re.finditer("(?m)^.*", text.content)),
        "",
        "",
    ]
    goes_on = [not _ENDS_STATEMENT.search(line) for line in lines]
    for start, end in spans:
        first, last = text.line_number(start), text.line_number(end - 1)
        for number, line in enumerate(text.content[start:end].split("\n"), first):
            if comment := parse(line, path, number):
                low, high = number, last + (not (lines[first] or lines[last]))
                while goes_on[low - 1] and number - low < _LONGEST_STATEMENT:
                    low -= 1
                while goes_on[high] and high - last < _LONGEST_STATEMENT:
                    high += 1
                yield range(low, high + 1), comment
