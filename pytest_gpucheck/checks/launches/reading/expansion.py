"""Prepares a function for parsing: settles awkward #if groups, and expands the macros that matter."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from pytest_gpucheck.checks.launches import limits
from pytest_gpucheck.checks.launches.limits import Unreadable
from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, ELSE, ENDIF, IF, MARKERS, is_name
from pytest_gpucheck.checks.launches.reading.source import Definition, Token
from pytest_gpucheck.checks.launches.reading.symbols import View
from pytest_gpucheck.checks.launches.vocabulary import LAUNCH_CALLS, RETURNS_STATUS

_BOUNDARIES = frozenset(("", ";", "{", "}", ":", *MARKERS))


def _is_whole(arm: Sequence[Token], following: str) -> bool:
    try:
        code = Tokens(arm)
    except Unreadable:
        return False
    last = len(arm) - 1
    if code.texts[last] in _BOUNDARIES:
        return code.texts[0] not in ("else", "catch")
    name = code.partner[last] - 1 if code.texts[last] == ")" else last  # Of a macro with no semicolon.
    return code.texts[name].isupper() and (is_name(following) or following in ("", "}", *MARKERS))


def keep_whole_groups(tokens: Sequence[Token]) -> list[Token]:
    """Replaces each #if group that is not made of whole statements by its first arm."""
    kept: list[Token] = []
    groups: list[list[int]] = []  # Where the markers of each open group stand in `kept`.
    for index, token in enumerate(tokens):
        if token.text not in MARKERS:
            kept.append(token)
        elif token.text == IF or (groups and token.text == ELSE):
            if token.text == IF:
                groups.append([])
            groups[-1].append(len(kept))
            kept.append(token)
        elif groups and token.text == ENDIF:
            edges = [*groups.pop(), len(kept)]
            arms = [kept[start + 1 : end] for start, end in pairwise(edges)]
            before = kept[edges[0] - 1].text if edges[0] else ""
            after = tokens[index + 1].text if index + 1 < len(tokens) else ""
            starts = before in _BOUNDARIES or before in (")", "else", "do") or before.isupper()
            if starts and (after != "else" or before == ")") and all(_is_whole(arm, after) for arm in arms):
                kept.append(token)
            else:
                kept[edges[0] :] = arms[0]
    unclosed = {position for group in groups for position in group}
    return [token for position, token in enumerate(kept) if position not in unclosed] if unclosed else kept


@dataclass
class Expansion:
    tokens: list[Token] = field(default_factory=list)
    uses: list[tuple[int, int, Token]] = field(default_factory=list)  # The outermost macros' spans and names.
    # Where a macro of several definitions was expanded, with its name at the one taken.
    choices: dict[int, Token] = field(default_factory=dict)


def expand(definition: Definition, view: View, wanted: Collection[str] = ()) -> list[Expansion]:
    """One expansion per build: the first takes each macro's first definition, the next its second, and so on.

    `wanted` are further names that must come to light.
    """
    tokens = keep_whole_groups(definition.tokens)
    expansions: list[Expansion] = []
    builds = 1
    while len(expansions) < builds:
        expander = _Expander(view, wanted, len(expansions), definition)
        expansions.append(expander.run(tokens))
        builds = max(builds, expander.alternatives)
        if builds > limits.MAX_MACRO_ALTERNATIVES:
            raise Unreadable(
                f"a macro has more than the limit of {limits.MAX_MACRO_ALTERNATIVES} definitions"
            )
    return expansions


class _Expander:
    def __init__(self, view: View, wanted: Collection[str], build: int, definition: Definition) -> None:
        self.view = view
        self.wanted = wanted
        self.build = build
        self.alternatives = 1
        self.result = Expansion()
        self.budget = limits.MAX_EXPANDED_TOKENS + 10 * len(definition.tokens)
        self.statuses: set[str] = set()  # The variables that hold one.
        self.active: list[str] = []
        # A macro's body is read with the definitions of the place where it is used, which is later.
        self.unused = definition.name if definition.macro else ""
        self.offset = 0

    def run(self, tokens: Sequence[Token]) -> Expansion:
        self._expand(tokens, self.result.tokens, outermost=True)
        return self.result

    def _expand(self, tokens: Sequence[Token], out: list[Token], outermost: bool = False) -> None:
        known, index = self.view.symbols.macros, 0
        while index < len(tokens):
            token = tokens[index]
            index += 1
            if token.text in known:
                start = len(out)
                if outermost:
                    self.offset = token.start
                if (past := self._use(token, tokens, index, out)) is not None:
                    index = past
                    if outermost:
                        self.result.uses.append((start, len(out), token))
                    continue
            if token.text in RETURNS_STATUS and len(out) > 1 and out[-1].text == "=":
                self.statuses.add(out[-2].text)
            out.append(token)

    def _choices(self, name: str) -> Sequence[Definition]:
        if (
            name in self.active
            or name == self.unused
            or name in self.view.symbols.check_names
            or name in LAUNCH_CALLS
        ):
            return ()
        return self.view.macros_at(name, self.offset) or (self.view.macros(name) if self.unused else ())

    def _use(self, name: Token, tokens: Sequence[Token], index: int, out: list[Token]) -> int | None:
        """Expands the macro if it matters, and returns the index past its arguments."""
        if not (choices := self._choices(name.text)):
            return None
        macro = choices[min(self.build, len(choices) - 1)]
        assert macro.macro
        parameters = macro.macro.parameters
        is_alias = parameters is None and len(macro.tokens) == 1
        arguments, past = _arguments(tokens, index) if parameters is not None or is_alias else ([], index)
        if (parameters is not None and past == index) or not self._matters(name.text, tokens[index:past]):
            return None
        self.alternatives = max(self.alternatives, len(choices))
        if len(self.active) >= limits.MAX_MACRO_DEPTH:
            raise Unreadable(f"its macros nest deeper than the limit of {limits.MAX_MACRO_DEPTH} levels")
        if is_alias:  # What it stands for takes its place, and may be a macro that takes the arguments.
            body = [Token(macro.tokens[0].text, name.start, name.file), *tokens[index:past]]
        else:
            body = self._substitute(macro, parameters or [], arguments)
        self.budget -= len(body) + 1
        if self.budget < 0:
            raise Unreadable(f"its macros expand past the limit of {limits.MAX_EXPANDED_TOKENS:,} tokens")
        if len(choices) > 1 and out is self.result.tokens and not self.view.leads(name.text, "launch"):
            self.result.choices.setdefault(len(out), Token(name.text, macro.macro.start, macro.file))
        self.active.append(name.text)
        self._expand(body, out)
        self.active.pop()
        return past

    def _matters(self, name: str, arguments: Sequence[Token]) -> bool:
        view = self.view
        if name in self.wanted or view.leads(name, "launch"):
            return True
        texts = [token.text for token in arguments]
        if CHEVRONS in texts:  # Such an argument runs in place.
            return False
        names = {(text, following in ("(", "<")) for text, following in pairwise(texts) if is_name(text)}
        if "{" in texts or ";" in texts:
            wraps = any(view.leads(text, "anything", is_called) for text, is_called in names)
        else:
            wraps = any(
                is_called and text not in RETURNS_STATUS and view.leads(text, "launch")
                for text, is_called in names
            )
        return not wraps and (
            view.leads(name, "anything")
            or any(text in self.statuses or text in self.wanted for text, _ in names)
            or any(view.leads(text, "anything", is_called) for text, is_called in names)
        )

    def _substitute(
        self, macro: Definition, parameters: list[str], arguments: list[list[Token]]
    ) -> list[Token]:
        given: dict[str, list[Token]] = {}
        for position, parameter in enumerate(parameters):
            last = len(arguments) if parameter.endswith("...") else position + 1
            # Each argument but the first starts with its comma.
            joined = [token for argument in arguments[position:last] for token in argument]
            given[parameter.removesuffix("...") or "__VA_ARGS__"] = joined[1:] if position else joined
        expanded: dict[str, list[Token]] = {}
        body: list[Token] = []
        source = macro.tokens
        for index, token in enumerate(source):
            previous = source[index - 1].text if index else ""
            if token.text in ("#", "##"):
                continue
            if previous == "#":
                body.append(Token('""', token.start, token.file))
            elif previous == "##":
                _paste(body, given.get(token.text, [token]), token)
            elif token.text not in given:
                body.append(token)
            elif index + 1 < len(source) and source[index + 1].text == "##":
                body += given[token.text]
            else:
                if token.text not in expanded:
                    self._expand(given[token.text], expanded.setdefault(token.text, []))
                body += expanded[token.text]
            if len(body) > self.budget:
                break
        return body


def _paste(body: list[Token], right: list[Token], place: Token) -> None:
    if body and right and is_name(body[-1].text) and (joined := body[-1].text + right[0].text).isidentifier():
        body[-1:] = [Token(joined, place.start, place.file), *right[1:]]
    else:
        body += right


def _arguments(tokens: Sequence[Token], start: int) -> tuple[list[list[Token]], int]:
    """The arguments in parentheses at `start`, and the index past them. Only parentheses protect a comma."""
    arguments: list[list[Token]] = [[]]
    depth = 0
    if start < len(tokens) and tokens[start].text == "(":
        for index in range(start + 1, len(tokens)):
            text = tokens[index].text
            depth += (text == "(") - (text == ")")
            if depth < 0:
                return arguments, index + 1
            if text == "," and not depth:
                arguments.append([])
            arguments[-1].append(tokens[index])
        raise Unreadable("its brackets do not balance")
    return [], start
