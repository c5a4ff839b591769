"""Decides whether a launch goes to the default stream."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_gpucheck.checks.launches.reading.brackets import Tokens
from pytest_gpucheck.checks.launches.reading.lexer import CHEVRONS, IF, is_name
from pytest_gpucheck.checks.launches.reading.sites import Site, Written
from pytest_gpucheck.checks.launches.reading.source import Token
from pytest_gpucheck.checks.launches.reading.symbols import View
from pytest_gpucheck.checks.launches.reading.syntax import CASTS, names_something
from pytest_gpucheck.checks.launches.vocabulary import DRIVER_LAUNCHES, HIP_LAUNCH

_DEFAULT = re.compile(
    r"0(?:x0+)?[uUlL]*|NULL|nullptr|(?:cuda|hip)Stream(?:Default|Legacy|PerThread)|CU_STREAM_(?:LEGACY|PER_THREAD)"
)
_GETS_DEFAULT = re.compile(r"getDefault(?:CUDA|HIP)Stream\w*")
_STREAM_TYPES = ("cudaStream_t", "hipStream_t", "CUstream")


@dataclass(frozen=True)
class DefaultStream:
    argument: range | None  # None if the launch names no stream.
    origin: Token | None = None  # The local variable or macro that holds it.


def stream_position(api: str) -> int:
    return 3 if api == CHEVRONS else 4 if api == HIP_LAUNCH else 8 if api in DRIVER_LAUNCHES else 5


def default_stream(site: Site, view: View) -> DefaultStream | None:
    """None if the stream is another one, or if there is no telling."""
    code, arguments, position = site.code, site.arguments, stream_position(site.api)
    if site.api.endswith(("Ex", "ExC")):
        return None
    if any(_may_be_several(code, argument, view) for argument in arguments[:position]):
        return None
    if len(arguments) <= position:
        is_optional = site.api != HIP_LAUNCH and site.api not in DRIVER_LAUNCHES
        return DefaultStream(None) if is_optional and len(arguments) >= position - 1 else None
    argument = arguments[position]
    value = _bare(code, argument)
    if is_default(code, value):
        return DefaultStream(argument)
    if len(value) == 1 and (origin := _default_origin(code, value.start, view)):
        return DefaultStream(argument, origin)
    return None


def _may_be_several(code: Tokens, argument: range, view: View) -> bool:
    index = argument.start
    while index < argument.stop:
        if code.texts[index] in ("...", "__VA_ARGS__", "__VA_OPT__") or _holds_commas(
            code.texts[index], view
        ):
            return True
        index = code.after(index)
    return False


def _holds_commas(name: str, view: View, depth: int = 4) -> bool:
    for macro in view.macros(name) if depth else ():
        level = 0
        for token in macro.tokens:
            level += (token.text in "([{") - (token.text in ")]}")
            if not level and (
                token.text in (",", "__VA_ARGS__") or _holds_commas(token.text, view, depth - 1)
            ):
                return True
    return False


def _bare(code: Tokens, value: range) -> range:
    """Less parentheses, casts and `.stream()`."""
    texts, start, end = code.texts, value.start, value.stop
    while end - start > 1:
        opening = code.after_template_arguments(start + 1) if texts[start] in CASTS else start
        opening += texts[start] in _STREAM_TYPES
        if texts[opening] in ("(", "{") and code.partner[opening] == end - 1:
            start, end = opening + 1, end - 1
        elif texts[start] == "(" and texts[start + 1] in _STREAM_TYPES and texts[start + 2] == ")":
            start += 3
        elif texts[end - 4 : end] == [".", "stream", "(", ")"]:
            end -= 4
        else:
            break
    return range(start, end)


def is_default(code: Tokens, value: range) -> bool:
    value = _bare(code, value)
    if len(value) < 2:  # Nothing is left of `{}` or `cudaStream_t()`.
        return bool(_DEFAULT.fullmatch(code.texts[value.start])) if value else code.texts[value.start] in ")}"
    name = code.partner[value.stop - 1] - 1 if code.texts[value.stop - 1] == ")" else value.start
    return bool(_GETS_DEFAULT.fullmatch(code.texts[name])) and code.qualified_start(name) == value.start


def _default_origin(code: Written, index: int, view: View) -> Token | None:
    """Where the name at `index` was made the default stream for good."""
    name = code.texts[index]
    if macros := view.macros(name):
        is_literal = all(len(m.tokens) == 1 and _DEFAULT.fullmatch(m.tokens[0].text) for m in macros)
        return macros[0].tokens[0] if is_literal else None
    if name not in code.default_streams:
        code.default_streams[name] = _default_uses(code, name, view)
    declaration = code.default_streams[name].get(index)
    return None if declaration is None else code.tokens[declaration]


def _default_uses(code: Written, name: str, view: View) -> dict[int, int]:
    """Where the name is a local that only ever holds the default stream, with its declaration."""
    declarations: dict[int, int] = {}
    scopes: list[tuple[int, int]] = []  # A declaration, and where it ends.
    for at in code.places[name]:
        if code.texts[at - 1] in (".", "->", "::"):
            continue
        while scopes and scopes[-1][1] < at:
            scopes.pop()
        if _is_declared(code, at):
            scopes.append((at, _scope_end(code, at)))
        elif scopes:
            declarations[at] = scopes[-1][0]
    default = {
        declaration for declaration in set(declarations.values()) if _starts_as_default(code, declaration)
    }
    default -= {
        found for at, found in declarations.items() if found in default and _may_change(code, at, view)
    }
    return {at: declaration for at, declaration in declarations.items() if declaration in default}


def _starts_as_default(code: Written, declaration: int) -> bool:
    texts, opening = code.texts, code.enclosing[declaration]
    is_global = code.definition is code.definition.file.file_scope
    if (
        is_global
        or "&" in texts[declaration - 1]
        or (texts[opening] == "(" and texts[code.partner[opening] + 1] == "{")
    ):
        return False  # The last is a lambda's parameter.
    if texts[declaration + 1] == "=":
        values = code.arguments(
            declaration + 2, code.find(";", declaration, code.partner.get(opening, len(code)))
        )
        return bool(values) and is_default(code, values[0])
    return texts[declaration + 1] in ("(", "{") and is_default(
        code, range(declaration + 1, code.after(declaration + 1))
    )


def _is_declared(code: Tokens, index: int) -> bool:
    before = code.texts[index - 1]
    return names_something(before) or (
        before in ("&", "&&") and code.texts[index - 2] in ("auto", *_STREAM_TYPES)
    )


def _scope_end(code: Written, declaration: int) -> int:
    opening = code.enclosing[declaration]
    while code.texts[opening] == IF:
        opening = code.enclosing[opening]
    end = code.partner.get(opening, len(code))
    # A lambda's parameter holds for the body after it.
    return code.partner[end + 1] if code.texts[end : end + 2] == [")", "{"] else end


def _may_change(code: Written, index: int, view: View) -> bool:
    texts = code.texts
    if (
        texts[index + 1] == "="
        or texts[index - 1] == "&"
        or (texts[index - 1] == "=" and texts[index - 3] == "&")
    ):
        return True
    if texts[index - 1] not in ("(", ",") or texts[index + 1] not in (")", ","):
        return False
    callee = texts[code.enclosing[index] - 1]
    if not is_name(callee):
        return False
    by_reference = (
        "&" in parameter and "const" not in parameter and not set(parameter).isdisjoint(_STREAM_TYPES)
        for function in view.functions(callee)
        if function.signature
        for parameter in function.signature.parameters
    )
    assigns = (token.text in ("=", "&") for macro in view.macros(callee) for token in macro.tokens)
    return callee in ("swap", "tie", "ref") or any(by_reference) or any(assigns)
