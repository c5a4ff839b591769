"""Edits that add a statement or an include in the file's own layout."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pytest_gpucheck.checks.launches.reading.source import SourceFile, Token

_NOTHING_MORE = re.compile(
    r"(?:\s*/\*(?:(?!\*/).)*\*/)*\s*(?:(?P<comment>//.*(?<![\\\s]))|(?P<splice>\\))?\s*"
)
_PADDING = re.compile(r"( {3,})\\\r?\n")
_INDENT = re.compile(r"[ \t]*")


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    text: str


def insertion(offset: int, text: str) -> Edit:
    return Edit(offset, offset, text)


def apply_edits(content: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end)):
        pieces += [content[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, content[done:]])


class Layout:
    def __init__(self, file: SourceFile, in_macro: bool = False) -> None:
        self.text = file.text
        self.content = file.text.content
        self.in_macro = in_macro

    def newline(self, offset: int) -> str:
        """That of the line at `offset`, or of the one before if this is the last."""
        start, end = self.text.line_span(offset)
        if end == len(self.content):
            end = self.text.line_span(max(0, start - 1))[1]
        return "\r\n" if self.content.startswith("\r", end) else self.text.original[end : end + 1] or "\n"

    def indent(self, offset: int) -> str:
        match = _INDENT.match(self.content, self.text.line_span(offset)[0])
        return match[0] if match else ""

    def starts_line(self, token: Token) -> bool:
        return self.text.line_span(token.start)[0] + len(self.indent(token.start)) == token.start

    def ends_line(self, token: Token) -> bool:
        """Whether new lines can follow it: in a macro, none can follow a `//` comment."""
        rest = _NOTHING_MORE.fullmatch(self.content, token.end, self.text.line_span(token.start)[1])
        return bool(rest and not (rest["comment"] if self.in_macro else rest["splice"]))

    def lines_after(self, offset: int, lines: list[str]) -> Edit:
        start, end = self.text.line_span(offset)
        newline, line = self.newline(offset), self.content[start:end].rstrip()
        if not self.in_macro:
            return insertion(end, "".join(newline + text for text in lines))
        if line.endswith("\\"):
            return insertion(end, "".join(newline + text + _splice(text, line) for text in lines))
        above = self.content[slice(*self.text.line_span(max(0, start - 1)))].rstrip()
        earlier = [self.content[start:end], *lines]
        return insertion(
            end, "".join(_splice(a, above) + newline + b for a, b in zip(earlier, lines, strict=False))
        )

    def text_at(self, offset: int, text: str, replaced: int = 0) -> Edit:
        """Keeps a macro's backslash in its column, if only blanks lie between."""
        padding = _PADDING.match(self.content, offset + replaced)
        taken = min(len(text), len(padding[1]) - 1) if padding else 0
        return Edit(offset, offset + replaced + taken, text)


def _splice(line: str, model: str) -> str:
    """A backslash to end `line`, in the column of the one that ends `model`."""
    return " " * max(1, len(model.expandtabs()) - len(line.expandtabs()) - 1) + "\\"
