"""The parts of a launch, and what becomes of a status, read from the tokens around them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, CLOSERS, is_name, words_of
from pytest_gpucheck.checks.launches.vocabulary import IGNORES_VALUE

STATEMENT_KEYWORDS = words_of("if else for while do switch case default return break continue goto try")
_BEFORE_EXPRESSIONS = STATEMENT_KEYWORDS | {"throw", "co_return", "not", "and", "or", "template"}
CASTS = frozenset(("static_cast", "reinterpret_cast", "const_cast"))


def names_something(text: str) -> bool:
    return is_name(text) and text not in _BEFORE_EXPRESSIONS


@dataclass(frozen=True)
class LaunchSyntax:
    first: int  # The start of the kernel's or the call's name.
    configuration: range  # Between the chevrons, or a call's arguments.
    arguments: range
    end: int


def read_launch(code: Tokens, index: int) -> LaunchSyntax | None:
    """The launch whose chevrons or name stand at `index`, if it is one."""
    texts = code.texts
    if texts[index] != CHEVRONS:
        opening = code.after_template_arguments(index + 1)
        first = code.qualified_start(index)
        if texts[opening] != "(" or names_something(texts[first - 1]):  # The latter is a declaration.
            return None
        inside = range(opening + 1, code.partner[opening])
        return LaunchSyntax(first, inside, inside, inside.stop + 1)
    # The last `>>>`, since a template argument in the configuration may end in one as well.
    closing, at = None, index + 1
    while not ((text := texts[at]) in ("", ";", CHEVRONS) or text in CLOSERS or text in STATEMENT_KEYWORDS):
        if text == ">" and texts[at + 1] != ">" and texts[at - 2 : at] == [">", ">"]:
            closing = at + 1
            if texts[closing] == "(" and is_name(texts[code.after(closing)]):
                break
        at = code.after(at)
    if closing is None:
        return None
    end = code.after(closing) if texts[closing] == "(" or names_something(texts[closing]) else closing
    return LaunchSyntax(_kernel_start(code, index), range(index + 1, closing - 3), range(closing, end), end)


def _kernel_start(code: Tokens, chevrons: int) -> int:
    at = code.before_template_arguments(chevrons - 1)
    while code.texts[at] in (")", "]"):
        opening = code.partner[at]
        at = code.before_template_arguments(opening - 1)
        if not (names_something(code.texts[at]) or code.texts[at] == "]"):
            return opening
    return code.qualified_start(at) if names_something(code.texts[at]) else chevrons


@dataclass(frozen=True)
class Use:
    """What is done with a value. `name` is the variable that holds it, or the function that gets it."""

    kind: Literal["dropped", "stored", "passed", "used"]
    name: str = ""


def use_of(code: Tokens, first: int, end: int, statement: int) -> Use:
    """For the expression in `first:end`, within the statement that starts at `statement`."""
    texts = code.texts
    while first > 0:
        before = texts[first - 1]
        if before == ")" and first != statement:  # A cast.
            if texts[first - 3 : first] == ["(", "void", ")"]:
                return Use("dropped")
            first = code.partner[first - 1]
        elif before in ("(", "{") and code.partner[first - 1] == end and first != statement:
            owner = code.before_template_arguments(first - 2)
            if (
                texts[owner] in IGNORES_VALUE
                or texts[owner] == "void"
                or texts[first - 4 : first - 1] == ["<", "void", ">"]
            ):
                return Use("dropped")
            if texts[owner] in CASTS:
                first, end = owner, end + 1
            elif names_something(texts[owner]) and names_something(texts[owner - 1]):
                return Use("stored", texts[owner])  # As in `cudaError_t status{...}`.
            elif is_name(texts[owner]) and first - 1 != statement:
                break
            else:
                first, end = first - 1, end + 1
        else:
            break
    if first == statement and texts[end] == ";":
        # The last statement of GCC's `({ ... })` is its value.
        is_value = texts[end + 1 : end + 3] == ["}", ")"] and texts[code.partner[end + 2] - 1] in (
            "=",
            "return",
        )
        return Use("used" if is_value else "dropped")
    if texts[first - 1] == "=" and texts[end] == ";" and is_name(name := texts[first - 2]):
        if texts[first - 4 : first - 1] == ["std", "::", "ignore"]:
            return Use("dropped")
        if texts[first - 3] not in (".", "->", "::", "*", "&", "=", "return"):
            return Use("stored", name)
    if texts[first - 1] == "(" and texts[end] in (",", ")") and names_something(texts[first - 2]):
        return Use("passed", texts[first - 2])
    return Use("used")
