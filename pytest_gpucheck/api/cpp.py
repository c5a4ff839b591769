"""Tells the code of a C++ or CUDA file from its comments and literals."""

from __future__ import annotations

import re

CUDA_SUFFIXES = (".cu", ".cuh")
HOST_SUFFIXES = (".cpp", ".cc", ".cxx")
_HEADER_SUFFIXES = (".h", ".hpp", ".hh", ".hxx", ".inl", ".inc", ".ipp", ".tpp")
SUFFIXES = (*CUDA_SUFFIXES, *HOST_SUFFIXES, *_HEADER_SUFFIXES, ".hip")

# No closing delimiter is required, so no match can fail late and make the scan quadratic.
_NOT_CODE = re.compile(
    r"""
      /(?: /[^\n\\]*(?:\\(?:[ \t]*\r?\n)?[^\n\\]*)* | \*.*?(?:\*/|\Z) )
    | "(?: (?<=R")([^\s()\\"]{0,16})\(.*?(?:\)\1"|\Z) | [^"\\\n]*(?:\\(?:\r\n|.)[^"\\\n]*)*"? )
    | '(?! (?<=[0-9a-fA-F]')[0-9a-fA-F](?!') ) [^'\\\n]*(?:\\(?:\r\n|.)[^'\\\n]*)*'?
    | \\[ \t]*\r?\n
    | \x01 | \x02 | \x03
    """,
    re.VERBOSE | re.DOTALL,
)


def blank_non_code(content: str) -> tuple[str, list[tuple[int, int]]]:
    """The text with blanks for comments, line splices and the inside of literals; and the comments' spans."""
    comments: list[tuple[int, int]] = []

    def blank(match: re.Match[str]) -> str:
        start, end = match.span()
        first = content[start]
        if first == "/":
            comments.append((start, end))
        elif first == '"' and end - start > 1:
            return '"' + " " * (end - start - 2) + '"'
        elif first == "'":
            return "1".ljust(end - start)
        return " " * (end - start)

    return _NOT_CODE.sub(blank, content), comments
