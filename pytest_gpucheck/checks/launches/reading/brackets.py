"""Finds its way through tokens by their brackets."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_gpucheck.checks.launches.limits import MAX_NESTING, TOO_DEEP, Unreadable
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, CLOSERS, OPENERS, is_name
from pytest_gpucheck.checks.launches.reading.source import Token


class Tokens:
    """A run of tokens whose brackets are matched. `texts` has an empty string past either end."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.tokens = tokens
        self.texts = [token.text for token in tokens] + ["", "", ""]
        self.partner: dict[int, int] = {}
        opened: list[int] = []
        for index, text in enumerate(self.texts):
            if text in OPENERS:
                opened.append(index)
                if len(opened) > MAX_NESTING:
                    raise Unreadable(TOO_DEEP)
            elif text in CLOSERS:
                if not opened or OPENERS[self.texts[opened[-1]]] != text:
                    raise Unreadable("its brackets do not balance")
                self.partner[index] = opener = opened.pop()
                self.partner[opener] = index
        if opened:
            raise Unreadable("its brackets do not balance")

    def __len__(self) -> int:
        return len(self.tokens)

    def after(self, index: int) -> int:
        """The next index at the same level of brackets."""
        return self.partner[index] + 1 if self.texts[index] in OPENERS else index + 1

    def find(self, text: str, start: int, end: int) -> int:
        """The first `text` outside brackets, or `end`."""
        while start < end and self.texts[start] != text:
            start = self.after(start)
        return min(start, end)

    def after_template_arguments(self, index: int) -> int:
        """The index past `<...>` if that starts at `index`, else `index`."""
        depth, at = 0, index
        for _ in range(256 if self.texts[index] == "<" else 0):
            text = self.texts[at]
            if text in CLOSERS or text in ("", ";", "{", "=", CHEVRONS):
                break
            depth += (text == "<") - (text == ">")
            at = self.after(at)
            if not depth:
                return at
        return index

    def before_template_arguments(self, index: int) -> int:
        """The index before `<...>` if that ends at `index`, else `index`."""
        depth, at = 0, index
        for _ in range(256 if self.texts[index] == ">" else 0):
            text = self.texts[at]
            if text in OPENERS or text in ("", ";"):
                break
            depth += (text == ">") - (text == "<")
            at = (self.partner[at] if text in CLOSERS else at) - 1
            if not depth:
                return at
        return index

    def qualified_start(self, index: int) -> int:
        """Where the expression `a::b<c>::d.e` starts that ends with the name at `index`."""
        while (joint := self.texts[index - 1]) in ("::", ".", "->", "template", "##"):
            if joint == "template":
                index -= 1
                continue
            owner = self.before_template_arguments(index - 2)
            while joint != "::" and self.texts[owner] in (")", "]"):
                owner = self.partner[owner] - 1
            if not is_name(self.texts[owner]) or self.texts[owner] in ("return", "else", "do"):
                return index - 1
            index = owner
        return index

    def arguments(self, start: int, end: int) -> list[range]:
        """Splits at the commas that are outside brackets and template arguments."""
        parts, first, index = [], start, start
        while index < end:
            text = self.texts[index]
            if text == ",":
                parts.append(range(first, index))
                first = index + 1
            elif text == "<" and is_name(self.texts[index - 1]):
                past = self.after_template_arguments(index)
                if index < past <= end and (past == end or self.texts[past] in ("(", "::", "{", ",")):
                    index = past
                    continue
            index = self.after(index)
        return [*parts, range(first, end)] if end > start else []
