"""Tells code from comments and literals, and splits it into tokens. Offsets are always the file's own."""

from __future__ import annotations

import re

from pytest_gpucheck.api import cpp

# One character stands in for each conditional directive, so that it is a token like any other.
IF, ELSE, ENDIF = "\x01", "\x02", "\x03"
MARKERS = frozenset((IF, ELSE, ENDIF))
CHEVRONS = "<<<"
OPENERS = {"(": ")", "[": "]", "{": "}", IF: ENDIF}
CLOSERS = frozenset(OPENERS.values())

_SPACED_CHEVRONS = re.compile(r"<(\s*)<(\s*)<")
TOKEN = re.compile(r"""\d[\w.']*|[\w$]+|"[ ]*"|<<<|::|->|\.\.\.|\#\#|&&|\|\||[-=!<>+*/|&^%]=|\S""")
_BLANK_PUNCTUATION = bytes(code if chr(code).isalnum() or code == ord("_") else 32 for code in range(128))


def code_of(content: str) -> str:
    """With blanks for all that is not code, and the chevrons of each launch joined."""

    def join(match: re.Match[str]) -> str:
        names_operator = code[max(0, match.start() - 40) : match.start()].rstrip().endswith("operator")
        return ("  <" if names_operator else CHEVRONS) + match[1] + match[2]

    code = cpp.blank_non_code(content)[0]
    return _SPACED_CHEVRONS.sub(join, code)


def split_tokens(code: str) -> list[str]:
    return TOKEN.findall(code)


def words_of(text: str) -> frozenset[str]:
    """Several times faster than a regular expression, which matters since it reads the whole project."""
    return frozenset(text.encode("ascii", "replace").translate(_BLANK_PUNCTUATION * 2).decode().split())


def is_name(text: str) -> bool:
    return text[:1].isalpha() or text[:1] == "_"
